"""AdaMax."""

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Slot,
    chain,
    debiased,
    lift,
    moving_average,
    transformation,
)
from gradxform.optimizers.adaptive.adam import ScaleByAdamState
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


@transformation
def scale_by_adamax(
    b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """Divide the gradient's moving average by its decaying maximum.

        m = b1 m + (1 - b1) g
        v = max(b2 v, |g| + eps)
        update = m / (1 - b1^t) / v

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015, section 7.
    """

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        nu = jnp.maximum(b2 * nu, jnp.abs(g) + eps)
        return debiased(mu, b1, t) / jnp.where(nu == -0.0, 1, nu), mu, nu

    return lift(rule, ScaleByAdamState, yields="direction", mu=Slot(), nu=Slot(magnitudes=True))


@transformation
def adamax(
    learning_rate: Rate, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """AdaMax: `scale_by_adamax`, then the learning rate."""
    return chain(scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


@transformation
def adamaxw(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
) -> GradientTransformation:
    """AdaMax with decoupled weight decay on the leaves that `mask` selects."""
    return chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
