"""Adam with a learning rate that it estimates itself: D-Adaptation and Prodigy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    AllLeaves,
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    Slot,
    Stage,
    Tree,
    average_weight,
    bounded,
    bounded_sum,
    denominator,
    is_zero,
    lift,
    magnitude,
    moving_average,
    own_state,
    quotient,
    real_product,
    require,
    safe_increment,
    square,
    stage,
    successor,
    transformation,
    value_at,
)
from gradxform.transforms.weight_decay import add_decayed_weights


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


def _step_size(state: Any, learning_rate: Rate, b1: Scalar, b2: Scalar) -> Array:
    """The estimate, times the schedule and Adam's bias corrections."""
    t = safe_increment(state.count)
    correction = jnp.sqrt(average_weight(b2, t)) / average_weight(b1, t)
    return state.estim_lr * value_at(learning_rate, state.count) * correction


def _optimizer(tx: Stage, rate: Rate, betas: Any, weight_decay: Scalar, mask: Mask) -> Stage:
    """`tx`, with weight decay in proportion to its step size, and its estimate as its rate."""

    def estimate(state: Any) -> Array:
        return own_state(state).estim_lr * value_at(rate, own_state(state).count)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        steps, new = tx.update(updates, state, params, **extra)
        step_size = _step_size(own_state(state), rate, *betas)
        decay = stage(add_decayed_weights(-weight_decay * step_size, mask))
        return decay.update(steps, decay.init(params), params)[0], new

    if is_zero(weight_decay):
        return tx.declaring(rate=estimate)
    return Stage(tx.init, update, yields="step", takes_gate=True, rereads=True, rate=estimate)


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

    def agreement(g: Array, m: Array, v: Array, s: Array) -> Array:
        return real_product(g, s / denominator(v, eps))

    def next_s(s: Array, g: Array, a: Array) -> Array:
        return moving_average(s, bounded(a * g), b3)

    def scalars(t: Array, *, state: Any, leaves: AllLeaves) -> tuple[Array, dict[str, Array]]:
        a = _step_size(state, learning_rate, b1, b2)
        r = successor(moving_average(state.numerator_weighted, a * leaves.sum(agreement), b3), a)
        size = leaves.sum(lambda g, m, v, s: magnitude(next_s(s, g, a)))
        d = jnp.maximum(state.estim_lr, quotient(r, (1 - b3) * size))
        return a, {"estim_lr": d, "numerator_weighted": r}

    def rule(g: Array, m: Array, v: Array, s: Array, *, scalars: Array) -> tuple[Array, ...]:
        m = moving_average(m, bounded(scalars * g), b1)
        v = moving_average(v, square(g), b2)
        return -m / denominator(v, eps), m, v, next_s(s, g, scalars)

    tx = lift(
        rule,
        DAdaptAdamWState,
        scalars=scalars,
        shared={"estim_lr": estim_lr0, "numerator_weighted": 0.0},
        yields="step",
        exp_avg=Slot(),
        exp_avg_sq=Slot(squares=True),
        grad_sum=Slot(),
    )
    return _optimizer(tx, learning_rate, betas, weight_decay, weight_decay_mask)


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

    def progress(g: Array, m: Array, v: Array, s: Array, p0: Array, *, param: Array) -> Array:
        return real_product(g, p0 - param)

    def next_s(s: Array, g: Array, weight: Array) -> Array:
        return bounded_sum(b3 * s, bounded(weight * g))

    def scalars(t: Array, *, state: Any, leaves: AllLeaves) -> tuple[Any, dict[str, Array]]:
        d, a = state.estim_lr, _step_size(state, learning_rate, b1, b2)
        weight = d / estim_lr0 * (d if safeguard_warmup else a)
        r = successor(b3 * state.numerator_weighted + d / estim_lr0 * a * leaves.sum(progress), d)
        size = leaves.sum(lambda g, m, v, s, p0: magnitude(next_s(s, g, weight)))
        estimate = jnp.maximum(d, estim_lr_coef * quotient(r, size))
        return (d, a, weight), {"estim_lr": estimate, "numerator_weighted": r}

    def rule(
        g: Array, m: Array, v: Array, s: Array, p0: Array, *, scalars: Any
    ) -> tuple[Array, ...]:
        d, a, weight = scalars
        m = moving_average(m, bounded(d * g), b1)
        v = moving_average(v, square(bounded(d * g)), b2)
        return -a * m / denominator(v, d * eps), m, v, next_s(s, g, weight), p0

    tx = lift(
        rule,
        ProdigyState,
        scalars=scalars,
        shared={"estim_lr": estim_lr0, "numerator_weighted": 0.0},
        yields="step",
        exp_avg=Slot(),
        exp_avg_sq=Slot(squares=True),
        grad_sum=Slot(),
        params0=Slot("param"),
    )
    return _optimizer(tx, learning_rate, betas, weight_decay, weight_decay_mask)
