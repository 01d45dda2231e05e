"""Evaluating a function on a large batch, one small piece at a time."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Count, Refusal, argument_check, blaming, require
from gradxform.base.numerics import is_inexact, working_dtype
from gradxform.base.types import Array, Tree

__all__ = [
    "AccumulationType",
    "Accumulator",
    "micro_grad",
    "micro_vmap",
    "microbatch",
    "reshape_batch_axis",
]


class AccumulationType(enum.Enum):
    """How the results of the microbatches are combined.

    Sums and means accumulate in at least 32 bits, and floats come back in their own dtype. Where
    `num_real_microbatches` skips some, `MEAN` and `CONCAT` count those as zeros, and
    `RUNNING_MEAN` averages the others. `CONCAT` puts the results' first axis in the batch's order.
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


class Aux(NamedTuple):
    """Each example's loss, metrics and auxiliary output, from `micro_grad`."""

    values: Array
    metrics: Tree
    aux: Tree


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


def _accumulators(accumulator: Tree, shapes: Tree, count: int, real: Any) -> Tree:
    """`accumulator` as a prefix of the results with an `Accumulator` at each leaf."""

    def resolve(kind: Any, subtree: Tree) -> Tree:
        if kind is AccumulationType.CONCAT:
            return jax.tree.map(lambda _: _concatenating(count), subtree)
        if isinstance(kind, AccumulationType):
            divisors = {"SUM": None, "MEAN": count, "RUNNING_MEAN": jnp.maximum(real, 1)}
            return jax.tree.map(lambda like: _summing(like, divisors[kind.name]), subtree)
        require(
            isinstance(kind, Accumulator),
            f"`accumulator` must hold `AccumulationType`s or `Accumulator`s, not {kind!r}.",
        )
        return kind

    return jax.tree.map(resolve, accumulator, shapes)


def _check_size(name: str, microbatch_size: Any) -> None:
    check = argument_check("microbatch_size", Count)
    if check and microbatch_size is not None:
        with blaming(name):
            check(microbatch_size)


def reshape_batch_axis(tree: Tree, microbatch_size: int, axis: int = 0) -> Tree:
    """Split `axis` of each leaf into `(number of microbatches, microbatch_size)`.

    Of `n` microbatches, the `i`th holds the examples `i, i + n, i + 2n, ...`. A batch that is
    sharded over devices therefore gives microbatches sharded the same way, and no data moves.
    """
    _check_size("reshape_batch_axis", microbatch_size)

    def split(x: Array) -> Array:
        at = range(x.ndim)[axis]
        count, left = divmod(x.shape[at], microbatch_size)
        require(
            not left, f"`microbatch_size={microbatch_size}` must divide the batch of {x.shape[at]}."
        )
        shape = (*x.shape[:at], microbatch_size, count, *x.shape[at + 1 :])
        return jnp.swapaxes(x.reshape(shape), at, at + 1)

    return jax.tree.map(split, tree)


def _batch_size(arguments: dict[Any, Tree], axes: dict[Any, int]) -> int:
    sizes = set()
    for key, axis in axes.items():
        for shape in map(jnp.shape, jax.tree.leaves(arguments[key])):
            has_axis = -len(shape) <= axis < len(shape)
            require(has_axis, f"argument {key!r} has a leaf of shape {shape}, with no axis {axis}.")
            sizes.add(shape[axis])
    require(len(sizes) == 1, f"the batch arguments need one batch size, but have {sorted(sizes)}.")
    require(0 not in sizes, "the batch is empty.")
    return sizes.pop()


def _accumulate(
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
    size, real = (batch, None) if size is None else (int(size), real)
    pieces = {key: reshape_batch_axis(arguments[key], size, axis) for key, axis in axes.items()}
    count = batch // size
    if real is not None:
        require((real >= 0) & (real <= count), f"`num_real_microbatches` must be in [0, {count}].")
    real = count if real is None else real if isinstance(real, int) else jnp.clip(real, 0, count)

    @jax.jit  # So that the loop reuses the trace that found the shapes.
    def evaluate(index: Array) -> Tree:
        def piece(axis: int, x: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(x, index, axis % (x.ndim - 1), keepdims=False)

        given = arguments | {
            key: jax.tree.map(functools.partial(piece, axes[key]), tree)
            for key, tree in pieces.items()
        }
        args = [value for key, value in given.items() if isinstance(key, int)]
        return fun(*args, **{key: value for key, value in given.items() if isinstance(key, str)})

    shapes = evaluate.eval_shape(np.int32(0))
    each = functools.partial(jax.tree.map, is_leaf=lambda node: isinstance(node, Accumulator))
    parts = _accumulators(accumulator, shapes, count, real)

    def result(index: Any) -> Tree:
        outputs = evaluate(jnp.asarray(index, jnp.int32))
        return each(lambda part, x: part.aggregate(x), parts, outputs) if aggregates else outputs

    def step(index: Array, carry: Tree) -> Tree:
        return each(lambda part, c, x: part.update(c, x, index), parts, carry, result(index))

    carry = each(lambda part, like: part.init(like), parts, jax.eval_shape(result, np.int32(0)))
    return each(lambda part, c: part.finalize(c), parts, jax.lax.fori_loop(0, real, step, carry))


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, int | str) else list(items)


def _as_passed(fun: Callable[..., Any], key: int | str, arguments: dict[Any, Tree]) -> int | str:
    """The position or name under which the caller passed an argument."""
    if key in arguments:
        return key
    parameters = inspect.signature(fun).parameters.values()
    for spellings in enumerate(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD):
        passed = [spelling for spelling in arguments if spelling in spellings]
        if key in spellings and passed:
            return passed[0]
    raise Refusal(f"the batch argument {key!r} was not passed.")


def microbatch(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    microbatch_size: int | None,
    accumulator: Tree = AccumulationType.SUM,
    *,
    argnames: str | Sequence[str] = (),
    in_axes: int | Sequence[int] = 0,
    num_real_microbatches: int | Array | None = None,
) -> Callable[..., Any]:
    """Make `fun` run on one microbatch after another, and combine the results.

    For gradients, `microbatch(jax.grad(loss), ...)` saves memory; `jax.grad(microbatch(loss, ...))`
    keeps the intermediates of every microbatch.

    Args:
        fun: A function of one or more batches.
        argnums: The positions of the arguments that have a batch axis.
        microbatch_size: Must divide the batch size. With `None`, `fun` is returned as it is.
        accumulator: An `AccumulationType` or `Accumulator`, or a tree of them that is a prefix of
            `fun`'s result.
        argnames: The names of further arguments that have a batch axis.
        in_axes: The batch axis, or one for each of `argnums` and then `argnames`.
        num_real_microbatches: Stop after this many. It may be traced. See `reshape_batch_axis`
            for the examples that each holds.
    """
    _check_size("microbatch", microbatch_size)
    if microbatch_size is None:
        return fun
    keys = _listed(argnums) + _listed(argnames)
    key_axes = [in_axes] * len(keys) if isinstance(in_axes, int) else list(in_axes)
    with blaming("microbatch"):
        require(len(key_axes) == len(keys), f"`in_axes` needs one axis for each of {keys}.")

    @functools.wraps(fun)
    def microbatched(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(enumerate(args)) | kwargs
        with blaming("microbatch"):
            axes = {_as_passed(fun, k, arguments): a for k, a in zip(keys, key_axes, strict=True)}
            return _accumulate(
                fun, arguments, axes, microbatch_size, accumulator, num_real_microbatches, False
            )

    return microbatched


def micro_vmap(
    fun: Callable[..., Any],
    in_axes: int | Sequence[int | None] = 0,
    out_axes: Any = 0,
    *,
    microbatch_size: int | None = None,
    vmap_fn: Callable[..., Callable[..., Any]] = jax.vmap,
    accumulator: Tree = AccumulationType.CONCAT,
    num_real_microbatches: int | Array | None = None,
) -> Callable[..., Any]:
    """`jax.vmap`, one microbatch at a time, which can also sum or average over the examples.

    `in_axes` is one axis, or an axis or `None` for each positional argument. Keyword arguments are
    mapped over their first axis, and `out_axes` must be 0. `vmap_fn(fun, in_axes, out_axes)` does
    the mapping. The other arguments are those of `microbatch`.
    """
    _check_size("micro_vmap", microbatch_size)
    with blaming("micro_vmap"):
        require(out_axes == 0, "`out_axes` must be 0: move the axis of the result afterwards.")
    mapped = vmap_fn(fun, in_axes if isinstance(in_axes, int) else tuple(in_axes), 0)

    @functools.wraps(fun)
    def microbatched(*args: Any, **kwargs: Any) -> Any:
        positional = [in_axes] * len(args) if isinstance(in_axes, int) else in_axes
        axes = {k: a for k, a in enumerate(positional) if a is not None} | dict.fromkeys(kwargs, 0)
        arguments = dict(enumerate(args)) | kwargs
        with blaming("micro_vmap"):
            require(len(positional) == len(args), "`in_axes` needs one entry for each argument.")
            return _accumulate(
                mapped, arguments, axes, microbatch_size, accumulator, num_real_microbatches, True
            )

    return microbatched


def micro_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    microbatch_size: int | None = None,
    accumulator: Tree = AccumulationType.SUM,
    transform_fn: Callable[[Tree], Tree] = lambda grad: grad,
    metrics_fn: Callable[[Tree], Tree] = lambda grad: None,
    num_real_microbatches: int | Array | None = None,
) -> Callable[..., tuple[Tree, Aux]]:
    """Differentiate `fun` for each example, transform each gradient, and combine them.

    The new function returns the combined gradients and `Aux(values, metrics, aux)`, which have a
    row for each example. Keyword arguments go to `fun` whole.

    Args:
        fun: The loss.
        has_aux: Whether it returns `(loss, aux)`.
        argnums: What to differentiate by.
        batch_argnums: The arguments whose first axis is the batch.
        keep_batch_dim: Give `fun` batches of one example, instead of bare examples.
        microbatch_size: How many gradients exist at once; by default, all.
        accumulator: How to combine the transformed gradients, as in `microbatch`.
        transform_fn: Applied to each example's gradient, to clip it for instance.
        metrics_fn: Applied to each example's gradient before `transform_fn`.
        num_real_microbatches: As in `microbatch`.
    """
    _check_size("micro_grad", microbatch_size)
    differentiate = jax.value_and_grad(fun, argnums, has_aux=has_aux)
    positions = _listed(batch_argnums)

    def gradients(*args: Any, **kwargs: Any) -> tuple[Tree, Aux]:
        def one(*example: Tree) -> tuple[Tree, Aux]:
            given = list(args)
            for position, tree in zip(positions, example, strict=True):
                given[position] = jax.tree.map(lambda x: x[None], tree) if keep_batch_dim else tree
            output, grad = differentiate(*given, **kwargs)
            value, aux = output if has_aux else (output, None)
            return transform_fn(grad), Aux(value, metrics_fn(grad), aux)

        return micro_vmap(
            one,
            microbatch_size=microbatch_size,
            accumulator=(accumulator, AccumulationType.CONCAT),
            num_real_microbatches=num_real_microbatches,
        )(*(args[position] for position in positions))

    return gradients
