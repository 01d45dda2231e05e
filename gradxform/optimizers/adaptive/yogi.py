"""Yogi."""

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import moving_average, square
from gradxform.base.types import Array, GradientTransformation
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.optimizers.adaptive.adam import Corrections, ScaleByAdamState
from gradxform.storage.slots import Slot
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

    def rule(g: Array, mu: Array, nu: Array, *, scalars: Corrections) -> tuple[Array, ...]:
        power = square(g)
        mu = moving_average(mu, g, b1)
        nu = nu - (1 - b2) * jnp.sign(nu - power) * power
        return scalars.step(g, mu, nu), mu, nu

    return lift(
        rule,
        ScaleByAdamState,
        scalars=lambda t: Corrections.at(t, b1, b2, eps, eps_root),
        mu=Slot(),
        nu=Slot(initial_accumulator_value, squares=True),
    )


@transformation
def yogi(
    learning_rate: Rate, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Yogi: `scale_by_yogi`, then the learning rate."""
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))
