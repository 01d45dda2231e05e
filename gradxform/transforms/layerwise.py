"""Stages that resize each leaf as a block, by its own norm or its parameter's."""

import jax.numpy as jnp

from gradxform.base.checks import NonNegative, Positive
from gradxform.base.numerics import square, square_limit
from gradxform.base.types import Array, GradientTransformation, Scalar
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.core.reductions import ScaledNorm, norm, rms, scaled_norm
from gradxform.transforms.clipping import shrink, shrinkage


def block_shrinkage(x: Array, threshold: Scalar) -> Array:
    """The `shrinkage` that brings the root mean square of `x` down to `threshold`."""
    size = rms(x)
    return shrinkage(ScaledNorm(size, jnp.ones_like(size)), threshold)


def with_squared_norm(g: Array) -> tuple[Array, Array]:
    """`g` and `‖g‖²`, after shrinking `g` as a whole if that would overflow."""
    size, limit = norm(g), square_limit(g)
    return g * (limit / jnp.maximum(size, limit)), square(jnp.minimum(size, limit))


@transformation
def clip_by_block_rms(threshold: NonNegative) -> GradientTransformation:
    """Shrink each leaf whose root mean square exceeds `threshold`, down to that.

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost", 2018.
    """
    return lift(lambda g: shrink(g, scalars=block_shrinkage(g, threshold)), yields="gradient")


@transformation
def scale_by_param_block_norm(min_scale: NonNegative = 1e-3) -> GradientTransformation:
    """Multiply each leaf by the norm of its parameter, or by `min_scale` if that is larger."""
    return lift(lambda g, *, param: g * jnp.maximum(norm(param), min_scale), yields="gradient")


@transformation
def scale_by_param_block_rms(min_scale: NonNegative = 1e-3) -> GradientTransformation:
    """Multiply each leaf by its parameter's root mean square, or by `min_scale` if larger."""
    return lift(lambda g, *, param: g * jnp.maximum(rms(param), min_scale), yields="gradient")


def trusted(
    g: Array,
    g_norm: ScaledNorm,
    param: Array,
    min_norm: Scalar = 0.0,
    coefficient: Scalar = 1.0,
    eps: Scalar = 0.0,
) -> Array:
    """One leaf of `scale_by_trust_ratio`, given its norm."""
    size, unit = g_norm  # Work in the norm's own unit, since the plain ratio may be out of range.
    size, target = jnp.maximum(size, min_norm * unit), jnp.maximum(norm(param), min_norm)
    is_kept = (size == 0) | (target == 0)
    wanted = jnp.where(is_kept, 1, coefficient * target)
    return g * jnp.where(is_kept, 1, unit) * (wanted / jnp.where(is_kept, 1, size + eps * unit))


@transformation
def scale_by_trust_ratio(
    min_norm: NonNegative = 0.0, trust_coefficient: Positive = 1.0, eps: NonNegative = 0.0
) -> GradientTransformation:
    """Give each leaf a norm in proportion to its parameter's.

        update = g trust_coefficient ‖p‖ / (‖g‖ + eps)

    Both norms count as at least `min_norm`. If either is still zero, the leaf is left as it is.

    You, Gitman and Ginsburg, "Large batch training of convolutional networks", 2017.
    """
    return lift(
        lambda g, *, param: trusted(g, scaled_norm(g), param, min_norm, trust_coefficient, eps),
        yields="direction",
    )
