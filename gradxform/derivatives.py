"""Functions with better derivatives than their plain forms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.numerics import cast, is_inexact, widen
from gradxform.base.types import Array, Scalar, Tree
from gradxform.core import reductions
from gradxform.storage.sparse import densified


def _at_least(x: Array, floor: Scalar) -> Array:
    floor = cast(floor, x.dtype)
    return jnp.where(x <= floor, floor, x)


def safe_norm(
    x: ArrayLike,
    min_norm: Scalar,
    ord: int | float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Array:
    """`max(jnp.linalg.norm(x, ord, axis, keepdims), min_norm)`, with a zero gradient at zero.

    The result is float32 or wider, and does not overflow on the way.
    """
    x = widen(densified(x))
    if ord is None:
        return _at_least(reductions.norm(x, axis, keepdims), min_norm)
    peak = jax.lax.stop_gradient(jnp.abs(x).max(axis, keepdims=True, initial=0))
    divisor = jnp.where((peak == 0) | jnp.isinf(peak) | (ord == 0), 1, peak)
    unit = jnp.where(peak == 0, 1, x / divisor.astype(x.dtype))
    norm = jnp.where(peak == 0, 0, divisor * jnp.linalg.norm(unit, ord, axis, keepdims=True))
    return _at_least(norm if keepdims else norm.squeeze(axis), min_norm)


def safe_root_mean_squares(x: ArrayLike, min_rms: Scalar) -> Array:
    """`max(sqrt(mean |x|²), min_rms)` in float32 or wider, with a zero gradient at zero."""
    return _at_least(reductions.rms(widen(densified(x))), min_rms)


@jax.custom_jvp
def _scale_derivative(x: Array, scale: Scalar) -> Array:
    return x


@_scale_derivative.defjvp
def _scale_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, scale), tangent = primals, widen(tangents[0])
    scaled = tangent * cast(scale, tangent.dtype)
    return _scale_derivative(x, scale), scaled.astype(jnp.result_type(x))


def scale_gradient(inputs: Tree, scale: Scalar) -> Tree:
    """`inputs` unchanged, but with derivatives through them multiplied by `scale`."""
    return jax.tree.map(lambda x: _scale_derivative(x, scale) if is_inexact(x) else x, inputs)
