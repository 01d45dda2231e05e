"""A gradient that is zero but for some rows."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import is_narrow, widen
from gradxform.base.shards import gathered_along
from gradxform.base.types import Array, OneLeaf, Tree
from gradxform.storage.row_ids import as_keys, explaining, from_keys
from gradxform.storage.scattering import add_rows, get_rows, set_rows, sum_rows


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class SparseRows(OneLeaf):
    """A leaf of gradients or updates for a table, of which only some rows are listed.

    Rows can be added, subtracted, and multiplied or divided by a number. Arithmetic through
    `jax.tree.map` would reach the ids, so it raises an error, which may name their dtype
    `key<fry>`. Use `gradxform.tree` instead.

    Attributes:
        ids: Row numbers, in any shape. Repeats are summed. An id outside `0 .. shape[0] - 1`,
            such as -1, is padding and touches nothing.
        values: A row for each id: its shape is `ids.shape + shape[1:]`.
        shape: The shape of the whole table.
        is_summed: Whether this came from `summed`.
    """

    ids: Array
    values: Array
    shape: tuple[int, ...]
    is_summed: bool
    if TYPE_CHECKING:
        _keys: Any
        _summed_shape: tuple[int, ...] | None

    __array_ufunc__ = None  # So that NumPy leaves `table + rows` to `__radd__`.

    def __init__(
        self, ids: Any, values: Any, shape: Sequence[int], *, is_summed: bool = False
    ) -> None:
        values = np.asarray(values) if isinstance(values, list) else values
        if len(shape) and not (isinstance(ids, int) and isinstance(values, int | None)):
            ids = as_keys(ids, min(shape[0], 2**31 - 1))  # Two bare numbers are `vmap`'s axes.
        summed_shape = getattr(ids, "shape", ())[-1:] if is_summed else None
        vars(self).update(_keys=ids, values=values, shape=tuple(shape), _summed_shape=summed_shape)

    @property  # type: ignore[no-redef]
    def ids(self) -> Any:
        """The row numbers, as int32."""
        ids = from_keys(self._keys)
        # Indexing would take -1 for the last row, so summed rows pad with `shape[0]` alone.
        is_padded = self.is_summed and isinstance(ids, jax.Array)
        return jnp.where(ids < 0, self.shape[0], ids) if is_padded else ids

    @property  # type: ignore[no-redef]
    def is_summed(self) -> bool:
        """False again once summed rows are stacked or concatenated, which may repeat an id."""
        return self._summed_shape == getattr(self._keys, "shape", ())

    def tree_flatten(self) -> tuple[Any, Any]:
        """The children and the static part, for JAX."""
        return (explaining(self._keys), self.values), (self.shape, self._summed_shape)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        """The same, with the children's names."""
        children, static = self.tree_flatten()
        names = map(jax.tree_util.GetAttrKey, ("ids", "values"))
        return tuple(zip(names, children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "SparseRows":
        """Rows with any objects as children, for JAX."""
        rows, (keys, values), (shape, summed_shape) = object.__new__(cls), children, static
        vars(rows).update(_keys=keys, values=values, shape=shape, _summed_shape=summed_shape)
        return rows

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self.values.dtype

    def _checked(self) -> tuple[Array, Array]:
        ids, values = jnp.asarray(self.ids), jnp.asarray(self.values)
        if not self.shape or not 0 < self.shape[0] < 2**31:
            raise Refusal(f"SparseRows needs 1 to 2³¹ - 1 rows, but `shape` is {self.shape}.")
        if ids.dtype.kind not in "iu" or values.shape != ids.shape + self.shape[1:]:
            raise Refusal(
                f"SparseRows needs integer ids and values of shape {ids.shape + self.shape[1:]}, "
                f"but has {ids.dtype} ids and values of shape {values.shape}."
            )
        return ids, values

    def _listed(self) -> tuple[Array, Array]:
        """A vector of int32 ids, in which padding is `shape[0]`, and their rows."""
        (ids, values), rows = self._checked(), self.shape[0]
        ids, values = [gathered_along(x, range(ids.ndim)) for x in (ids, values)]
        ids = jnp.where((ids >= 0) & (ids < rows), ids, rows).ravel()
        return ids, values.reshape(ids.size, *self.shape[1:])

    def summed(self) -> "SparseRows":
        """The same gradient with each id once, in rising order, then padding that holds zeros."""
        if self.is_summed and self.values.shape == self._keys.shape + self.shape[1:]:
            return self
        (ids, values), rows = self._listed(), self.shape[0]
        if not ids.size:
            return SparseRows(ids, widen(values), self.shape, is_summed=True)
        # Sorting keys alone is several times quicker on CPU than sorting them with their places.
        ordered = jnp.sort(ids, stable=False)
        is_repeat = jnp.concatenate([jnp.zeros(1, bool), ordered[1:] == ordered[:-1]])
        unique = jnp.sort(jnp.where(is_repeat, rows, ordered), stable=False)
        # As a loop, the search would be most of a GPU's step.
        found = jnp.searchsorted(unique, ids, method="scan_unrolled")
        places = jnp.where(ids < rows, found, ids.size)
        sums = sum_rows(widen(values), places)
        return SparseRows(unique, sums, self.shape, is_summed=True)

    def _is_row(self, ndim: int) -> Array:
        return jnp.expand_dims(self.ids < self.shape[0], range(1, ndim))

    def _with_values(self, values: Array) -> "SparseRows":
        return self.tree_unflatten(self.tree_flatten()[1], (self._keys, values))

    def holding(self, values: Array) -> "SparseRows":
        """The same summed rows with other values, and still zeros for padding."""
        return self._with_values(jnp.where(self._is_row(values.ndim), values, 0))

    def astype(self, dtype: Any) -> "SparseRows":
        """The same rows with values of `dtype`."""
        return self._with_values(jnp.asarray(self.values).astype(dtype))

    def take(self, table: Array) -> Array:
        """These summed rows of `table`."""
        return get_rows(jnp.asarray(table), self.ids)

    def put(self, table: Array, rows: Array) -> Array:
        """`table` with these summed rows replaced."""
        # Unless the new rows depend on the old, XLA copies the table to keep the old readable.
        rows = jnp.where(self._is_row(rows.ndim), rows, self.take(table))
        return set_rows(jnp.asarray(table), self.ids, rows)

    def to_dense(self) -> Array:
        """The whole table."""
        return jnp.zeros(self.shape, self.dtype) + self

    def __float__(self) -> float:
        # `jnp.asarray(rows)` ends up here.
        raise TypeError("this needs an array, but was given SparseRows. Pass `rows.to_dense()`.")

    def __add__(self, other: Any) -> Any:
        """The sum with other rows, which is sparse, or with a table, as Flax adds updates."""
        if getattr(other, "shape", None) != self.shape:
            raise Refusal(f"SparseRows can only be added to a table of shape {self.shape}.")
        if is_sparse(other):
            ids, values = map(jnp.concatenate, zip(self._listed(), other._listed(), strict=True))
            return SparseRows(ids, values, self.shape)
        rows, table = self.summed(), jnp.asarray(other)
        if jnp.iscomplexobj(rows.values) and not jnp.iscomplexobj(table):
            raise Refusal("the rows are complex, but the table is real. Pass their real part.")
        if is_narrow(table.dtype):
            total = widen(rows.take(table)) + rows.values.astype(jnp.float32)
            return rows.put(table, total.astype(table.dtype))
        return add_rows(table, rows.ids, rows.values.astype(table.dtype))

    __radd__ = __add__

    def __neg__(self) -> "SparseRows":
        return self._with_values(-self.values)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _scaled(self, operation: Callable[[Any, Any], Array], other: Any) -> "SparseRows":
        if not getattr(other, "shape", ()):
            values = operation(self.values, other)
            return self.holding(values) if self.is_summed else self._with_values(values)
        if np.broadcast_shapes(other.shape, self.shape) != self.shape:
            raise Refusal(f"SparseRows of shape {self.shape} cannot be scaled by {other.shape}.")
        rows, table = self.summed(), jnp.broadcast_to(densified(other), self.shape)
        values = operation(rows.values, rows.take(table))
        return rows.holding(values).astype(jnp.result_type(self.dtype, table))

    def __mul__(self, other: Any) -> "SparseRows":
        """The listed rows times a number, or times those rows of a table."""
        return self._scaled(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "SparseRows":
        return self._scaled(operator.truediv, other)


def is_sparse(node: Any) -> bool:
    """Whether `node` is a `SparseRows`."""
    return isinstance(node, SparseRows)


def densified(tree: Tree) -> Tree:
    """`tree` with the whole table in place of each `SparseRows`."""
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def on_listed_rows(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`function(tree)`, shown only the summed rows of each `SparseRows`. It must keep zeros."""
    each = functools.partial(jax.tree.map, is_leaf=is_sparse)
    summed = each(lambda x: x.summed() if is_sparse(x) else x, tree)
    results = function(each(lambda x: x.values if is_sparse(x) else x, summed))

    def restored(old: Any, rows: Any, new: Any) -> Any:
        return rows.holding(new).astype(old.dtype) if is_sparse(old) else new

    return each(restored, tree, summed, results)


def stored_values(tree: Tree) -> list[Any]:
    """The leaves of `tree`, with the summed rows in place of each `SparseRows`."""
    leaves = jax.tree.leaves(tree, is_sparse)
    return [leaf.summed().values if is_sparse(leaf) else leaf for leaf in leaves]


def dense_only() -> Refusal:
    """The refusal of a stage that needs the whole table."""
    return Refusal(
        "this cannot take SparseRows. Send that leaf to an elementwise optimizer with "
        "`partition`, or pass `leaf.to_dense()`."
    )
