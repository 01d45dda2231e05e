"""The microbatched forms of a call, of `vmap` and of `grad`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.types import Array, Tree
from gradxform.microbatching.accumulators import AccumulationType
from gradxform.microbatching.loop import accumulate, call, check_size


class Aux(NamedTuple):
    """Each example's loss, metrics and auxiliary output, from `micro_grad`."""

    values: Array
    metrics: Tree
    aux: Tree


class _Unsupported(Refusal, NotImplementedError):
    """A refusal that code written for Optax catches too."""


def _is_one(item: Any) -> bool:
    return isinstance(item, int | np.integer | str)


def listed(items: Any) -> list[Any]:
    """One position or name, or several, as a list."""
    return [
        x if isinstance(x, str | None) else int(x) for x in ([items] if _is_one(items) else items)
    ]


def by_position(fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The same call with as few keywords as can be, since `grad` and `vmap` count positions."""
    try:
        bound = inspect.signature(fun).bind(*args, **kwargs)
    except (TypeError, ValueError):  # The signature is unknown, or the call will say what is wrong.
        return args, kwargs
    return bound.args, bound.kwargs


def _as_passed(fun: Callable[..., Any], key: int | str, arguments: dict[Any, Tree]) -> int | str:
    """The position or name under which the caller passed an argument."""
    if isinstance(key, int) and key < 0:
        key += sum(isinstance(passed, int) for passed in arguments)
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
    check_size("microbatch", microbatch_size)
    if microbatch_size is None:
        return fun
    keys = listed(argnums) + listed(argnames)
    key_axes = listed(in_axes) * (len(keys) if _is_one(in_axes) else 1)
    with blaming("microbatch"):
        require(len(key_axes) == len(keys), f"`in_axes` needs one axis for each of {keys}.")

    @functools.wraps(fun)
    def microbatched(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = by_position(fun, args, kwargs)
        arguments = dict(enumerate(args)) | kwargs
        with blaming("microbatch"):
            axes = {_as_passed(fun, k, arguments): a for k, a in zip(keys, key_axes, strict=True)}
            return accumulate(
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

    `in_axes` is one axis, or an axis or `None` for each of the first arguments, whether they are
    passed by position or by name. Further keyword arguments are mapped over their first axis, and
    `out_axes` must be 0. `vmap_fn(fun, in_axes, out_axes)` does the mapping. The other arguments
    are those of `microbatch`.
    """
    check_size("micro_vmap", microbatch_size)
    if out_axes != 0:
        reason = "`out_axes` must be 0: move the axis of the result afterwards."
        raise _Unsupported(reason, ("micro_vmap",))

    @functools.wraps(fun)
    def microbatched(*args: Any, **kwargs: Any) -> Any:
        passed, (args, kwargs) = len(args), by_position(fun, args, kwargs)
        given = listed(in_axes) * (min(max(passed, 1), len(args)) if _is_one(in_axes) else 1)
        positional = (*given, *[0] * (len(args) - len(given)))
        axes = {k: a for k, a in enumerate(positional) if a is not None} | dict.fromkeys(kwargs, 0)
        arguments = dict(enumerate(args)) | kwargs
        with blaming("micro_vmap"):
            fits = passed <= len(given) <= len(args)
            require(fits, "`in_axes` needs one entry for each argument.")
            mapped = vmap_fn(fun, positional, 0)
            return accumulate(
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
    row for each example. Arguments that are not among `batch_argnums` go to `fun` whole.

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
    check_size("micro_grad", microbatch_size)
    differentiate = jax.value_and_grad(fun, argnums, has_aux=has_aux)

    def gradients(*args: Any, **kwargs: Any) -> tuple[Tree, Aux]:
        args, kwargs = by_position(fun, args, kwargs)
        arguments = dict(enumerate(args)) | kwargs
        with blaming("micro_grad"):
            batch = [_as_passed(fun, key, arguments) for key in listed(batch_argnums)]

        def one(*example: Tree) -> tuple[Tree, Aux]:
            example = jax.tree.map(lambda x: x[None], example) if keep_batch_dim else example
            output, grad = call(differentiate, arguments | dict(zip(batch, example, strict=True)))
            value, aux = output if has_aux else (output, None)
            return transform_fn(grad), Aux(value, metrics_fn(grad), aux)

        return micro_vmap(
            one,
            microbatch_size=microbatch_size,
            accumulator=(accumulator, AccumulationType.CONCAT),
            num_real_microbatches=num_real_microbatches,
        )(*(arguments[key] for key in batch))

    return gradients
