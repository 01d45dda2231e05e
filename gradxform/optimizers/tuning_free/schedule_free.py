"""Averaging in place of a decaying learning rate."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    AnyTransformation,
    Array,
    Decay,
    Domain,
    GradientTransformation,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    Steps,
    Tree,
    bounded_sum,
    chain,
    lift,
    quotient,
    require,
    require_state,
    stage,
    transformation,
    value_at,
    with_exact_params,
)
from gradxform.optimizers.adaptive.rmsprop import scale_by_rms
from gradxform.optimizers.descent.sgd import sgd
from gradxform.schedules import warmup_constant_schedule
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

# At zero the parameters would hold no trace of the average, which is recovered from them.
Share: TypeAlias = Annotated[Scalar, Domain("a number in (0, 1]", lambda x: (x > 0) & (x <= 1))]


class ScheduleFreeState(NamedTuple):
    """The base optimizer's state and iterate `z`, and the weights. `step_count` starts at 1."""

    b1: Array
    weight_sum: Array
    step_count: Array
    max_lr: Array
    base_optimizer_state: Any
    z: Tree


@transformation
def schedule_free(
    base_optimizer: AnyTransformation,
    learning_rate: Rate,
    b1: Share = 0.9,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """Take gradients between the base optimizer's iterate `z` and its running average `x`.

        z = z + u                  u is the base optimizer's update, from the gradient at y
        x = (1 - c) x + c z        c = w / (sum of all w so far)
        y = b1 x + (1 - b1) z      w = (largest learning rate so far)^weight_lr_power

    The parameters are `y`. Evaluate at `x`, which `eval_params` returns.

    Defazio et al., "The road less scheduled", 2024.

    Args:
        base_optimizer: An optimizer without momentum, whose part `b1` plays.
        learning_rate: The base optimizer's own rate or schedule. It only weights the average.
        b1: The average's share in the parameters.
        weight_lr_power: The larger it is, the less the warm-up counts in the average.
        state_dtype: How to store `z`; by default, in at least float32.
    """
    inner = stage(base_optimizer)

    def scalars(t: Array, *, state: ScheduleFreeState) -> tuple[Any, dict[str, Any]]:
        max_lr = jnp.maximum(state.max_lr, value_at(learning_rate, state.step_count - 1))
        weight = max_lr**weight_lr_power
        c = quotient(weight, state.weight_sum + weight)
        new = {"b1": b1, "weight_sum": state.weight_sum + weight, "max_lr": max_lr}
        return (c, (1 - c) * (1 - b1)), new

    def rule(u: Array, z: Array, *, param: Array, scalars: Any) -> tuple[Array, Array]:
        # The change of y, with x eliminated: no division by b1, and nothing cancels.
        z = bounded_sum(z, u)
        return scalars[0] * (z - param) + scalars[1] * u, z

    averaging = lift(
        rule,
        ScheduleFreeState,
        scalars=scalars,
        shared={"b1": b1, "weight_sum": 0.0, "max_lr": 0.0, "base_optimizer_state": inner.init},
        counter="step_count",
        z=Slot(lambda param: param, dtype=state_dtype),
    )

    def init(params: Tree) -> ScheduleFreeState:
        return averaging.init(params)._replace(step_count=jnp.ones((), jnp.int32))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, ScheduleFreeState)
        steps, base = inner.update(updates, state.base_optimizer_state, params, **extra)
        return averaging.update(steps, state._replace(base_optimizer_state=base), params, **extra)

    tx = inner.wrapped(init, update, "base_optimizer_state", takes_gate=True, rereads=True)
    return with_exact_params(tx)


def _warmed_up(learning_rate: Any, warmup_steps: Any) -> Any:
    if warmup_steps is None:
        return learning_rate
    require(not callable(learning_rate), "give a schedule or `warmup_steps`, but not both.")
    return warmup_constant_schedule(0.0, learning_rate, warmup_steps)


@transformation
def schedule_free_sgd(
    learning_rate: Rate = 1.0,
    warmup_steps: Steps | None = None,
    b1: Share = 0.9,
    weight_decay: Rate | None = None,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """`schedule_free` around gradient descent, with a warm-up from 0 and weight decay at `y`."""
    rate = _warmed_up(learning_rate, warmup_steps)
    base = (
        sgd(rate) if weight_decay is None else chain(add_decayed_weights(weight_decay), sgd(rate))
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


@transformation
def schedule_free_adamw(
    learning_rate: Rate = 0.0025,
    warmup_steps: Steps | None = None,
    b1: Share = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """`schedule_free` around AdamW without its first moment, with a linear warm-up from 0."""
    rate = _warmed_up(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)
