"""Splitting a batch, and the loop over its microbatches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Count, argument_check, blaming, require
from gradxform.base.types import Array, Tree
from gradxform.microbatching.accumulators import Accumulator, accumulators_for
from gradxform.storage.sparse import is_sparse


def check_size(name: str, microbatch_size: Any) -> None:
    check = argument_check("microbatch_size", Count)
    if check and microbatch_size is not None:
        with blaming(name):
            check(microbatch_size)


def reshape_batch_axis(tree: Tree, microbatch_size: int, axis: int = 0) -> Tree:
    """Split `axis` of each leaf into `(number of microbatches, microbatch_size)`.

    Of `n` microbatches, the `i`th holds the examples `i, i + n, i + 2n, ...`. A batch that is
    sharded over devices therefore gives microbatches sharded the same way, and no data moves.
    """
    check_size("reshape_batch_axis", microbatch_size)

    def split(x: Array) -> Array:
        at = range(x.ndim)[axis]
        count, left = divmod(x.shape[at], microbatch_size)
        require(
            not left, f"`microbatch_size={microbatch_size}` must divide the batch of {x.shape[at]}."
        )
        shape = (*x.shape[:at], microbatch_size, count, *x.shape[at + 1 :])
        return jnp.swapaxes(x.reshape(shape), at, at + 1)

    has_rows = any(map(is_sparse, jax.tree.leaves(tree, is_sparse)))
    require(axis >= 0 or not has_rows, "count the batch axis of SparseRows from the front.")
    return jax.tree.map(split, tree)


def _batch_size(arguments: dict[Any, Tree], axes: dict[Any, int]) -> int:
    sizes = set()
    for key, axis in axes.items():
        for shape in map(jnp.shape, jax.tree.leaves(arguments[key])):
            has_axis = -len(shape) <= axis < len(shape)
            require(has_axis, f"argument {key!r} has a leaf of shape {shape}, with no axis {axis}.")
            sizes.add(shape[axis])
    require(len(sizes) == 1, f"the batch arguments need one batch size, but have {sorted(sizes)}.")
    return sizes.pop()


def call(fun: Callable[..., Any], arguments: dict[Any, Tree]) -> Any:
    """Call `fun` with arguments that are keyed by position or by name."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return fun(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})


def accumulate(
    fun: Callable[..., Any],
    arguments: dict[Any, Tree],
    axes: dict[Any, int],
    size: int | None,
    accumulator: Tree,
    real: Any,
    aggregates: bool,
) -> Tree:
    """The loop. `arguments` and their batch `axes` are keyed by position or by name."""
    batch = _batch_size(arguments, axes)
    size, real = (max(batch, 1), None) if size is None else (int(size), real)
    pieces = {key: reshape_batch_axis(arguments[key], size, axis) for key, axis in axes.items()}
    count = batch // size
    if real is not None:
        require((real >= 0) & (real <= count), f"`num_real_microbatches` must be in [0, {count}].")
    real = count if real is None else real if isinstance(real, int) else jnp.clip(real, 0, count)

    @jax.jit  # So that the loop reuses the trace that found the shapes.
    def evaluate(index: Array) -> Tree:
        def piece(axis: int, x: Array) -> Array:
            at = axis % (x.ndim - 1)
            if not count:  # Only the shapes of the results are needed.
                return jnp.zeros(x.shape[:at] + x.shape[at + 1 :], x.dtype)
            return jax.lax.dynamic_index_in_dim(x, index, at, keepdims=False)

        given = arguments | {
            key: jax.tree.map(functools.partial(piece, axes[key]), tree)
            for key, tree in pieces.items()
        }
        return call(fun, given)

    shapes = evaluate.eval_shape(np.int32(0))
    each = functools.partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Accumulator))
    parts = accumulators_for(accumulator, shapes, count, real)

    def result(index: Any) -> Tree:
        outputs = evaluate(jnp.asarray(index, jnp.int32))
        return each(lambda part, x: part.aggregate(x), parts, outputs) if aggregates else outputs

    def step(index: Array, carry: Tree) -> Tree:
        return each(lambda part, c, x: part.update(c, x, index), parts, carry, result(index))

    carry = each(lambda part, like: part.init(like), parts, jax.eval_shape(result, np.int32(0)))
    carry = jax.lax.fori_loop(0, real, step, carry) if count else carry
    return each(lambda part, c: part.finalize(c), parts, carry)
