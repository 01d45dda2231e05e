"""Polyak's step size for momentum methods: MoMo and MoMo-Adam."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    AllLeaves,
    Array,
    Decay,
    Finite,
    GradientTransformation,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    Tree,
    average_weight,
    bounded,
    debiased,
    denominator,
    is_zero,
    lift,
    moving_average,
    own_state,
    quotient,
    real_product,
    require,
    square,
    successor,
    transformation,
    value_at,
    widen,
)


class MomoState(NamedTuple):
    """`m`, `F`, `C` and the lower bound of `momo`, and the step count."""

    exp_avg: Tree
    barf: Array
    gamma: Array
    lb: Array
    count: Array  # type: ignore[assignment]


class MomoAdamState(NamedTuple):
    """`MomoState`, with Adam's second moment."""

    exp_avg: Tree
    exp_avg_sq: Tree
    barf: Array
    gamma: Array
    lb: Array
    count: Array  # type: ignore[assignment]


def _momo(
    learning_rate: Rate,
    b1: Scalar,
    second_moment: tuple[Scalar, Scalar] | None,
    lower_bound: Scalar,
    weight_decay: Scalar,
    adapts: bool,
) -> GradientTransformation:
    """Both methods. `second_moment` is Adam's `b2` and `eps`."""

    def averaged(t: Array, g: Array, m: Array, *squares: Array) -> tuple[Array, ...]:
        """The direction, then the new slots."""
        m = m + share(t) * (bounded(g) - m)
        if second_moment is None:
            return m, m
        b2, eps = second_moment
        v = moving_average(squares[0], square(g), b2)
        return m / denominator(debiased(v, b2, t), eps), m, v

    def share(t: Array) -> Any:
        # Without a bias correction, the averages start at their first terms.
        return jnp.where(t == 1, 1.0, 1 - b1) if second_moment is None else 1 - b1

    def scalars(t: Array, *, state: Any, leaves: AllLeaves, value: Scalar) -> tuple[Any, Any]:
        require(jnp.ndim(value) == 0, "`value` must be a scalar. Pass the mean loss.")
        rate = value_at(learning_rate, t - 1)
        weight = 1.0 if second_moment is None else average_weight(b1, t)
        slope = leaves.sum(lambda g, *slots, param: real_product(bounded(g), param))
        along = leaves.sum(lambda *leaf, param: real_product(averaged(t, *leaf)[1], param))
        power = leaves.sum(lambda *leaf: real_product(*averaged(t, *leaf)[:2]))
        barf = successor(state.barf + share(t) * (widen(value) - state.barf), state.barf)
        gamma = successor(state.gamma + share(t) * (slope - state.gamma), state.gamma)
        shrink, bound = 1 + rate * weight_decay, state.lb
        level = barf + (along / shrink - gamma)
        if adapts:  # An estimate above the model would stop all progress.
            halved = jnp.maximum(level / (2 * weight), lower_bound)
            bound = jnp.where(level < weight * bound, halved, bound)
        room = shrink * jnp.maximum(level - weight * bound, 0)
        step_size = jnp.minimum(rate / weight, quotient(room, power))
        if adapts:
            estimate = (barf + (along - gamma) - step_size * power / 2) / weight
            bound = jnp.maximum(estimate, lower_bound)
        factors = step_size / shrink, rate * weight_decay / shrink
        return factors, {"barf": barf, "gamma": gamma, "lb": bound}

    def rule(*leaf: Array, param: Array, t: Array, scalars: Any) -> tuple[Array, ...]:
        (step_size, decay), (direction, *slots) = scalars, averaged(t, *leaf)
        step = -step_size * direction
        return step if is_zero(weight_decay) else step - decay * param, *slots

    slots: dict[str, Any] = {"exp_avg": Slot()}
    if second_moment is not None:
        slots["exp_avg_sq"] = Slot(squares=True)
    kind = MomoState if second_moment is None else MomoAdamState
    shared = {"barf": 0.0, "gamma": 0.0, "lb": lower_bound}
    tx = lift(rule, kind, scalars=scalars, shared=shared, yields="step", **slots)
    return tx.declaring(rate=lambda state: value_at(learning_rate, own_state(state).count))


@transformation
def momo(
    learning_rate: Rate = 1.0,
    beta: Decay = 0.9,
    lower_bound: Finite = 0.0,
    weight_decay: NonNegative = 0.0,
    adapt_lower_bound: bool = False,
) -> GradientTransformation:
    """Momentum that stops where an averaged linear model of the loss reaches its lower bound.

        m, F, C = moving averages of g, value and ⟨g, p⟩        c = 1 + lr weight_decay
        τ = min(lr, max(c (F - C - lower_bound) + ⟨m, p⟩, 0) / ‖m‖²)
        p = (p - τ m) / c

    Pass the loss as `update(grads, state, params, value=loss)`.

    Schaipp et al., "MoMo: momentum models for adaptive learning rates", 2024.

    Args:
        learning_rate: The largest step size.
        beta: Decay of the averages.
        lower_bound: A lower bound on the loss.
        weight_decay: The weight of an L2 penalty, which is minimised exactly.
        adapt_lower_bound: Whether to estimate a tighter bound along the way.
    """
    return _momo(learning_rate, beta, None, lower_bound, weight_decay, adapt_lower_bound)


@transformation
def momo_adam(
    learning_rate: Rate = 1e-2,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    lower_bound: Finite = 0.0,
    weight_decay: NonNegative = 0.0,
    adapt_lower_bound: bool = False,
) -> GradientTransformation:
    """`momo` with Adam's denominator `D`, and averages that start at zero.

    With `w = 1 - b1^t`:

        τ = min(lr / w, max(c (F - C - w lower_bound) + ⟨m, p⟩, 0) / ⟨m, m / D⟩)
        p = (p - τ m / D) / c
    """
    return _momo(learning_rate, b1, (b2, eps), lower_bound, weight_decay, adapt_lower_bound)
