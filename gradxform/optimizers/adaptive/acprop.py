"""ACProp."""

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Slot,
    bounded,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adabelief import ScaleByBeliefState
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


@transformation
def scale_by_acprop(
    b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-16, eps_root: NonNegative = 1e-16
) -> GradientTransformation:
    """Divide the gradient by how far earlier ones strayed from their average.

        update = g / (sqrt(v / (1 - b2^(t-1))) + eps)
        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) (g - m)² + eps_root

    The first gradient has no earlier ones, and passes unchanged.

    Zhuang et al., "Momentum centering and asynchronous update for adaptive gradient methods", 2021.
    """

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        nu_hat = debiased(nu, b2, jnp.maximum(t - 1, 1))
        step = g / denominator(nu_hat, jnp.where(t == 1, 1.0, eps))
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(bounded(g - mu)) + eps_root / (1 - b2), b2)
        return step, mu, nu

    return lift(rule, ScaleByBeliefState, yields="direction", mu=Slot(), nu=Slot(squares=True))


@transformation
def acprop(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """ACProp: `scale_by_acprop`, decoupled weight decay, then the learning rate."""
    return chain(
        scale_by_acprop(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
