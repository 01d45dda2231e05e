"""Gradients for embedding tables as `SparseRows`, from a loss that need not know about them.

The loss is traced, and then run with a zero added to the result of each lookup. The gradient of
that zero is the gradient of the rows looked up.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.labels import map_labelled, resolve_mask
from gradxform.base.numerics import is_inexact
from gradxform.base.trees import leaf_paths, structure_of
from gradxform.base.types import Array, Mask, Tree
from gradxform.jaxpr.jaxprs import bind, read
from gradxform.storage.sparse import SparseRows

_KEEP_VALUES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})


@dataclasses.dataclass(frozen=True)
class _Table:
    """A table in the running loss. Its casts wait, to be applied to the rows that are read."""

    path: str
    array: Array
    casts: tuple[Any, ...] = ()


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["ids"], meta_fields=["path", "row_axes"]
)
@dataclasses.dataclass(frozen=True)
class _Lookup:
    """The rows that one operation read, and the axes of its result that run within a row."""

    path: str
    ids: Array
    row_axes: tuple[int, ...]

    def gradient(self, cotangent: Array, shape: tuple[int, ...]) -> SparseRows:
        values = jnp.moveaxis(cotangent, self.row_axes, range(-len(self.row_axes), 0))
        return SparseRows(self.ids, values.reshape(self.ids.shape + shape[1:]), shape)


def _lookup(eqn: Any, table: _Table, indices: list[Array]) -> _Lookup | None:
    """What an operation on a table reads, if that is whole rows."""
    name, options, shape = eqn.primitive.name, eqn.params, table.array.shape
    if name == "gather":
        axes, modes = options["dimension_numbers"], jax.lax.GatherScatterMode
        if options["slice_sizes"] != (1, *shape[1:]) or axes.operand_batching_dims:
            return None
        if axes.start_index_map[:1] != (0,):
            return None
        if len(axes.start_index_map) > 1 and options["mode"] == modes.FILL_OR_DROP:
            return None
        ids = jnp.asarray(indices[0])[..., 0]
        if options["mode"] == modes.CLIP:
            ids = jnp.clip(ids, 0, min(shape[0] - 1, jnp.iinfo(ids.dtype).max))
        return _Lookup(table.path, ids, axes.offset_dims)
    result = eqn.outvars[0].aval.shape if name in ("slice", "dynamic_slice") else None
    if result is None or result[1:] != shape[1:]:
        return None
    if name == "slice":
        start, stride = options["start_indices"][0], (options["strides"] or (1,))[0]
    else:
        start, stride = jnp.clip(jnp.asarray(indices[0], int), 0, shape[0] - result[0]), 1
    return _Lookup(table.path, start + stride * jnp.arange(result[0]), tuple(range(1, len(shape))))


def _run(closed: Any, inputs: list[Any], visit: Callable[[_Lookup, Array], Array]) -> list[Any]:
    """Evaluate a jaxpr, with `visit(lookup, rows)` in place of the rows read from each table."""
    jaxpr = closed.jaxpr
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))
    for eqn in jaxpr.eqns:
        args = [read(env, atom) for atom in eqn.invars]
        if not any(isinstance(arg, _Table) for arg in args):
            results = bind(eqn, args)
        elif eqn.primitive.name == "jit":
            results = _run(eqn.params["jaxpr"], args, visit)
        else:
            results = [_use(eqn, args, visit)]
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(env, atom) for atom in jaxpr.outvars]


def _use(eqn: Any, args: list[Any], visit: Callable[[_Lookup, Array], Array]) -> Any:
    """The result of an operation that is given a table."""
    name, table = eqn.primitive.name, next(arg for arg in args if isinstance(arg, _Table))
    if name == "stop_gradient":
        return _cast(table.array, table.casts)
    if name == "convert_element_type":
        return dataclasses.replace(table, casts=(*table.casts, eqn.params["new_dtype"]))
    if name in _KEEP_VALUES:
        return dataclasses.replace(table, array=bind(eqn, [table.array])[0])
    if lookup := _lookup(eqn, table, args[1:]):
        return _cast(visit(lookup, bind(eqn, [table.array, *args[1:]])[0]), table.casts)
    raise Refusal(
        f"the table `params{table.path}` goes into `{name}`, which is not a lookup of whole rows. "
        "Look rows up first, outside any `scan`, `cond` or `checkpoint`. If the loss needs all "
        "rows, as tied output weights do, leave this leaf out of `tables`."
    )


def _cast(x: Array, dtypes: tuple[Any, ...]) -> Array:
    return functools.reduce(jax.lax.convert_element_type, dtypes, x)


def _differentiate(
    loss: Callable[[dict[str, Any]], tuple[Any, Any]], dense: dict[str, Any], tables: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The value and the auxiliary result of a loss of leaves by path, and its gradients."""
    closed, shapes = jax.make_jaxpr(loss, return_shape=True)(dense | tables)
    marked = {path: _Table(path, jnp.asarray(array)) for path, array in tables.items()}

    def run(dense: dict[str, Any], zeros: list[Array] | None) -> tuple[Any, Any]:
        lookups: list[_Lookup] = []
        results: list[Array] = []

        def visit(lookup: _Lookup, rows: Array) -> Array:
            lookups.append(lookup)
            results.append(rows)
            return rows if zeros is None else rows + zeros[len(results) - 1]

        outputs = _run(closed, jax.tree.leaves(dense | marked), visit)
        value, aux = structure_of(shapes).unflatten(
            _cast(x.array, x.casts) if isinstance(x, _Table) else x for x in outputs
        )
        return value, (aux, lookups) if zeros is not None else results

    zeros = [jnp.zeros_like(rows) for rows in jax.eval_shape(lambda: run(dense, None)[1])]
    (value, (aux, lookups)), (grads, cotangents) = jax.value_and_grad(run, (0, 1), True)(
        dense, zeros
    )
    for path, table in marked.items():
        shape, dtype = table.array.shape, table.array.dtype
        pairs = zip(lookups, cotangents, strict=True)
        parts = [lookup.gradient(g, shape) for lookup, g in pairs if lookup.path == path]
        unused = SparseRows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[1:]), dtype), shape)
        grads[path] = functools.reduce(operator.add, parts or [unused])
    return value, aux, grads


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
            value, aux, grads = _differentiate(of_leaves, dense, sparse)
        return (value, aux) if has_aux else value, structure.unflatten(map(grads.get, leaves))

    return value_and_grad
