"""Differentiating a loss with respect to the rows that it looks up, not the tables they are in.

The loss is traced, and then run with a zero added to the result of each lookup. The gradient of
that zero is the gradient of the rows looked up.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal
from gradxform.base.types import Array
from gradxform.jaxpr.availability import require_reading
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.primitives import Trait, has_trait
from gradxform.jaxpr.unstable import bind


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

    def gradient(self, cotangent: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The ids, and a row of the gradient for each."""
        values = jnp.moveaxis(cotangent, self.row_axes, range(-len(self.row_axes), 0))
        return self.ids, values.reshape(self.ids.shape + shape[1:])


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

    def apply(eqn: Any, args: list[Any]) -> list[Any]:
        if not any(isinstance(arg, _Table) for arg in args):
            return bind(eqn, args)
        # Other calls may have derivatives of their own, which opening them would lose.
        if eqn.primitive.name == "jit":
            return evaluate(eqn.params["jaxpr"], args, apply)
        return [_use(eqn, args, visit)]

    return evaluate(closed, inputs, apply)


def _use(eqn: Any, args: list[Any], visit: Callable[[_Lookup, Array], Array]) -> Any:
    """The result of an operation that is given a table."""
    name, table = eqn.primitive.name, next(arg for arg in args if isinstance(arg, _Table))
    if name == "stop_gradient":
        return _cast(table.array, table.casts)
    if name == "convert_element_type":
        return dataclasses.replace(table, casts=(*table.casts, eqn.params["new_dtype"]))
    if has_trait(eqn, Trait.KEEPS_VALUES) and len(args) == 1:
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


def value_and_row_grads(
    loss: Callable[[dict[str, Any]], tuple[Any, Any]], dense: dict[str, Any], tables: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any], dict[str, list[tuple[Array, Array]]]]:
    """Differentiate `loss(dense | tables)`, whose leaves are keyed by their paths.

    Returns:
        The value, the auxiliary result, the gradients of `dense`, and for each table the ids and
        the gradient's rows of each of its lookups.
    """
    require_reading("to find the rows that a loss looks up")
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
        outputs = [_cast(x.array, x.casts) if isinstance(x, _Table) else x for x in outputs]
        value, aux = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        return value, (aux, lookups) if zeros is not None else results

    zeros = [jnp.zeros_like(rows) for rows in jax.eval_shape(lambda: run(dense, None)[1])]
    (value, (aux, lookups)), (grads, cotangents) = jax.value_and_grad(run, (0, 1), True)(
        dense, zeros
    )
    found: dict[str, list[tuple[Array, Array]]] = {path: [] for path in tables}
    for lookup, cotangent in zip(lookups, cotangents, strict=True):
        found[lookup.path].append(lookup.gradient(cotangent, marked[lookup.path].array.shape))
    return value, aux, grads, found
