"""Norms and means that neither overflow nor underflow, and allocate no copy of their input."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradxform.base.compiling import once_per_shape
from gradxform.base.numerics import (
    dtype_of,
    has_at_least,
    is_inexact,
    real_dtype,
    safe_sqrt,
    widen,
    working_dtype,
)
from gradxform.base.settings import settings
from gradxform.base.shards import require_whole
from gradxform.base.squares import is_tiny, scaled_squares, scales
from gradxform.base.trees import is_leaf, is_numeric
from gradxform.base.types import Array, Tree
from gradxform.storage.sparse import stored_values

Axes: TypeAlias = int | Sequence[int] | None

_SMALL_LEAF = 4096
_JOINED = 16  # Leaves that one kernel sums together.


class ScaledNorm(NamedTuple):
    """A norm as `value / scale`, where `scale` is a power of two that keeps `value` in range."""

    value: Array
    scale: Array

    def unscaled(self) -> Array:
        """The norm itself."""
        return self.value / self.scale


def _scaled_squares(arrays: list[Array], axis: Axes, keepdims: bool) -> Array:
    require_whole(*arrays)
    arrays = [jnp.asarray(x) if is_inexact(x) else widen(x) for x in arrays]
    rank = arrays[0].ndim
    axes = normalize_axis_tuple(range(rank) if axis is None else axis, rank)
    squares = scaled_squares(arrays, axes)
    return squares if keepdims else squares.squeeze([1 + axis for axis in axes])


def _pick_scale(squares: Array) -> ScaledNorm:
    def pick(tiny: Any, ordinary: Any, huge: Any) -> Array:
        not_tiny = jnp.where(jnp.isinf(squares[1]), huge, ordinary)
        return jnp.where(is_tiny(squares[1]), tiny, not_tiny).astype(squares.dtype)

    return ScaledNorm(safe_sqrt(pick(*squares)), pick(*scales(squares.dtype)))


def scaled_norm(x: Array, axis: Axes = None, keepdims: bool = False) -> ScaledNorm:
    """The Euclidean norm of one array, even where the dtype could not hold it."""
    return _pick_scale(_scaled_squares([x], axis, keepdims))


def norm(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The Euclidean norm of one array, in working precision. Its derivative at zero is zero."""
    return scaled_norm(x, axis, keepdims).unscaled()


def rms(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The root mean square of one array."""
    value, scale = scaled_norm(x, axis, keepdims)
    return value / _terms(x, value) ** 0.5 / scale


def scaled_global_norm(tree: Tree) -> ScaledNorm:
    """The Euclidean norm of all leaves together, even beyond the dtype's range."""
    numbers = [x for x in stored_values(tree) if is_inexact(x) or _is_integer(x)]
    leaves = [x if is_inexact(x) else widen(x) for x in numbers]
    dtype = real_dtype(working_dtype(*leaves))

    @once_per_shape
    def squares(group: list[Array]) -> Array:
        if dtype != np.float32:  # Each dtype has scales of its own.
            group = [jnp.asarray(x, np.result_type(dtype, working_dtype(x))) for x in group]
        return _scaled_squares(group, None, False)

    parts = list(map(squares, _groups(leaves))) or [jnp.zeros(3, dtype)]
    return _pick_scale(jax.lax.concatenate(parts, 0).reshape(-1, 3).sum(0))


def _groups(leaves: list[Any]) -> Iterator[list[Array]]:
    """Unsharded leaves of one type, to be added up before they are summed, by a single kernel."""
    alike = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        kind = jax.typeof(leaf)
        mesh, spec = kind.sharding.mesh, kind.sharding.spec
        is_whole = mesh.size <= 1 or (mesh.are_all_axes_explicit and not any(spec))
        may_join = is_whole and settings().rewrites  # `train_step` needs each leaf's own sum.
        alike[(kind.shape, kind.dtype, mesh) if may_join else index].append(leaf)
    for group in alike.values():
        if jnp.ndim(group[0]) and not has_at_least(group[0], _SMALL_LEAF + 1):
            yield [jax.lax.concatenate(group, 0)]  # However many, they cost little to copy.
        else:
            yield from (group[k : k + _JOINED] for k in range(0, len(group), _JOINED))


def global_norm(updates: Tree) -> Array:
    """The Euclidean norm of all leaves together, in working precision."""
    return scaled_global_norm(updates).unscaled()


def summed(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The sum over one array, in working precision."""
    require_whole(x)
    return widen(x).sum(axis, keepdims=keepdims)


def mean(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The mean over one array, in working precision; zero if it is empty."""
    total = summed(x, axis, keepdims)
    return total / _terms(x, total)


def largest(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """The maximum over one real array; minus infinity if it is empty."""
    require_whole(x)
    return widen(x).max(axis, keepdims=keepdims, initial=-jnp.inf)


def global_sum(tree: Tree) -> Array:
    """The sum over all real and complex leaves."""
    groups = _groups(_inexact_leaves(tree))
    parts = [summed(functools.reduce(jnp.add, map(widen, group))) for group in groups]
    return jnp.stack(parts).sum() if parts else jnp.zeros((), jnp.float32)


def global_dot(a: Tree, b: Tree) -> Array:
    """The real inner product of two trees, over the leaves that are real or complex in both."""

    def product(x: Any, y: Any) -> Array | None:
        return (widen(x).conj() * widen(y)).real if is_inexact(x) and is_inexact(y) else None

    return global_sum(jax.tree.map(product, a, b, is_leaf=is_leaf))


def all_finite(tree: Tree) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    # Unlike `isfinite(x).all()`, this stores nothing, and a clip that follows shares its sums.
    return jnp.isfinite(scaled_global_norm(_inexact_leaves(tree)).value)


def _is_integer(leaf: Any) -> bool:
    return is_numeric(leaf) and jax.dtypes.issubdtype(dtype_of(leaf), jnp.integer)


def _inexact_leaves(tree: Tree) -> list[Any]:
    return [leaf for leaf in stored_values(tree) if is_inexact(leaf)]


def _terms(x: Array, reduced: Array) -> float:
    """How many entries of `x` went into each of `reduced`, and at least one."""
    return max(jnp.size(x) / max(reduced.size, 1), 1.0)
