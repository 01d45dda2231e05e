"""Optimizers whose steps are in proportion to each leaf's norm: LARS, LAMB and Fromage."""

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    EmptyState,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    WeightDecaySchedule,
    chain,
    lift,
    masked_rule,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.descent.sgd import trace
from gradxform.transforms.layerwise import scale_by_trust_ratio
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


@transformation
def lars(
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: Positive = 1e-3,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Decay = 0.9,
    nesterov: bool = False,
) -> GradientTransformation:
    """LARS: an L2 penalty, `scale_by_trust_ratio`, the learning rate, then momentum.

    The masks select the leaves that decay, and those that are rescaled.

    You, Gitman and Ginsburg, "Large batch training of convolutional networks", 2017.
    """
    rescale = scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked_rule(rescale, True if trust_ratio_mask is None else trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    )


@transformation
def lamb(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """LAMB: AdamW's step `u`, resized leaf by leaf: `p -= lr u ‖p‖ / ‖u‖`.

    `mask` selects the leaves that decay.

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes", 2020.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def _damped(rate: Scalar) -> Scalar:
    return rate / (1 + rate * rate) ** 0.5


@transformation
def _undo_growth(learning_rate: Rate) -> GradientTransformation:
    """Add `(1 / sqrt(1 + lr²) - 1) p` to a step."""

    def factor(t: Array) -> Array:
        rate = learning_rate(t - 1) if callable(learning_rate) else learning_rate
        return jnp.expm1(-jnp.log1p(rate * rate) / 2)

    return lift(
        lambda g, *, param, scalars: g + scalars * param,
        WeightDecaySchedule if callable(learning_rate) else EmptyState,
        yields="gradient",
        scalars=factor,
    )


@transformation
def fromage(learning_rate: Rate, min_norm: NonNegative = 1e-6) -> GradientTransformation:
    """Fromage: `p = (p - lr g ‖p‖ / ‖g‖) / sqrt(1 + lr²)`, with both norms at least `min_norm`.

    Bernstein et al., "On the distance between two neural networks and the stability of learning",
    2020.
    """
    rate = learning_rate
    return chain(
        scale_by_trust_ratio(min_norm),
        scale_by_learning_rate((lambda t: _damped(rate(t))) if callable(rate) else _damped(rate)),
        _undo_growth(rate),
    )
