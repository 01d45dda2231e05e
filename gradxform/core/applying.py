"""Getting updates into parameters, with none lost to half precision.

Stages hand each other float32. What the caller gets back has the parameters' dtype, and whoever
adds it, Flax included, lands on a stochastically rounded sum.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal, blaming
from gradxform.base.compiling import compiled, once_per_shape
from gradxform.base.numerics import cast, dtype_of, is_inexact, is_narrow, widen
from gradxform.base.rounding import data_noise, round_to, step_noise
from gradxform.base.trees import (
    Leaves,
    all_numeric,
    is_leaf,
    is_trained,
    numeric_part,
    require_shape,
    shape_of,
)
from gradxform.base.types import Array, Tree
from gradxform.storage.sparse import is_sparse


class RoundingState(NamedTuple):
    """Kept by a step-size stage, for half-precision parameters only.

    `descents` counts the steps at which the stage turned the sign. It marks the result as a
    step to be added to the parameters, not a gradient, and seeds the rounding noise.
    """

    descents: Array


class CompensationState(NamedTuple):
    """Kept by `compensate_rounding`, which takes over the rounding of `inner_state`'s steps.

    `residual` is what each half-precision parameter has yet to receive, and `None` for the others.
    """

    count: Array  # type: ignore[assignment]
    residual: Tree
    inner_state: Any


def is_rounding(node: Any) -> bool:
    """Whether `node` is a `RoundingState`."""
    return isinstance(node, RoundingState)


def has_narrow_leaves(tree: Tree) -> bool:
    """Whether any leaf is a float of fewer than 32 bits."""
    return any(is_narrow(dtype_of(leaf)) for leaf in jax.tree.leaves(tree))


def _is_small(update: Array, param: Array, dtype: Any) -> Array:
    """Whether the update is within a unit or two in the last place of the parameter."""
    limits = jnp.finfo(dtype)
    return jnp.abs(update) <= float(limits.eps) * jnp.maximum(jnp.abs(param), float(limits.tiny))


def _stochastic_sum(param: Array, update: Array, noise: Array) -> Array:
    """`param + update` in float32, rounded to a value of the parameter's dtype."""
    p, u = widen(param), widen(update)
    total = round_to(p + u, param.dtype, noise)
    if update.dtype != param.dtype:
        return total
    # `_steer` may have let this one through for plain addition: a second draw would bias it.
    return jnp.where(_is_small(u, p, param.dtype), total, round_to(p + u, param.dtype, None))


def _steer(update: Any, param: Array, stream: Any, descents: Array, ids: Any = None) -> Any:
    """An update that plain addition turns into a stochastically rounded sum.

    It is changed only where it has to be: the first step, and a large update that reaches the
    drawn value anyway, keep their own value.
    """
    if is_sparse(update):
        rows = update.summed()
        return rows.holding(_steer(rows.values, rows.take(param), stream, descents, rows.ids))
    dtype, p = param.dtype, widen(param)
    target = _stochastic_sum(param, update, step_noise(param.shape, stream, descents, ids))
    plain = round_to(widen(update), dtype, None)
    arrives = ~_is_small(plain, p, dtype) & (round_to(p + plain, dtype, None) == target)
    return jnp.where(arrives | (descents <= 1), plain, target - p).astype(dtype)


def _descents(state: Any) -> Array | None:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, RoundingState | CompensationState))
    counts = [jnp.max(node.descents) for node in nodes if isinstance(node, RoundingState)]
    return functools.reduce(jnp.maximum, counts) if counts else None


def _fit(update: Any, like: Any) -> Any:
    """One update in the dtype of its parameter; zero if that parameter is not trained."""
    if update is None or like is None or shape_of(update) != shape_of(like):
        return update
    if is_sparse(update):
        values = cast(update.values, like.dtype)
        return dataclasses.replace(update, values=values)
    dtype = dtype_of(like)
    if is_inexact(like):
        is_lossy = dtype_of(update).kind == "c" and dtype.kind != "c"
        return update if is_lossy else cast(update, dtype)
    return jnp.zeros_like(like) if jax.dtypes.issubdtype(dtype, jnp.number) else update


def _counterparts(updates: Leaves, other: Tree) -> list[Any] | None:
    """The leaves of `other`, if it has the structure that the updates came out with."""
    leaves = Leaves(other)
    return leaves.values if other is not None and leaves.structure == updates.structure else None


def in_dtypes_of(updates: Tree, params: Tree) -> Tree:
    """`updates` cast to the dtypes of `params`, when those are given."""
    leaves = Leaves(updates)
    likes = _counterparts(leaves, params)
    return updates if likes is None else leaves.rebuild(map(_fit, leaves.values, likes))


def _is_stateless_in_bfloat16(state: Any, gradients: Tree) -> bool:
    """Nothing then shows the model to be wider, and unlike float16 the cast cannot underflow."""
    dtypes = {dtype_of(leaf) for leaf in jax.tree.leaves(gradients) if is_inexact(leaf)}
    is_stateless = not any(map(is_inexact, jax.tree.leaves(state)))
    return is_stateless and np.dtype(jnp.bfloat16) in dtypes and np.dtype("f2") not in dtypes


@compiled
def deliver(updates: Tree, state: Any, params: Tree, gradients: Tree) -> Tree:
    """Turn what the last stage returned into what the caller gets."""
    descents, leaves = _descents(state), Leaves(updates)
    if params is None:
        is_narrow_model = descents is not None or _is_stateless_in_bfloat16(state, gradients)
        return in_dtypes_of(updates, gradients) if is_narrow_model else updates
    likes = _counterparts(leaves, params)
    if descents is None or likes is None:
        return in_dtypes_of(updates, params)
    steer = once_per_shape(_steer)
    return leaves.rebuild(
        steer(u, p, np.uint32(stream), descents)
        if is_inexact(u) and is_inexact(p) and is_narrow(dtype_of(p)) and shape_of(u) == shape_of(p)
        else _fit(u, p)
        for stream, (u, p) in enumerate(zip(leaves.values, likes, strict=True))
    )


def _add_narrow(param: Array, update: Array) -> Array:
    return _stochastic_sum(param, update, data_noise(param, update)).astype(param.dtype)


def _add(param: Any, update: Any, add_narrow: Callable[[Array, Array], Array]) -> Any:
    if not is_trained(update, param):
        return param
    require_shape(update, param, "`params`")
    dtype = dtype_of(param)
    if is_sparse(update):
        rows = update.summed()
        if not is_narrow(dtype):
            return rows + param
        return rows.put(param, add_narrow(rows.take(param), cast(rows.values, update.dtype)))
    if is_narrow(dtype):
        return add_narrow(param, update)
    if dtype_of(update).kind == "c" and dtype.kind != "c":
        raise Refusal("the update is complex, but its parameter is real. Pass its real part.")
    return jax.lax.add(cast(param, dtype), cast(update, dtype))


@compiled
def _apply(params: Tree, updates: Tree) -> Tree:
    leaves, add_narrow, sums = Leaves(updates), once_per_shape(_add_narrow), []
    with blaming("apply_updates"):
        for index, param in enumerate(leaves.align(params, "`params`")):
            try:
                sums.append(_add(param, leaves.values[index], add_narrow))
            except Refusal as refusal:
                raise refusal.at(leaves.label(index)) from None
    return leaves.rebuild(sums)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add `updates` to `params`, keeping each parameter's dtype.

    Integer leaves, and leaves whose update is `None`, stay as they are. Half-precision sums are
    rounded stochastically, so that updates too small for the dtype still count on average.
    """
    if all_numeric(params):
        return _apply(params, updates)
    added = _apply(numeric_part(params), numeric_part(updates))
    return jax.tree.map(
        lambda new, old: old if new is None else new, added, params, is_leaf=is_leaf
    )
