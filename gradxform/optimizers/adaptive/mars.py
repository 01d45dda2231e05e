"""Variance reduction for any method with momentum."""

from typing import NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Slot,
    Tree,
    bounded,
    chain,
    largest_float,
    lift,
    transformation,
)
from gradxform.optimizers.adaptive.adam import adamw
from gradxform.transforms.clipping import clip_by_global_norm


class ScaleByMarsState(NamedTuple):
    """The step count and the last gradient."""

    count: Array  # type: ignore[assignment]
    last_grad: Tree


@transformation
def scale_by_mars(gamma: NonNegative = 0.025, b1: Decay = 0.95) -> GradientTransformation:
    """Add the gradient's latest change to it. Put it before a method whose momentum is `b1`.

        update = g + gamma b1 / (1 - b1) (g - last g)

    The first gradient passes unchanged. This is the paper's approximate form, which reuses the
    last batch's gradient instead of taking a second one.

    Yuan et al., "MARS: unleashing the power of variance reduction for training large models", 2024.
    """

    def rule(g: Array, last: Array, *, scalars: Array) -> tuple[Array, Array]:
        return bounded(g + scalars * (g - last), largest_float(g)), g

    return lift(
        rule,
        ScaleByMarsState,
        yields="gradient",
        scalars=lambda t: jnp.where(t == 1, 0.0, gamma * b1 / (1 - b1)),
        last_grad=Slot(),
    )


@transformation
def mars(
    learning_rate: Rate,
    b1: Decay = 0.95,
    b2: Decay = 0.99,
    gamma: NonNegative = 0.025,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    max_norm: NonNegative = 1.0,
) -> GradientTransformation:
    """MARS-AdamW: `scale_by_mars`, clipping to a global norm of `max_norm`, then `adamw`.

    The authors' code clips each leaf on its own instead, and leaves vectors to plain AdamW.
    """
    return chain(
        scale_by_mars(gamma, b1),
        clip_by_global_norm(max_norm),
        adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask),
    )
