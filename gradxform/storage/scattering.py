"""Reading and writing some rows of a table without copying the others.

Ids rise. Those beyond the table read its last row, and write nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.types import Array


def _placed(table: Array, is_whole: bool = True) -> dict[str, Any]:
    """Options for indexing. JAX will not guess a sharding if Explicit axes divide the rows."""
    sharding = jax.typeof(table).sharding
    if not any(sharding.spec[:1]):
        return {"indices_are_sorted": True}
    spec = sharding.spec if is_whole else jax.sharding.PartitionSpec(None, *sharding.spec[1:])
    return {"indices_are_sorted": True, "out_sharding": sharding.update(spec=spec)}


def get_rows(table: Array, ids: Array) -> Array:
    """The rows of `table` at `ids`."""
    return table.at[ids].get(mode="clip", **_placed(table, is_whole=False))


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added at `ids`."""
    return table.at[ids].add(rows, mode="drop", **_placed(table))


def _scatter(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", **_placed(table))


@jax.custom_batching.custom_vmap
def _loop(table: Array, ids: Array, rows: Array) -> Array:
    def write(k: Array, table: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(table, rows[k], ids[k], 0)

    return jax.lax.fori_loop(0, jnp.sum(ids < len(table)), write, table)


@_loop.def_vmap
def _loop_vmap(size: int, is_batched: list[bool], *args: Array) -> tuple[Array, bool]:
    return jax.vmap(_scatter, [0 if each else None for each in is_batched])(*args), True


@jax.custom_jvp
def _row_by_row(table: Array, ids: Array, rows: Array) -> Array:
    return jax.lax.platform_dependent(table, ids, rows, cpu=_loop, default=_scatter)


@_row_by_row.defjvp
def _row_by_row_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(_scatter, primals, tangents)


def set_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at `ids`."""
    # On CPU, older versions widen a whole bfloat16 table to scatter into it.
    is_widened = table.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
    if is_widened and ids.size and jax.typeof(table).sharding.mesh.empty:
        return _row_by_row(table, ids, rows)
    return _scatter(table, ids, rows)
