"""A gradient that is zero but for some rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import is_narrow, widen
from gradxform.base.types import Array, Tree
from gradxform.storage.scattering import add_rows, get_rows, set_rows

F = TypeVar("F", bound=Callable[..., Any])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """A leaf of gradients or updates for a table, of which only some rows are listed.

    Both `ids` and `values` are pytree children, so give `jax.tree.map` an `is_leaf` before doing
    arithmetic on a tree that holds one.

    Attributes:
        ids: Row numbers, in any shape. Repeats are summed. An id outside `0 .. shape[0] - 1`,
            such as -1, is padding and touches nothing.
        values: A row for each id: its shape is `ids.shape + shape[1:]`.
        shape: The shape of the whole table.
        is_summed: Whether this came from `summed`.
    """

    ids: Array
    values: Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    is_summed: bool = dataclasses.field(default=False, metadata={"static": True}, kw_only=True)

    __array_ufunc__ = None  # So that NumPy leaves `table + rows` to `__radd__`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        ids: Any = self.ids
        if self.shape and isinstance(ids, np.ndarray) and ids.dtype in (np.int64, np.uint64):
            # JAX would cut these to 32 bits, which could bring a huge id into range.
            lowest = -1 if ids.dtype == np.int64 else 0
            object.__setattr__(self, "ids", np.clip(ids, lowest, self.shape[0]))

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
        ids = ids.ravel().astype(jnp.int32 if ids.dtype.itemsize < 4 else ids.dtype)
        ids = jnp.where((ids >= 0) & (ids < rows), ids, rows).astype(jnp.int32)
        return ids, values.reshape(ids.size, *self.shape[1:])

    def summed(self) -> "SparseRows":
        """The same gradient with each id once, in rising order, then padding that holds zeros."""
        if self._checked()[0].ndim == 1 and self.is_summed:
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
        sums = jax.ops.segment_sum(widen(values), places, ids.size)
        return SparseRows(unique, sums, self.shape, is_summed=True)

    def _is_row(self, ndim: int) -> Array:
        return jnp.expand_dims(self.ids < self.shape[0], range(1, ndim))

    def holding(self, values: Array) -> "SparseRows":
        """The same summed rows with other values, and still zeros for padding."""
        return dataclasses.replace(self, values=jnp.where(self._is_row(values.ndim), values, 0))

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


def is_sparse(node: Any) -> bool:
    """Whether `node` is a `SparseRows`."""
    return isinstance(node, SparseRows)


def stored_values(tree: Tree) -> list[Any]:
    """The leaves of `tree`, with the summed rows in place of each `SparseRows`."""
    leaves = jax.tree.leaves(tree, is_sparse)
    return [leaf.summed().values if is_sparse(leaf) else leaf for leaf in leaves]


def takes_sparse_rows(update: F) -> F:
    """Mark an `update` that handles `SparseRows`. Any other refuses them."""
    update.takes_sparse_rows = True  # type: ignore[attr-defined]
    return update


def refuse_sparse_rows(update: Any, updates: Tree) -> None:
    """Refuse if `updates` has a `SparseRows` that `update` would take for two dense arrays."""
    if not getattr(update, "takes_sparse_rows", False):
        for path, leaf in jax.tree.leaves_with_path(updates, is_sparse):
            if is_sparse(leaf):
                raise dense_only().at(f"`updates{jax.tree_util.keystr(path)}`")


def dense_only() -> Refusal:
    """The refusal of a stage that needs the whole table."""
    return Refusal(
        "this cannot take SparseRows. Send that leaf to an elementwise optimizer with "
        "`partition`, or pass `leaf.to_dense()`."
    )
