"""Reading and writing some rows of a table without copying the others.

Ids rise. Those beyond the table read its last row, and write nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.types import Array
from gradxform.jaxpr import may_rewrite, overwritten

_LARGE_TABLE = 2**18  # Below this many entries, widening a table costs about as much as a callback.


def _index_options(table: Array, is_whole: bool = True) -> dict[str, Any]:
    """Options for indexing. JAX will not guess a sharding if Explicit axes divide the table."""
    sharding = jax.typeof(table).sharding
    if not any(sharding.spec):
        return {"indices_are_sorted": True}
    spec = sharding.spec if is_whole else jax.sharding.PartitionSpec(None, *sharding.spec[1:])
    return {"indices_are_sorted": True, "out_sharding": sharding.update(spec=spec)}


def get_rows(table: Array, ids: Array) -> Array:
    """The rows of `table` at `ids`."""
    return table.at[ids].get(mode="clip", **_index_options(table, is_whole=False))


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added at `ids`."""
    return table.at[ids].add(rows, mode="drop", **_index_options(table))


def sum_rows(rows: Array, places: Array) -> Array:
    """As many rows again, each the sum of those whose place it is. The places need not rise."""
    options: Any = _index_options(rows) | {"indices_are_sorted": False}
    return jnp.zeros_like(rows).at[places].add(rows, mode="drop", **options)


def _scatter(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", **_index_options(table))


def _write(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    is_row = ids < len(table)
    table[ids[is_row]] = rows[is_row]


@jax.custom_batching.custom_vmap
def _scatter_with_numpy(table: Array, ids: Array, rows: Array) -> Array:
    return overwritten(_write, table, ids, rows)


@_scatter_with_numpy.def_vmap
def _batched_scatter(size: int, is_batched: list[bool], *args: Array) -> tuple[Array, bool]:
    return jax.vmap(_scatter, [0 if each else None for each in is_batched])(*args), True


@jax.custom_jvp
def _scatter_in_place(table: Array, ids: Array, rows: Array) -> Array:
    return jax.lax.platform_dependent(table, ids, rows, cpu=_scatter_with_numpy, default=_scatter)


@_scatter_in_place.defjvp
def _scatter_in_place_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(_scatter, primals, tangents)


def set_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at `ids`."""
    # Before JAX 0.12, each way that XLA has to write into a bfloat16 array on CPU converts all of
    # it to float32 and back. A callback that is handed the table's buffer touches only the rows.
    is_widened = table.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
    is_worthwhile = is_widened and ids.size and table.size >= _LARGE_TABLE
    if is_worthwhile and jax.typeof(table).sharding.mesh.empty and may_rewrite():
        return _scatter_in_place(table, ids, rows)
    return _scatter(table, ids, rows)
