"""Euclidean projections: the point of a set that is nearest to a tree, taken as one vector.

Arithmetic is float32 or wider, and real or complex leaves keep their dtype. A `SparseRows` counts
as its whole table. It stays sparse in the L1 and L2 balls and in `projection_non_negative`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import gradxform.tree as trees
from gradxform.base.checks import require
from gradxform.base.numerics import cast, dtype_of, is_inexact, real_dtype, working_dtype
from gradxform.base.trees import is_leaf
from gradxform.base.types import Array, Scalar, Tree
from gradxform.core.reductions import global_sum, scaled_global_norm
from gradxform.storage.sparse import densified, on_listed_rows

__all__ = [
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]


def _wide(tree: Tree) -> Tree:
    tree = densified(tree)
    dtype = working_dtype(*jax.tree.leaves(tree))
    return jax.tree.map(
        lambda x: cast(x, dtype if jnp.iscomplexobj(x) else real_dtype(dtype)), tree
    )


def _restored(result: Tree, tree: Tree) -> Tree:
    def restore(new: Array, old: Any) -> Array:
        fits = is_inexact(old) and jnp.iscomplexobj(new) <= jnp.iscomplexobj(old)
        return new.astype(dtype_of(old)) if fits else new

    return jax.tree.map(restore, result, tree)


def _radius(scale: Scalar, x: Tree) -> Array:
    require(jnp.ndim(scale) == 0 or jnp.size(scale) == 1, "`scale` must be one number.")
    require(scale >= 0, "`scale` must be >= 0.")
    return cast(scale, real_dtype(working_dtype(*jax.tree.leaves(x)))).reshape(())


def projection_box(tree: Tree, lower: Tree, upper: Tree) -> Tree:
    """Onto `lower <= y <= upper`. Each bound is a number, a tree like `tree`, or a prefix of it."""

    def clip(x: Any, low: Any, high: Any) -> Array:
        if low is not None and high is not None:
            require(low <= high, "the box is empty: its lower bound exceeds its upper bound.")
        low, high = (
            cast(bound, dtype_of(x)) if bound is not None and is_inexact(x) else bound
            for bound in (low, high)
        )
        with jax.numpy_rank_promotion("allow"):
            clipped = jnp.clip(x, low, high)
        require(
            clipped.shape == jnp.shape(x),
            f"the bounds would turn a leaf of shape {jnp.shape(x)} into {clipped.shape}.",
        )
        return clipped

    tree = densified(tree)
    bounds = (jax.tree.broadcast(bound, tree, is_leaf) for bound in densified((lower, upper)))
    return jax.tree.map(clip, tree, *bounds)


def projection_non_negative(tree: Tree) -> Tree:
    """Onto `y >= 0`."""
    return on_listed_rows(lambda x: jax.tree.map(jax.nn.relu, x), tree)


def projection_hypercube(tree: Tree, scale: Tree = 1) -> Tree:
    """Onto `0 <= y <= scale`."""
    return projection_box(tree, 0, scale)


def projection_linf_ball(tree: Tree, scale: Tree = 1) -> Tree:
    """Onto `-scale <= y <= scale`."""
    return projection_box(tree, jax.tree.map(lambda bound: -bound, densified(scale)), scale)


def simplex_threshold(x: Tree, scale: Scalar, total: Callable[[Tree], Array]) -> Array:
    """The `τ` for which `total(max(x - τ, 0)) = scale`, where the largest entry of `x` is zero.

    Each pass solves for the entries still above `τ`, which can only raise it. That needs no sort,
    so leaves stay where they are.

    Michelot, "A finite algorithm for finding the projection of a point onto the canonical simplex
    of R^n", 1986.
    """

    def solve(x: Tree, scale: Any, floor: Any) -> Array:
        kept = jax.tree.map(lambda v: (v > floor) | (v == 0), x)
        count = total(jax.tree.map(lambda v, keep: keep.astype(v.dtype), x, kept))
        return (total(jax.tree.map(lambda v, keep: jnp.where(keep, v, 0), x, kept)) - scale) / count

    fixed = jax.lax.stop_gradient((x, scale))
    first = solve(*fixed, -fixed[1])
    floor, _ = jax.lax.while_loop(
        lambda pair: (pair[1] > pair[0]).any(),
        lambda pair: (pair[1], jnp.maximum(pair[1], solve(*fixed, pair[1]))),
        (first, jnp.maximum(first, solve(*fixed, first))),
    )
    return solve(x, scale, floor)


def _onto_simplex(x: Tree, scale: Array) -> Tree:
    # Beside large entries, `scale` would be rounded away.
    top = jax.lax.stop_gradient(trees.max(x))
    x = jax.tree.map(lambda v: v - top, x)
    threshold = simplex_threshold(x, scale, global_sum)
    return jax.tree.map(lambda v: jax.nn.relu(v - threshold), x)


def projection_simplex(tree: Tree, scale: Scalar = 1) -> Tree:
    """Onto `y >= 0` with `Σ y = scale`."""
    x = _wide(tree)
    return _restored(_onto_simplex(x, _radius(scale, x)), tree)


def _onto_l1_sphere(x: Tree, radius: Array) -> Tree:
    def signed(v: Array, size: Array) -> Array:
        return jnp.sign(jnp.where(v == 0, 1, v)) * size.astype(v.dtype)

    return jax.tree.map(signed, x, _onto_simplex(jax.tree.map(jnp.abs, x), radius))


def projection_l1_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """Onto `Σ |y| = scale`. Zeros that have to grow become positive."""
    x = _wide(tree)
    return _restored(_onto_l1_sphere(x, _radius(scale, x)), tree)


def projection_l1_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """Onto `Σ |y| <= scale`."""

    def project(tree: Tree) -> Tree:
        x = _wide(tree)
        radius = _radius(scale, x)
        is_inside = trees.norm(x, 1) <= radius
        moved = _onto_l1_sphere(x, jnp.where(is_inside, 1, radius))
        return _restored(trees.where(is_inside, x, moved), tree)

    return on_listed_rows(project, tree)


def _times(factor: Array, x: Tree) -> Tree:
    with jax.numpy_dtype_promotion("standard"):
        return trees.scale(factor, x)


def direction(x: Tree) -> tuple[Tree, Array]:
    """`x / |x|`, or zero for zero, and `|x|`. The first is right even if the second overflows."""
    value, scale = scaled_global_norm(x)
    divisor = jnp.where(value == 0, 1, value)
    # XLA may regroup the two factors, whose product need not be representable.
    scaled = jax.lax.optimization_barrier(_times(jnp.where(value == 0, 0, scale), x))
    return _times(1 / divisor, scaled), value / scale


def projection_l2_sphere(tree: Tree, scale: Scalar = 1) -> Tree:
    """Onto `|y| = scale`. Zero is equally near to all such points, and goes to equal entries."""
    x = _wide(tree)
    unit, length = direction(x)
    even = trees.full_like(x, max(trees.size(x), 1) ** -0.5)
    return _restored(_times(_radius(scale, x), trees.where(length == 0, even, unit)), tree)


def projection_l2_ball(tree: Tree, scale: Scalar = 1) -> Tree:
    """Onto `|y| <= scale`."""

    def project(tree: Tree) -> Tree:
        x = _wide(tree)
        radius, (unit, length) = _radius(scale, x), direction(x)
        is_inside = length <= radius
        moved = _times(jnp.where(is_inside, 1, radius), unit)
        return _restored(trees.where(is_inside, x, moved), tree)

    return on_listed_rows(project, tree)


def projection_vector(x: Tree, a: Tree) -> Tree:
    """Onto the line through `a`: `a <a, x> / <a, a>`, and zero if `a` is."""
    point, a = _wide((x, a))
    unit, _ = direction(a)
    return _restored(_times(trees.vdot(unit, point), unit), x)


def _toward_plane(x: Tree, a: Tree, b: Scalar, step: Callable[[Array], Array]) -> Tree:
    """`x` moved by `step` of its signed distance from the plane `<a, y> = b`."""
    point, a = _wide((x, a))
    unit, length = direction(a)
    offset = cast(b, working_dtype(length, b))
    with jax.numpy_dtype_promotion("standard"):
        distance = trees.vdot(unit, point) - offset / jnp.where(length == 0, 1, length)
        require((length != 0) | (step(-offset) == 0), "`a` is zero, and no point satisfies `b`.")
        return _restored(trees.add_scale(point, -step(distance), unit), x)


def projection_hyperplane(x: Tree, a: Tree, b: Scalar) -> Tree:
    """Onto `<a, y> = b`."""
    return _toward_plane(x, a, b, lambda distance: distance)


def projection_halfspace(x: Tree, a: Tree, b: Scalar) -> Tree:
    """Onto `<a, y> <= b`."""
    return _toward_plane(x, a, b, lambda distance: jax.nn.relu(distance.real))
