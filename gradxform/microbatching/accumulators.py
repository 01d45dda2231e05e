"""Combining the results of the microbatches."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import require
from gradxform.base.numerics import is_inexact, widen, working_dtype
from gradxform.base.types import Array, Tree
from gradxform.storage.sparse import SparseRows, is_sparse


class AccumulationType(enum.Enum):
    """How the results of the microbatches are combined.

    Sums and means accumulate in at least 32 bits, and floats come back in their own dtype. Where
    `num_real_microbatches` skips some, `MEAN` and `CONCAT` count those as zeros, and
    `RUNNING_MEAN` averages the others. `CONCAT` puts the results' first axis in the batch's order.

    A `SparseRows` stays sparse, and lists the rows of every microbatch.
    """

    MEAN = enum.auto()
    SUM = enum.auto()
    RUNNING_MEAN = enum.auto()
    CONCAT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """A way of your own to combine results.

    Attributes:
        init: `init(shapes)` returns the first carry, given one result's shapes and dtypes.
        update: `update(carry, result, index)` returns the next carry.
        finalize: `finalize(carry)` returns the combined result.
        aggregate: For `micro_vmap`: turns a microbatch's per-example outputs into its result.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Any], Tree]
    finalize: Callable[[Tree], Tree]
    aggregate: Callable[[Tree], Tree]


def _zeros(like: Any, *rows: int) -> Array:
    """A first carry, placed like the results: a loop's carry may not change its sharding."""
    zeros = jnp.zeros_like(like)
    varying: frozenset[Any] = getattr(like.manual_axis_type, "varying", frozenset())
    if missing := varying - jax.typeof(zeros).manual_axis_type.varying:
        zeros = jax.lax.pcast(zeros, tuple(missing), to="varying")
    return jnp.broadcast_to(zeros, (*rows, *like.shape))


def _concatenating(count: int) -> Accumulator:
    def in_order(rows: Array) -> Array:
        if rows.ndim == 1:
            return rows
        return rows.swapaxes(0, 1).reshape(count * rows.shape[1], *rows.shape[2:])

    return Accumulator(
        lambda like: _zeros(like, count),
        lambda rows, x, i: rows.at[i].set(x),
        in_order,
        lambda x: x,
    )


def _listing(count: int, divisor: Any) -> Accumulator:
    """All the microbatches' `SparseRows` in one, which is their sum, over `divisor` if given."""
    joined = _concatenating(count)

    def divided(rows: SparseRows, number: Any) -> SparseRows:
        if divisor is None:
            return rows
        values = widen(rows.values)
        values = (values / jnp.asarray(number, values.dtype)).astype(rows.dtype)
        return SparseRows(rows.ids, values, rows.shape)

    def init(like: SparseRows) -> SparseRows:  # The ids of skipped microbatches stay padding.
        return SparseRows(joined.init(like.ids) - 1, joined.init(like.values), like.shape)

    def update(carry: SparseRows, rows: SparseRows, index: Any) -> SparseRows:
        ids, values = carry.ids.at[index].set(rows.ids), carry.values.at[index].set(rows.values)
        return SparseRows(ids, values, rows.shape)

    def finalize(rows: SparseRows) -> SparseRows:
        if rows.ids.ndim > 1:
            rows = SparseRows(joined.finalize(rows.ids), joined.finalize(rows.values), rows.shape)
        return divided(rows, divisor)

    return Accumulator(init, update, finalize, lambda rows: divided(rows, len(rows.values)))


def _summing(like: Any, divisor: Any) -> Accumulator:
    """A sum, or a mean if there is a `divisor`, of one leaf."""
    is_mean = divisor is not None
    wide = working_dtype(like)
    if not (is_mean or is_inexact(like)):
        wide = like.dtype if like.dtype.itemsize >= 4 else np.dtype(np.int32)

    def finalize(total: Array) -> Array:
        total = total / jnp.asarray(divisor, wide) if is_mean else total
        return total.astype(like.dtype if is_inexact(like) else wide)

    return Accumulator(
        lambda shape: _zeros(shape).astype(wide),
        lambda total, x, _: total + x.astype(wide),
        finalize,
        lambda x: (jnp.mean if is_mean else jnp.sum)(x.astype(wide), 0, wide),
    )


def accumulators_for(accumulator: Tree, shapes: Tree, count: int, real: Any) -> Tree:
    """`accumulator` as a prefix of the results with an `Accumulator` at each leaf."""

    def for_leaf(kind: AccumulationType, like: Any) -> Accumulator:
        divisor = {"MEAN": count, "RUNNING_MEAN": jnp.maximum(real, 1)}.get(kind.name)
        if is_sparse(like):
            return _listing(count, divisor)
        return _concatenating(count) if kind is AccumulationType.CONCAT else _summing(like, divisor)

    def resolve(kind: Any, subtree: Tree) -> Tree:
        if isinstance(kind, AccumulationType):
            return jax.tree.map(lambda like: for_leaf(kind, like), subtree, is_leaf=is_sparse)
        require(
            isinstance(kind, Accumulator),
            f"`accumulator` must hold `AccumulationType`s or `Accumulator`s, not {kind!r}.",
        )
        return kind

    return jax.tree.map(resolve, accumulator, shapes)
