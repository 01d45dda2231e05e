"""Checking and lining up the arguments of a loss.

Losses reduce with `jax.numpy`, not `core.reductions`: an example's loss is its own, and inside
`shard_map` must not be summed with those on other devices.
"""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal, WrongType
from gradxform.base.numerics import cast, dtype_of, working_dtype
from gradxform.base.types import Array

Axis: TypeAlias = int | tuple[int, ...] | None
Shape: TypeAlias = tuple[int, ...]


def floats(*arrays: Any) -> list[Array]:
    """Real arrays in one dtype, float32 or wider."""
    given = [jnp.asarray(x) for x in arrays]
    dtype = working_dtype(*([x for x in given if not x.weak_type] or given))
    if any(map(jnp.iscomplexobj, given)):
        raise WrongType("losses take real arrays. Pass the real and imaginary parts separately.")
    return [cast(x, dtype) for x in given]


def like(value: Any, x: Array) -> Array:
    """A hyperparameter with the dtype and rank of `x`."""
    return jax.lax.broadcast_to_rank(cast(value, x.dtype), x.ndim)


def axes_of(axis: Axis, ndim: int) -> Shape:
    """`axis` as a tuple of non-negative numbers."""
    axes = range(ndim) if axis is None else np.atleast_1d(axis).tolist()
    if not all(-ndim <= one < ndim for one in axes):
        raise Refusal(f"`axis` is {axis}, but the arrays have {ndim} axes.")
    return tuple(one % ndim for one in axes)


def common_shape(a: Shape, b: Shape, name: str, *, pairwise: bool = False) -> Shape:
    """The broadcast of two shapes, unless a stray axis would cross every example with all."""
    try:
        shape = np.broadcast_shapes(a, b)
    except ValueError:
        raise WrongType(f"`{name}` has shape {b}, which does not fit {a}.") from None
    is_stray = len(a) != len(b) and [n for n in a if n != 1] == [n for n in b if n != 1]
    if is_stray and not pairwise and math.prod(shape) > math.prod(a):
        raise Refusal(
            f"`{name}` has shape {b}, which would broadcast against {a} to {shape}, comparing "
            "every prediction with every target. Squeeze the extra axis; or, if all pairs are "
            "meant, give both arrays the same number of axes."
        )
    return shape


def elementwise(x: Any, y: Any, name: str) -> tuple[Array, Array]:
    """Predictions and the targets called `name`, in one dtype and shape."""
    x, y = floats(x, y)
    shape = common_shape(x.shape, y.shape, name)
    return _spread(x, shape), _spread(y, shape)


def vectors(x: Any, y: Any, name: str, axis: Axis, *, pairwise: bool) -> tuple[Array, Array]:
    """The same for a loss that reduces over `axis`, along which nothing may broadcast."""
    x, y = floats(x, y)
    shape = common_shape(x.shape, y.shape, name, pairwise=pairwise)
    for one in axes_of(axis, len(shape)):
        sizes = {v.shape[one - len(shape)] for v in (x, y) if v.ndim >= len(shape) - one}
        if len(sizes) > 1:
            raise WrongType(
                f"`{name}` has shape {y.shape}, but needs the length of {x.shape} along axis "
                f"{one}. If it holds class indices, encode them with `jax.nn.one_hot`."
            )
    return _spread(x, shape), _spread(y, shape)


def _spread(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else jnp.broadcast_to(x, shape)


def included(where: Any, x: Array, fill: float = 0.0) -> Array:
    """`x` with `fill` for the entries left out, so that not even a NaN there has an effect."""
    if where is None:
        return x
    where = jnp.asarray(where, bool)
    if common_shape(x.shape, where.shape, "where", pairwise=True) != x.shape:
        raise Refusal(f"`where` has shape {where.shape}, which would enlarge {x.shape}.")
    return jnp.where(where, x, fill)


def weighted(weight: Array, value: Array) -> Array:
    """`weight * value`, where zero times infinity is zero."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def integers(labels: Any) -> Array:
    """Class indices, wide enough to compare with any number of classes."""
    labels = jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise WrongType(f"`labels` must be integer class indices, but has dtype {labels.dtype}.")
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def with_labels(scores: Any, labels: Any) -> tuple[Array, Array]:
    """Scores with the classes last, and a mask of each example's class, if that is in range."""
    (scores,) = floats(scores)
    # A float that is not a whole number matches no class.
    labels = (
        integers(labels) if jnp.issubdtype(dtype_of(labels), jnp.integer) else floats(labels)[0]
    )
    shape = (*common_shape(scores.shape[:-1], labels.shape, "labels"), scores.shape[-1])
    classes = jax.lax.broadcasted_iota(labels.dtype, shape, len(shape) - 1)
    return _spread(scores, shape), classes == _spread(labels[..., None], shape)


def nan_unless(is_valid: Array, loss: Array) -> Array:
    """NaN where the input is not valid, with no gradient."""
    return jnp.where(is_valid, loss, jnp.nan)


def if_labelled(labels: Any, is_label: Array, loss: Array) -> Array:
    """0 for a negative label, which is padding, and NaN for any other that matches no class."""
    is_padding = _spread(jnp.asarray(labels) < 0, loss.shape)
    return jnp.where(is_padding, 0, nan_unless(is_label.any(-1), loss))
