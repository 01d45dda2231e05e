"""Yogi."""

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    NonNegative,
    Rate,
    Slot,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adam import ScaleByAdamState
from gradxform.transforms.scaling import scale_by_learning_rate


@transformation
def scale_by_yogi(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-3,
    eps_root: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 1e-6,
) -> GradientTransformation:
    """`scale_by_adam` with a second moment that changes by amounts, not by fractions.

        v -= (1 - b2) sign(v - g²) g²

    `v` starts at `initial_accumulator_value`.

    Zaheer et al., "Adaptive methods for nonconvex optimization", 2018.
    """

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        power = square(g)
        mu = moving_average(mu, g, b1)
        nu = nu - (1 - b2) * jnp.sign(nu - power) * power
        return debiased(mu, b1, t) / denominator(debiased(nu, b2, t), eps, eps_root), mu, nu

    return lift(
        rule,
        ScaleByAdamState,
        yields="direction",
        mu=Slot(),
        nu=Slot(initial_accumulator_value, squares=True),
    )


@transformation
def yogi(
    learning_rate: Rate, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Yogi: `scale_by_yogi`, then the learning rate."""
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))
