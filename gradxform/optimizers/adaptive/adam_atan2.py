"""Adam without an epsilon."""

from typing import Any

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    Positive,
    Rate,
    Slot,
    chain,
    debiased,
    denominator,
    lift,
    magnitude,
    moving_average,
    quotient,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adam import ScaleByAdamState
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


@transformation
def scale_by_adam_atan2(
    b1: Decay = 0.9, b2: Decay = 0.999, a: Positive = 1.0, b: Positive = 1.0, mu_dtype: Any = None
) -> GradientTransformation:
    """`scale_by_adam` with an arctangent for the division: bounded, and free of any epsilon.

        update = a atan2(m', b sqrt(v'))

    A large `a = b` gives Adam back. A complex entry keeps its phase.

    Everett et al., "Scaling exponents across parameterizations and optimizers", 2024.
    """

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        mu, nu = moving_average(mu, g, b1), moving_average(nu, square(g), b2)
        ratio = debiased(mu, b1, t) / (b * denominator(debiased(nu, b2, t)))
        if jnp.iscomplexobj(ratio):
            return a * ratio * quotient(jnp.arctan(magnitude(ratio)), magnitude(ratio)), mu, nu
        return a * jnp.arctan(ratio), mu, nu

    return lift(
        rule, ScaleByAdamState, yields="direction", mu=Slot(dtype=mu_dtype), nu=Slot(squares=True)
    )


@transformation
def adam_atan2(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    a: Positive = 1.0,
    b: Positive = 1.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """`scale_by_adam_atan2`, decoupled weight decay, then the learning rate."""
    return chain(
        scale_by_adam_atan2(b1, b2, a, b, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
