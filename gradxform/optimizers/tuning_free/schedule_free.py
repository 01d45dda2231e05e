"""Averaging in place of a decaying learning rate."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import (
    Decay,
    Domain,
    NonNegative,
    Rate,
    Refusal,
    Steps,
    blaming,
    require,
    require_state,
)
from gradxform.base.numerics import (
    bounded_sum,
    cast,
    dtype_of,
    is_inexact,
    real_dtype,
    safe_increment,
    value_at,
    widen,
    working_dtype,
)
from gradxform.base.trees import Leaves, gradient_point, require_params
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import stage, transformation
from gradxform.core.passes import Pass
from gradxform.core.walk import in_place, walk
from gradxform.optimizers.adaptive.rmsprop import scale_by_rms
from gradxform.optimizers.descent.sgd import sgd
from gradxform.schedules import warmup_constant_schedule
from gradxform.storage.slots import Slot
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
    base_optimizer: GradientTransformation,
    learning_rate: Rate,
    b1: Share = 0.9,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    """Take gradients between the base optimizer's iterate `z` and its running average `x`.

        z = z + u                  u is the base optimizer's update, from the gradient at y
        x = (1 - c) x + c z        c = w / (sum of all w so far)
        y = b1 x + (1 - b1) z      w = (largest learning rate so far)^weight_lr_power

    The parameters are `y`. Evaluate at `x`, which `schedule_free_eval_params` returns.

    Defazio et al., "The road less scheduled", 2024.

    Args:
        base_optimizer: An optimizer without momentum, whose part `b1` plays.
        learning_rate: The base optimizer's own rate or schedule. It only weights the average.
        b1: The average's share in the parameters.
        weight_lr_power: The larger it is, the less the warm-up counts in the average.
        state_dtype: How to store `z`; by default, in at least float32.
    """
    inner, slot = stage(base_optimizer), Slot(lambda param: param, dtype=state_dtype)

    def init(params: Tree) -> ScheduleFreeState:
        params = gradient_point(params)
        dtype = real_dtype(working_dtype(*jax.tree.leaves(params)))
        return ScheduleFreeState(
            jnp.array(b1, dtype),
            jnp.zeros((), dtype),
            jnp.ones((), jnp.int32),
            jnp.zeros((), dtype),
            inner.init(params),
            jax.tree.map(slot.first_value, params),
        )

    def rule(u: Array, z: Array, *, param: Array, scalars: Any) -> tuple[Array, Array]:
        # The change of y, with x eliminated: no division by b1, and nothing cancels.
        z = bounded_sum(z, u)
        return scalars[0] * (z - param) + scalars[1] * u, z

    @in_place
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, ScheduleFreeState)
        params, dtype = gradient_point(require_params(params)), dtype_of(state.weight_sum)
        steps, base_state = inner.update(updates, state.base_optimizer_state, params, **extra)
        rate = value_at(learning_rate, state.step_count - 1)
        max_lr = jnp.maximum(state.max_lr, cast(rate, dtype))
        weight = cast(max_lr**weight_lr_power, dtype)
        total = state.weight_sum + weight
        c = weight / jnp.where(total > 0, total, 1)
        one = Pass(rule, {"z": slot}, {"z": state.z}, (c, (1 - c) * (1 - b1)), state.step_count)
        steps, count = walk([one], steps, params), safe_increment(state.step_count)
        return steps, ScheduleFreeState(
            jnp.array(b1, dtype), total, count, max_lr, base_state, one.values["z"]
        )

    return GradientTransformation(init, update)


def _is_state(node: Any) -> bool:
    return isinstance(node, tuple) and getattr(node, "_fields", ()) == ScheduleFreeState._fields


def schedule_free_eval_params(state: Any, params: Tree) -> Tree:
    """The average to evaluate at, `x = (y - (1 - b1) z) / b1`, where `y` is `params`.

    `state` is that of `schedule_free`, or of a chain or wrapper that holds one.
    """
    with blaming("schedule_free_eval_params"), jax.numpy_dtype_promotion("standard"):
        found = [node for node in jax.tree.leaves(state, _is_state) if _is_state(node)]
        if len(found) != 1:
            raise Refusal(f"`state` must hold one `schedule_free` state, but holds {len(found)}.")
        leaves, b1 = Leaves(found[0].z, "state.z"), found[0].b1

        def average(z: Any, y: Any) -> Any:
            if z is None or not is_inexact(y):
                return y
            return cast(widen(y) + (1 - b1) / b1 * (widen(y) - widen(z)), dtype_of(y))

        return leaves.rebuild(map(average, leaves.values, leaves.align(params, "`params`")))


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
