"""Limits on the size of updates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Finite, NonNegative, require
from gradxform.base.numerics import safe_sqrt, widen
from gradxform.base.types import Array, EmptyState, GradientTransformation, Scalar
from gradxform.core.lift import lift
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import Axes, ScaledNorm, norm, scaled_norm
from gradxform.core.roles import Role, followed_by
from gradxform.core.totals import AllLeaves
from gradxform.core.traits import Stage
from gradxform.transforms.scaling import scale


def shrinkage(norm: ScaledNorm, limit: Scalar) -> Array:
    """The root of `min(1, limit / norm)`, for `shrink`. The factor itself might underflow."""
    fits = norm.unscaled() <= limit
    size = jnp.sqrt(jnp.where(fits, 1, norm.value)) / jnp.sqrt(jnp.where(fits, 1, norm.scale))
    return safe_sqrt(jnp.where(fits, 1, limit).astype(size.dtype)) / size


def shrink(g: Array, *, scalars: Array) -> Array:
    """Multiply by the square of a `shrinkage`."""
    return g * scalars * scalars


@transformation
def clip_by_global_norm(max_norm: NonNegative) -> GradientTransformation:
    """Shrink all updates by one factor, so that their joint norm is at most `max_norm`.

    Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks", 2013.
    """

    def scalars(t: None, *, leaves: AllLeaves) -> Array:
        return shrinkage(leaves.scaled_norm(), max_norm)

    return lift(shrink, scalars=scalars, yields="gradient")


@transformation
def clip(max_delta: NonNegative) -> GradientTransformation:
    """Limit each entry to `[-max_delta, max_delta]`. A complex entry keeps its phase."""

    def rule(g: Array) -> Array:
        if jnp.iscomplexobj(g):
            return shrink(g, scalars=shrinkage(scaled_norm(g, ()), max_delta))
        return jnp.clip(g, -max_delta, max_delta)

    return lift(rule, yields="gradient")


def _unit_axes(x: Array, axis: Axes) -> Axes:
    shape = jnp.shape(x)
    if axis is not None:
        require(
            all(-len(shape) <= one < len(shape) for one in np.atleast_1d(axis)),
            f"`axis` is {axis}, but the shape is {shape}. Leave `axis` out, or use `masked`.",
        )
        return axis
    if sum(size != 1 for size in shape) <= 1:
        return None
    return 0 if len(shape) <= 3 else tuple(range(len(shape) - 1))


def unitwise_norm(x: Array, axis: Axes = None) -> Array:
    """For each entry of `x`, the Euclidean norm of the unit it belongs to.

    By default a vector is one unit, whatever axes of length 1 it has. Two or three axes are reduced
    over the first, as for a dense layer. More are reduced over all but the last, as for a
    convolution.
    """
    return jnp.broadcast_to(norm(x, _unit_axes(x, axis), keepdims=True), jnp.shape(x))


def unitwise_clip(g_norm: Array, max_norm: Array, grad: Array, div_eps: Scalar = 1e-6) -> Array:
    """Multiply `grad` by `max_norm / max(g_norm, div_eps)` where `g_norm` reaches `max_norm`."""
    fits = g_norm < max_norm
    size = jnp.maximum(widen(g_norm), div_eps)
    factor = jnp.where(fits, 1, widen(max_norm)) / jnp.where(fits | (size == 0), 1, size)
    return (widen(grad) * factor).astype(jnp.result_type(grad, float))


@transformation
def adaptive_grad_clip(
    clipping: NonNegative, eps: NonNegative = 1e-3, axis: Axes = None
) -> GradientTransformation:
    """Shrink each unit's update to a fraction of the size of its weights.

        update = g min(1, clipping max(‖p‖, eps) / ‖g‖)

    Brock et al., "High-performance large-scale image recognition without normalization", 2021.

    Args:
        clipping: The largest ratio of the two norms.
        eps: The least norm that weights count as having, so that zero weights can move.
        axis: The axes that the norms are taken over; by default, as in `unitwise_norm`.
    """

    def rule(g: Array, *, param: Array) -> Array:
        axes = _unit_axes(g, axis)
        limit = clipping * jnp.maximum(norm(param, axes, keepdims=True), eps)
        return shrink(g, scalars=shrinkage(scaled_norm(g, axes, keepdims=True), limit))

    return lift(rule, yields="gradient")


class NormalizeState(NamedTuple):
    """`normalize` remembers nothing."""


def _normalizing(factor: Scalar, eps: Scalar, state: type[Any], yields: Role) -> Stage:
    def scalars(t: None, *, leaves: AllLeaves) -> ScaledNorm:
        value, unit = leaves.scaled_norm()
        return ScaledNorm(jnp.where(value + eps * unit == 0, unit, value + eps * unit), unit)

    def rule(g: Array, *, scalars: ScaledNorm) -> Array:
        return g * scalars.scale * (1 / scalars.value) * factor

    return lift(rule, state, scalars=scalars, yields=yields)


@transformation
def normalize() -> GradientTransformation:
    """Divide the updates by their joint norm. Zeros stay zeros."""
    return _normalizing(1.0, 0.0, NormalizeState, "direction")


@transformation
def normalize_by_update_norm(
    scale_factor: Finite = 1.0, eps: NonNegative = 1e-6
) -> GradientTransformation:
    """Give the updates a fixed joint norm: `update = scale_factor g / (‖g‖ + eps)`."""
    yields = followed_by("direction", stage(scale(scale_factor)).traits.yields, is_rate=False)
    return _normalizing(scale_factor, eps, EmptyState, "step").declaring(yields=yields)
