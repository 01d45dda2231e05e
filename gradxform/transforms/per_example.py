"""Clipping each example's gradient before the sum over a batch, as private training needs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import blaming, require
from gradxform.base.compiling import compiled
from gradxform.base.numerics import dtype_of, is_inexact, widen
from gradxform.base.trees import is_trained, leaf_paths, shape_of
from gradxform.base.types import Array, Scalar, Tree
from gradxform.core.reductions import ScaledNorm, norm, scaled_norm, summed
from gradxform.storage.sparse import SparseRows, is_sparse
from gradxform.transforms.clipping import shrink, shrinkage


def _check(grads: Tree, name: str, limit: Scalar) -> None:
    require(limit >= 0, f"`{name}` must be a number >= 0, but is {limit!r}.")
    shapes = [shape_of(leaf) for leaf in jax.tree.leaves(grads)]
    for path, shape in zip(leaf_paths(grads), shapes, strict=True):
        require(
            bool(shape) and shape[0] == shapes[0][0],
            f"`grads{path}` has shape {shape}, but every leaf must start with the same batch "
            "axis. Compute the gradients with `jax.vmap(jax.grad(loss))`.",
        )


def _trained(grads: Tree) -> list[Any]:
    return [g for g in jax.tree.leaves(grads, is_sparse) if is_trained(g, None)]


def _example_norms(leaves: list[Array]) -> ScaledNorm:
    """Each example's norm over all the leaves."""
    norms = [scaled_norm(g, tuple(range(1, g.ndim))) for g in leaves]
    values, scales = (jnp.stack(part) for part in zip(*norms, strict=True))
    common = scales.min(0)  # That of the largest leaf.
    return ScaledNorm(norm(values * (common / scales), 0), common)


def _summed_rows(rows: SparseRows) -> Array:
    return rows.summed().values


@compiled
def _clipped_sum(grads: Tree, limit: Scalar) -> tuple[Tree, Array]:
    leaves = [jax.vmap(_summed_rows)(g) if is_sparse(g) else g for g in _trained(grads)]
    norms = _example_norms(leaves) if leaves else ScaledNorm(jnp.zeros(0), jnp.ones(0))
    factors = shrinkage(norms, limit)

    def shrunk(g: Array) -> Array:
        return shrink(widen(g), scalars=jnp.expand_dims(factors, range(1, g.ndim)))

    def total(g: Any) -> Any:
        if is_sparse(g):  # Listing every example's rows sums them.
            return SparseRows(g.ids, shrunk(g.values).astype(g.dtype), g.shape)
        if not is_trained(g, None):
            return np.zeros(g.shape[1:], g.dtype)
        result = summed(shrunk(g), 0)
        return result.astype(dtype_of(g)) if is_inexact(g) else result

    count = summed(norms.unscaled() > limit).astype(jnp.int32)
    return jax.tree.map(total, grads, is_leaf=is_sparse), count


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Scalar) -> tuple[Tree, Array]:
    """Shrink each example's gradient to a norm of at most `l2_norm_clip`, and sum them.

    Abadi et al., "Deep learning with differential privacy", 2016.

    Args:
        grads: Gradients whose first axis runs over the examples. In a `SparseRows`, that is the
            first axis of `ids`, as `jax.vmap` leaves it.
        l2_norm_clip: The largest norm of one example, over all leaves.

    Returns:
        The sum, and the number of examples that were shrunk.
    """
    with blaming("per_example_global_norm_clip"):
        _check(grads, "l2_norm_clip", l2_norm_clip)
    return _clipped_sum(grads, l2_norm_clip)


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Scalar, uniform: bool = True
) -> tuple[Tree, Tree]:
    """As `per_example_global_norm_clip`, but each leaf is clipped to its own share of the norm.

    McMahan et al., "Learning differentially private recurrent language models", 2018.

    Args:
        grads: Gradients whose first axis runs over the examples.
        global_l2_norm_clip: The root of the sum of the squares of the leaves' limits.
        uniform: Whether the squared limits are equal, or proportional to the leaves' sizes.

    Returns:
        The sum, and for each leaf the number of examples that were shrunk.
    """
    with blaming("per_example_layer_norm_clip"):
        _check(grads, "global_l2_norm_clip", global_l2_norm_clip)

    def share(g: Array) -> int:
        return 1 if uniform else math.prod(g.shape if is_sparse(g) else g.shape[1:])

    whole = max(sum(map(share, _trained(grads))), 1)
    leaves, structure = jax.tree.flatten(grads, is_sparse)
    results = [_clipped_sum(g, global_l2_norm_clip * (share(g) / whole) ** 0.5) for g in leaves]
    sums, counts = ([result[k] for result in results] for k in range(2))
    return jax.tree.unflatten(structure, sums), jax.tree.unflatten(structure, counts)
