"""`apply_updates`: adding updates to parameters, with none lost to half precision."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal, blaming, with_short_refusals
from gradxform.base.compiling import compiled, once_per_shape
from gradxform.base.numerics import cast, dtype_of, widen
from gradxform.base.rounding import Noise, data_noises, round_to
from gradxform.base.trees import (
    Leaves,
    has_narrow_leaves,
    is_leaf,
    is_trained,
    numeric_gradients,
    numeric_part,
    require_shape,
)
from gradxform.base.types import Array, Tree
from gradxform.core.finishing import Places
from gradxform.storage.sparse import is_sparse

# The updates that `update` has rounded, each by the ids of itself and of its parameter. Rounding
# those again changes no bit, so this only spares `apply_updates` a pass over the parameters.
_rounded: dict[tuple[int, int], Any] = {}


def note_rounded(updates: Tree, params: Tree, places: Places) -> None:
    """Remember that some updates suit their parameters, for as long as both arrays exist."""
    for k, pair in enumerate(zip(Leaves(updates).values, Leaves(params).values, strict=False)):
        if k in places and all(isinstance(x, jax.Array) for x in pair):
            key = id(pair[0]), id(pair[1])
            forget = functools.partial(_rounded.pop, key)
            _rounded[key] = [weakref.ref(x, forget) for x in pair]


def _rounded_sum(param: Array, update: Array, noise: Noise, stream: Any) -> Array:
    p, u = widen(param), widen(update)
    total = round_to(p + u, param.dtype, noise.bits_for(u, stream))
    if update.dtype == param.dtype:
        # So large a step from `update` may be inexact. It has had its draw, so gets no second.
        total = jnp.where(2 * jnp.abs(u) < jnp.abs(p), total, round_to(p + u, param.dtype, None))
    return total.astype(param.dtype)


def _checked(update: Any, param: Any) -> Any:
    """An update that is ready to add, or `None` if its parameter is not trained."""
    if not is_trained(update, param):
        return None
    require_shape(update, param, "`params`")
    if dtype_of(update).kind == "c" and dtype_of(param).kind != "c":
        raise Refusal("the update is complex, but its parameter is real. Pass its real part.")
    return update


def _sum(update: Any, param: Any) -> Any:
    if update is None or is_sparse(update):
        return param if update is None else update + param
    return jax.lax.add(cast(param, dtype_of(param)), cast(update, dtype_of(param)))


@compiled
def _apply(params: Tree, updates: Tree, rounded: Places) -> Tree:
    leaves = Leaves(updates)
    with blaming("apply_updates"):
        points = leaves.align(params, "`params`")
        values = leaves.map(_checked, points)
    narrow = [k for k, p in enumerate(points) if values[k] is not None and has_narrow_leaves(p)]
    rows = {k: values[k].summed() for k in narrow if is_sparse(values[k])}
    olds = {
        k: rows[k].take(points[k]) if k in rows else points[k] for k in narrow if k not in rounded
    }
    sums = [
        None if k in olds else _sum(*pair)
        for k, pair in enumerate(zip(values, points, strict=True))
    ]
    rounded_sum = once_per_shape(_rounded_sum)
    for (k, old), noise in zip(
        olds.items(), data_noises(list(olds.values())) if olds else (), strict=True
    ):
        change = cast(rows[k].values, values[k].dtype) if k in rows else jnp.asarray(values[k])
        new = rounded_sum(old, change, noise, np.uint32(k))
        sums[k] = rows[k].put(points[k], new) if k in rows else new
    return leaves.rebuild(sums)


@with_short_refusals
def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add `updates` to `params`, keeping each parameter's dtype.

    Integer leaves, and leaves whose update is `None`, stay as they are. Half-precision sums are
    rounded stochastically, so that updates too small for the dtype still count on average.
    """
    values, updates = numeric_part(params), numeric_gradients(updates, params)
    pairs = zip(Leaves(updates).values, Leaves(values).values, strict=False) if _rounded else ()
    rounded = Places(k for k, (u, p) in enumerate(pairs) if (id(u), id(p)) in _rounded)
    added = _apply(values, updates, rounded)
    if values is params:
        return added
    return jax.tree.map(
        lambda new, old: old if new is None else new, added, params, is_leaf=is_leaf
    )
