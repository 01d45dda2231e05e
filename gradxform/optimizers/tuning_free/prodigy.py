"""Adam with a learning rate that it estimates itself: D-Adaptation and Prodigy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Positive, Rate, require
from gradxform.base.numerics import (
    average_weight,
    bounded,
    bounded_sum,
    denominator,
    is_zero,
    moving_average,
    safe_increment,
    square,
    square_limit,
    value_at,
    zero_count,
)
from gradxform.base.types import Array, GradientTransformation, Mask, Scalar, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import global_sum
from gradxform.jaxpr.fences import after
from gradxform.optimizers import joint
from gradxform.transforms.weight_decay import add_decayed_weights

_SLOTS = {"exp_avg": joint.ZEROS, "exp_avg_sq": joint.SQUARES, "grad_sum": joint.ZEROS}


class DAdaptAdamWState(NamedTuple):
    """`m`, `v`, `s`, `d` and `r` of `dadapt_adamw`, and the step count."""

    exp_avg: Tree
    exp_avg_sq: Tree
    grad_sum: Tree
    estim_lr: Array
    numerator_weighted: Array
    count: Array  # type: ignore[assignment]


class ProdigyState(NamedTuple):
    """`m`, `v`, `s`, `p₀`, `d` and `r` of `prodigy`, and the step count."""

    exp_avg: Tree
    exp_avg_sq: Tree
    grad_sum: Tree
    params0: Tree
    estim_lr: Array
    numerator_weighted: Array
    count: Array  # type: ignore[assignment]


def _checked(betas: Sequence[Scalar]) -> Sequence[Scalar]:
    reason = f"`betas` must be two numbers in [0, 1), but is {betas!r}."
    require(isinstance(betas, tuple | list) and len(betas) == 2, reason)
    for beta in betas:
        require((beta >= 0) & (beta < 1), reason)
    return betas


def _first_state(kind: type[Any], slots: Any, estimate: Scalar, params: Tree) -> Any:
    return kind(
        **joint.first_values(slots, params),
        estim_lr=joint.first_scalar(params, estimate),
        numerator_weighted=joint.first_scalar(params),
        count=zero_count(),
    )


def _step_size(state: Any, learning_rate: Rate, b1: Scalar, b2: Scalar) -> Array:
    """The estimate, times the schedule and Adam's bias corrections."""
    t = safe_increment(state.count)
    correction = jnp.sqrt(average_weight(b2, t)) / average_weight(b1, t)
    return state.estim_lr * value_at(learning_rate, state.count) * correction


def _estimated(state: Any, new: Any, numerator: Array, factor: Scalar, params: Tree) -> Any:
    """The next state, with the estimate raised to `factor r / ‖s‖₁` if that is larger."""
    size = global_sum(joint.terms(lambda s, p: joint.magnitude(s), new["grad_sum"], params))
    numerator = joint.kept(numerator, state.numerator_weighted)
    estimate = jnp.maximum(state.estim_lr, factor * joint.quotient(numerator, size))
    return state._replace(
        **new,
        estim_lr=joint.kept(estimate, state.estim_lr),
        numerator_weighted=numerator,
        count=safe_increment(state.count),
    )


def _decayed(steps: Tree, params: Tree, decay: Scalar, step_size: Array, mask: Mask) -> Tree:
    if is_zero(decay):
        return steps
    tx = stage(add_decayed_weights(decay * step_size, mask))
    return tx.update(steps, tx.init(params), params)[0]


def _weighted(g: Array, weight: Scalar) -> Array:
    return bounded(weight * g, square_limit(g))


@transformation
def dadapt_adamw(
    learning_rate: Rate = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
) -> GradientTransformation:
    """AdamW whose learning rate `d` is a growing lower bound on the distance to the solution.

        a = d lr sqrt(1 - b2^t) / (1 - b1^t)      c = sqrt(b2)
        r = c r + (1 - c) a ⟨g, s / (sqrt(v) + eps)⟩
        m = b1 m + (1 - b1) a g                   v = b2 v + (1 - b2) g²
        s = c s + (1 - c) a g                     d = max(d, r / ((1 - c) ‖s‖₁))
        p -= m / (sqrt(v) + eps) + a weight_decay p

    Defazio and Mishchenko, "Learning-rate-free learning by D-Adaptation", 2023. As in Optax, `a`
    has Adam's bias correction, which the authors' code leaves off by default.

    Args:
        learning_rate: Multiplies the estimate. A schedule should peak at 1.
        betas: Adam's `b1` and `b2`.
        eps: Added to the root.
        estim_lr0: The first `d`, which should be too small.
        weight_decay: Decoupled weight decay.
        weight_decay_mask: Which leaves decay, as in `masked`.
    """
    b1, b2 = _checked(betas)
    b3 = b2**0.5

    def rule(g: Array, m: Array, v: Array, s: Array, *, scalars: Array) -> tuple[Array, ...]:
        m, v = moving_average(m, _weighted(g, scalars), b1), moving_average(v, square(g), b2)
        return m / denominator(v, eps), m, v, moving_average(s, _weighted(g, scalars), b3)

    def agreement(g: Array, p: Array, s: Array, v: Array) -> Array:
        return joint.inner_product(_weighted(g, 1.0), s / denominator(v, eps))

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        step_size = _step_size(state, learning_rate, b1, b2)
        dot = global_sum(joint.terms(agreement, updates, params, state.grad_sum, state.exp_avg_sq))
        steps, new = joint.advance(rule, _SLOTS, state, updates, params, step_size)
        gain = step_size * joint.kept(dot, state.numerator_weighted)
        numerator = moving_average(state.numerator_weighted, gain, b3)
        steps = _decayed(steps, params, weight_decay, step_size, weight_decay_mask)
        return steps, _estimated(state, new, numerator, 1 / (1 - b3), params)

    return joint.descending(
        lambda params: _first_state(DAdaptAdamWState, _SLOTS, estim_lr0, params),
        update,
        DAdaptAdamWState,
    )


@transformation
def prodigy(
    learning_rate: Rate = 1.0,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    beta3: Decay | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: Positive = 1e-6,
    estim_lr_coef: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Mask = None,
) -> GradientTransformation:
    """As `dadapt_adamw`, but gradients are weighted by `d`, so that the estimate grows sooner.

        a = d lr sqrt(1 - b2^t) / (1 - b1^t)
        m = b1 m + (1 - b1) d g                   v = b2 v + (1 - b2) d² g²
        r = b3 r + a (d / d₀) ⟨g, p₀ - p⟩         s = b3 s + a (d / d₀) g
        p -= a (m / (sqrt(v) + d eps) + weight_decay p)
        d = max(d, estim_lr_coef r / ‖s‖₁)

    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner", 2024. Here
    too the bias correction is always on, so `d` grows later than with the authors' defaults.

    Args:
        learning_rate: Multiplies the estimate. A schedule should peak at 1.
        betas: Adam's `b1` and `b2`.
        beta3: `b3`; by default, `sqrt(b2)`.
        eps: Added to the root.
        estim_lr0: `d₀`, which should be too small.
        estim_lr_coef: Multiplies each new estimate.
        weight_decay: Decoupled weight decay.
        safeguard_warmup: Use `d` for `a` in `s`, so that a warm-up does not inflate the estimate.
        weight_decay_mask: Which leaves decay, as in `masked`.
    """
    b1, b2 = _checked(betas)
    b3 = b2**0.5 if beta3 is None else beta3

    def rule(g: Array, m: Array, v: Array, s: Array, *, scalars: Any) -> tuple[Array, ...]:
        d, step_size, weight = scalars
        m, v = (
            moving_average(m, _weighted(g, d), b1),
            moving_average(v, square(_weighted(g, d)), b2),
        )
        s = bounded_sum(b3 * s, _weighted(g, weight))
        return step_size * m / denominator(v, d * eps), m, v, s

    def progress(g: Array, p: Array, origin: Array) -> Array:
        return joint.inner_product(_weighted(g, 1.0), origin - p)

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        dot = global_sum(joint.terms(progress, updates, params, state.params0))
        step_size = after([dot], _step_size(state, learning_rate, b1, b2))  # It reads the old p.
        d, growth = state.estim_lr, state.estim_lr / estim_lr0
        scalars = d, step_size, growth * (d if safeguard_warmup else step_size)
        steps, new = joint.advance(rule, _SLOTS, state, updates, params, scalars)
        numerator = b3 * state.numerator_weighted + growth * step_size * dot
        steps = _decayed(steps, params, weight_decay, step_size, weight_decay_mask)
        return steps, _estimated(state, new, numerator, estim_lr_coef, params)

    slots = {**_SLOTS, "params0": joint.ORIGIN}
    return joint.descending(
        lambda params: _first_state(ProdigyState, slots, estim_lr0, params), update, ProdigyState
    )
