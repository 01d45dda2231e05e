"""Polyak's step size for momentum methods: MoMo and MoMo-Adam."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, Finite, NonNegative, Rate, require
from gradxform.base.numerics import (
    average_weight,
    denominator,
    is_zero,
    moving_average,
    safe_increment,
    square,
    value_at,
    widen,
    zero_count,
)
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.pair import transformation
from gradxform.core.reductions import global_sum
from gradxform.core.rule import map_updates
from gradxform.optimizers import joint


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
    kind: type[Any] = MomoState if second_moment is None else MomoAdamState
    slots = {"exp_avg": joint.ZEROS, **({"exp_avg_sq": joint.SQUARES} if second_moment else {})}

    def init(params: Tree) -> Any:
        starts = {"barf": 0.0, "gamma": 0.0, "lb": lower_bound}
        scalars = {key: joint.first_scalar(params, start) for key, start in starts.items()}
        return kind(**joint.first_values(slots, params), **scalars, count=zero_count())

    def rule(g: Array, m: Array, *squares: Array, scalars: Any) -> tuple[Array, ...]:
        m = m + scalars[0] * (g - m)
        if second_moment is None:
            return m, m
        v = moving_average(squares[0], square(g), second_moment[0])
        return m / denominator(v * scalars[1], second_moment[1]), m, v

    def proximal(u: Array, *, param: Array, scalars: Any) -> Array:
        return scalars[0] * u if is_zero(weight_decay) else scalars[0] * u + scalars[1] * param

    def update(updates: Tree, state: Any, params: Tree, *, value: Any = None, **_: Any) -> Any:
        require(
            value is not None and jnp.ndim(value) == 0,
            "needs the mean loss as `value`: call `update(grads, state, params, value=...)`. "
            "Inside one of Optax's wrappers, use `to_optax(tx)`.",
        )
        t, rate = safe_increment(state.count), value_at(learning_rate, state.count)
        # Without a bias correction, the averages start at their first terms.
        share, weight, boost = jnp.where(t == 1, 1.0, 1 - b1), jnp.ones_like(state.lb), None
        if second_moment is not None:
            share, weight = jnp.asarray(1 - b1, float), average_weight(b1, t)
            boost = 1 / average_weight(second_moment[0], t)
        updates = joint.capped(updates, params)
        steps, new = joint.advance(rule, slots, state, updates, params, (share, boost))

        def dot(a: Tree, b: Tree) -> Array:
            products = joint.terms(
                lambda g, p, *ab: joint.inner_product(*ab), updates, params, a, b
            )
            return joint.kept(global_sum(products), state.gamma)

        barf = joint.kept(state.barf + share * (widen(value) - state.barf), state.barf)
        gamma = joint.kept(state.gamma + share * (dot(updates, params) - state.gamma), state.gamma)
        along, power = dot(new["exp_avg"], params), dot(new["exp_avg"], steps)
        shrink, bound = 1 + rate * weight_decay, state.lb
        level = barf + (along / shrink - gamma)
        if adapts:  # An estimate above the model would stop all progress.
            halved = jnp.maximum(level / (2 * weight), lower_bound)
            bound = jnp.where(level < weight * bound, halved, bound)
        room = shrink * jnp.maximum(level - weight * bound, 0)
        step_size = jnp.minimum(rate / weight, joint.quotient(room, power))
        if adapts:
            estimate = (barf + (along - gamma) - step_size * power / 2) / weight
            bound = jnp.maximum(estimate, lower_bound)
        scalars = step_size / shrink, rate * weight_decay / shrink
        state = kind(**new, barf=barf, gamma=gamma, lb=joint.kept(bound, state.lb), count=t)
        return map_updates(proximal, steps, params, scalars), state

    return joint.descending(init, update, kind)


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
