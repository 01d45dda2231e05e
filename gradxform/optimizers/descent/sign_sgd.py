"""Descent along the gradient's sign."""

from typing import Any

import jax.numpy as jnp

from gradxform.extend import Decay, GradientTransformation, Rate, chain, lift, transformation
from gradxform.transforms.averaging import ema
from gradxform.transforms.scaling import scale_by_learning_rate


@transformation
def scale_by_sign() -> GradientTransformation:
    """Replace each entry by its sign: -1, 0 or 1, or `g / |g|` if it is complex."""
    return lift(lambda g: jnp.sign(g), yields="direction")


@transformation
def sign_sgd(learning_rate: Rate) -> GradientTransformation:
    """SignSGD: `p -= lr sign(g)`.

    Bernstein et al., "signSGD: compressed optimisation for non-convex problems", 2018.
    """
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


@transformation
def signum(
    learning_rate: Rate, beta: Decay = 0.9, accumulator_dtype: Any = None
) -> GradientTransformation:
    """`sign_sgd` with momentum: `m = beta m + (1 - beta) g` and `p -= lr sign(m)`."""
    return chain(
        ema(beta, debias=False, accumulator_dtype=accumulator_dtype),
        scale_by_sign(),
        scale_by_learning_rate(learning_rate),
    )
