"""Operations that treat each leaf on its own.

A `SparseRows` counts as its whole table. The result is sparse where the other rows stay zero.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import dtype_of, filled_like
from gradxform.base.trees import is_leaf
from gradxform.base.types import Array, Tree
from gradxform.storage.sparse import SparseRows, densified, is_sparse, on_listed_rows

_map = functools.partial(jax.tree.map, is_leaf=is_sparse)


def _plus(x: Any, y: Any) -> Any:
    if is_sparse(x) != is_sparse(y):  # `table + rows` neither broadcasts nor promotes.
        x, y = densified((x, y))
    return x + y


def _map_values(linear: Callable[[Array], Array], tree: Tree) -> Tree:
    return _map(
        lambda x: dataclasses.replace(x, values=linear(x.values)) if is_sparse(x) else linear(x),
        tree,
    )


def _array(leaf: Any) -> Any:
    return leaf if is_sparse(leaf) else jnp.asarray(leaf)


def add(tree_x: Tree, tree_y: Tree, *other_trees: Tree) -> Tree:
    """The sum of two or more trees."""
    return _map(lambda *leaves: functools.reduce(_plus, leaves), tree_x, tree_y, *other_trees)


def sub(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x - y`."""

    def minus(x: Any, y: Any) -> Any:
        return x - y if is_sparse(x) == is_sparse(y) else densified(x) - densified(y)

    return _map(minus, tree_x, tree_y)


def mul(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x * y`."""
    return _map(operator.mul, tree_x, tree_y)


def div(tree_x: Tree, tree_y: Tree) -> Tree:
    """`x / y`."""
    return _map(operator.truediv, tree_x, densified(tree_y))


def scale(scalar: Any, tree: Tree) -> Tree:
    """`scalar * x`."""
    return _map(lambda x: scalar * x, tree)


def add_scale(tree_x: Tree, scalar: Any, tree_y: Tree) -> Tree:
    """`x + scalar * y`, and `None` where `x` is."""
    return jax.tree.map(
        lambda x, y: None if x is None else _plus(x, scalar * y), tree_x, tree_y, is_leaf=is_leaf
    )


def conj(tree: Tree) -> Tree:
    """The complex conjugate."""
    return _map_values(jnp.conj, tree)


def real(tree: Tree) -> Tree:
    """The real part."""
    return _map_values(jnp.real, tree)


def clip(tree: Tree, min_value: Any = None, max_value: Any = None) -> Tree:
    """Every entry limited to `[min_value, max_value]`; `None` sets no limit."""
    clipped = functools.partial(jax.tree.map, lambda x: jnp.clip(x, min_value, max_value))
    bounds = jax.tree.leaves((min_value, max_value))
    are_known = all(not isinstance(x, jax.core.Tracer) and np.ndim(x) == 0 for x in bounds)
    if are_known and (min_value or 0) <= 0 <= (max_value or 0):
        return on_listed_rows(clipped, tree)
    return clipped(densified(tree))


def where(condition: Any, tree_x: Tree, tree_y: Tree) -> Tree:
    """`x` where `condition` holds, else `y`."""

    def pick(x: Any, y: Any) -> Any:
        if not (is_sparse(x) and is_sparse(y) and x.shape == y.shape and jnp.ndim(condition) == 0):
            return jnp.where(condition, densified(x), densified(y))
        if x.values.shape == y.values.shape:
            ids, values = jnp.where(condition, x.ids, y.ids), pick(x.values, y.values)
            return SparseRows(ids, values, x.shape)
        first = SparseRows(jnp.where(condition, x.ids, -1), x.values, x.shape)
        return first + SparseRows(jnp.where(condition, -1, y.ids), y.values, y.shape)

    return _map(pick, tree_x, tree_y)


def batch_shape(tree: Tree, shape: tuple[int, ...] = ()) -> Tree:
    """Each leaf repeated along new leading axes of the given shape."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *jnp.shape(x))), densified(tree))


def cast(tree: Tree, dtype: Any) -> Tree:
    """Every leaf in `dtype`; the tree as it is if that is `None`."""
    return tree if dtype is None else _map(lambda x: _array(x).astype(dtype), tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Each leaf in the dtype of its counterpart."""
    return _map(lambda x, y: _array(x).astype(dtype_of(y)), tree, other_tree)


def dtype(tree: Tree, mixed_dtype_handler: str | None = None) -> Any:
    """The dtype of the leaves, or JAX's default float if there are none.

    Leaves of several dtypes are refused, unless `mixed_dtype_handler` asks for the dtype they all
    `"promote"` to, or the `"highest"` or `"lowest"` of them in the order of promotion.
    """
    if mixed_dtype_handler not in (None, "promote", "highest", "lowest"):
        raise Refusal("`mixed_dtype_handler` must be None, 'promote', 'highest' or 'lowest'.")
    found = set(map(dtype_of, jax.tree.leaves(tree, is_sparse))) or {jnp.result_type(float)}
    if len(found) == 1:
        return found.pop()
    with jax.numpy_dtype_promotion("standard"):
        if mixed_dtype_handler == "promote":
            return jnp.result_type(*found)
        for one in found if mixed_dtype_handler else ():
            is_highest = mixed_dtype_handler == "highest"
            if all(jnp.promote_types(one, x) == (one if is_highest else x) for x in found):
                return one
    raise Refusal(
        f"the leaves have the dtypes {sorted(map(str, found))}, and no "
        f"{mixed_dtype_handler or 'common'} one. Pass `mixed_dtype_handler='promote'`."
    )


def _filled(leaf: Any, value: Any, dtype: Any) -> Array:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.number):
        dtype = leaf.dtype if dtype is None else dtype
        return filled_like(leaf.real.astype(dtype), value)
    return jnp.full_like(leaf, value, dtype)


def full_like(tree: Tree, fill_value: Any, dtype: Any = None) -> Tree:
    """A tree full of `fill_value`, sharded like `tree` even under `jit`."""
    return jax.tree.map(lambda leaf: _filled(leaf, fill_value, dtype), densified(tree))


def zeros_like(tree: Tree, dtype: Any = None) -> Tree:
    """A tree of zeros, sharded like `tree` even under `jit`. Sparse rows become all padding."""

    def zeros(leaf: Any) -> Any:
        if is_sparse(leaf):
            return cast(jax.tree.map(jnp.zeros_like, leaf), dtype)
        return _filled(leaf, 0, dtype)

    return _map(zeros, tree)


def ones_like(tree: Tree, dtype: Any = None) -> Tree:
    """A tree of ones, sharded like `tree` even under `jit`."""
    return full_like(tree, 1, dtype)


def split_key_like(rng_key: Array, target_tree: Tree) -> Tree:
    """A key for each leaf."""
    leaves, structure = jax.tree.flatten(target_tree, is_sparse)
    return jax.tree.unflatten(structure, list(jax.random.split(rng_key, len(leaves))))


def random_like(
    rng_key: Array,
    target_tree: Tree,
    sampler: Callable[..., Array] = jax.random.normal,
    dtype: Any = None,
) -> Tree:
    """`sampler(key, shape, dtype)` for each leaf, sharded like it and by default in its dtype."""

    def draw(leaf: Any, key: Array) -> Array:
        sample = sampler(key, jnp.shape(leaf), dtype_of(leaf) if dtype is None else dtype)
        return _filled(leaf, 0, dtype_of(sample)) + sample

    return jax.tree.map(draw, densified(target_tree), split_key_like(rng_key, target_tree))


def unwrap_random_key_data(input_tree: Tree) -> Tree:
    """The tree with each typed key replaced by its integer data."""

    def unwrap(leaf: Any) -> Any:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return _map(unwrap, input_tree)
