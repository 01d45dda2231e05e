"""Gradients for embedding tables as `SparseRows`, from a loss that need not know about them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import blaming, require
from gradxform.base.labels import map_labelled, resolve_mask
from gradxform.base.numerics import is_inexact
from gradxform.base.trees import leaf_paths, structure_of
from gradxform.base.types import Array, Mask, Tree
from gradxform.jaxpr import value_and_row_grads
from gradxform.storage.sparse import SparseRows


def _joined(lookups: list[tuple[Array, Array]], table: Any) -> SparseRows:
    """A table's gradient, from the ids and rows of each lookup."""
    nothing = jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), jnp.result_type(table))
    parts = [SparseRows(ids, rows, table.shape) for ids, rows in lookups or [nothing]]
    return functools.reduce(operator.add, parts)


def sparse_value_and_grad(
    loss: Callable[..., Any], tables: Mask, has_aux: bool = False
) -> Callable[..., tuple[Any, Tree]]:
    """`jax.value_and_grad`, but with `SparseRows` for embedding tables, whose size costs nothing.

    The loss may read a table by `table[ids]`, `jnp.take` or a slice of rows, as the embedding
    layers of Flax and Equinox do, also after a cast or inside `jit` and `vmap`. Any other use is
    refused. Leaves that are neither real nor complex get `None`.

    Args:
        loss: `loss(params, *args, **kwargs)` returns a real scalar. It is traced, as by `jit`.
        tables: Which leaves are tables: booleans in the parameters' structure or a prefix of it,
            or a function that makes them from the parameters.
        has_aux: Whether `loss` returns `(value, aux)`, where `aux` is a tree of arrays.
    """

    def value_and_grad(params: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        leaves = dict(zip(leaf_paths(params), jax.tree.leaves(params), strict=True))
        structure = structure_of(params)

        def of_leaves(trained: dict[str, Any]) -> tuple[Any, Any]:
            result = loss(structure.unflatten((leaves | trained).values()), *args, **kwargs)
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            require(is_pair or not has_aux, "with `has_aux`, the loss must return `(value, aux)`.")
            return tuple(result) if has_aux else (result, None)

        def spread(is_table: bool | None, subtree: Tree) -> Tree:
            return jax.tree.map(lambda _: bool(is_table), subtree)

        with blaming("sparse_value_and_grad"):
            flags = jax.tree.leaves(
                map_labelled(spread, resolve_mask(tables, params, "tables"), params)
            )
            dense: dict[str, Any] = {}
            sparse: dict[str, Any] = {}
            for (path, leaf), is_table in zip(leaves.items(), flags, strict=True):
                if is_inexact(leaf):
                    require(jnp.ndim(leaf) or not is_table, f"`params{path}` has no rows.")
                    (sparse if is_table else dense)[path] = leaf
            value, aux, grads, lookups = value_and_row_grads(of_leaves, dense, sparse)
            grads |= {path: _joined(lookups[path], table) for path, table in sparse.items()}
        return (value, aux) if has_aux else value, structure.unflatten(map(grads.get, leaves))

    return value_and_grad
