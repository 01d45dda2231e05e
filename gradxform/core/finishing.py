"""What the outermost `update` does last: it turns float32 steps into the parameters' dtypes.

A step for a half-precision parameter is chosen so that plain addition, by Flax or anyone else,
lands on a stochastically rounded sum. No update is then too small to count.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.boxes import unboxed
from gradxform.base.checks import require
from gradxform.base.compiling import compiled, once_per_shape
from gradxform.base.numerics import cast, dtype_of, is_inexact, widen
from gradxform.base.rounding import Noise, data_noises, round_to
from gradxform.base.trees import (
    Leaves,
    gradient_point,
    has_narrow_leaves,
    paths_in_each_copy,
    shape_of,
    states_in,
)
from gradxform.base.types import Array, Tree
from gradxform.core.counts import RoundingState, step_noise
from gradxform.core.roles import leaf_roles
from gradxform.core.traits import Traits
from gradxform.storage.sparse import is_sparse


@jax.tree_util.register_static
class Places(frozenset[int]):
    """Some leaves of a tree, by their places in it. `jit` takes it as a constant."""


class HalfPrecisionSteps(NamedTuple):
    """The half-precision leaves whose updates are steps, and those of them that need rounding."""

    all: Places = Places()
    inexact: Places = Places()


def half_precision_steps(
    traits: Traits, state: Any, gradients: Tree, params: Tree
) -> HalfPrecisionSteps:
    """The leaves that the record calls steps. Refuses if they cannot be rounded."""
    if params is not None and not has_narrow_leaves(params):
        return HalfPrecisionSteps()
    has_count = bool(states_in(state, RoundingState))
    if params is None and not has_count:
        return HalfPrecisionSteps()
    # A stage that claims nothing may still hold an optimizer: a member, or one that left a count.
    inexact = ("step", None) if has_count or traits.members else ("step",)
    model = unboxed(gradients if params is None else gradient_point(params))
    roles = leaf_roles(traits.yields, model)
    require(
        params is not None or not any(role in inexact for role in roles.values()),
        "needs the parameters, or small steps would be lost to their half precision: call "
        "`update(grads, state, params)`.",
    )
    pairs = enumerate(zip(Leaves(params).values, paths_in_each_copy(params), strict=True))
    narrow = {k: roles[path] for k, (p, path) in pairs if has_narrow_leaves(p)}
    return HalfPrecisionSteps(
        Places(k for k, role in narrow.items() if role in (*inexact, "exact step", "zero")),
        Places(k for k, role in narrow.items() if role in inexact),
    )


@compiled
def finished(updates: Tree, state: Any, params: Tree, gradients: Tree, steps: Places) -> Tree:
    """What the caller gets, for what the last stage returned."""
    if params is None:
        is_narrow_model = states_in(state, RoundingState) or _is_stateless_bfloat16(
            state, gradients
        )
        return in_dtypes_of(updates, gradients) if is_narrow_model else updates
    leaves = Leaves(updates)
    points = _counterparts(leaves, params)
    if not steps or points is None:
        return in_dtypes_of(updates, params)
    values = [u.summed() if is_sparse(u) else u for u in leaves.values]
    chosen = [
        k
        for k in sorted(steps)
        if is_inexact(values[k]) and shape_of(values[k]) == shape_of(points[k])
    ]
    olds = {k: values[k].take(points[k]) if is_sparse(values[k]) else points[k] for k in chosen}
    noise = step_noise(state)
    if noise is None:  # Another library's optimizer, or state made for float32 parameters.
        counts = [x for x in jax.tree.leaves(state) if dtype_of(x) == np.int32 and not shape_of(x)]
        noises = data_noises(list(olds.values()), sum(counts))
    else:
        noises = [noise] * len(olds)
    rounded = once_per_shape(_rounded_step, static_argnums=0)
    for (k, old), own in zip(olds.items(), noises, strict=True):
        values[k] = rounded(noise is None, values[k], old, own, np.uint32(k))
    return leaves.rebuild(map(_in_dtype_of, values, points))


def _rounded_step(is_from_data: bool, update: Any, param: Array, noise: Noise, stream: Any) -> Any:
    """The update that leads to `param + update`, rounded stochastically."""
    u, rows = (widen(update.values), update.ids) if is_sparse(update) else (widen(update), None)
    bits = noise.bits_for(u, stream, rows) if is_from_data else noise.bits(u.shape, stream, rows)
    step = (round_to(widen(param) + u, param.dtype, bits) - widen(param)).astype(param.dtype)
    return update.holding(step) if is_sparse(update) else step


def _is_stateless_bfloat16(state: Any, gradients: Tree) -> bool:
    """Whether the gradients' dtype is the only sign of the model's, and a cast cannot underflow."""
    dtypes = {dtype_of(leaf) for leaf in jax.tree.leaves(gradients) if is_inexact(leaf)}
    is_stateless = not any(map(is_inexact, jax.tree.leaves(state)))
    return is_stateless and np.dtype(jnp.bfloat16) in dtypes and np.dtype("f2") not in dtypes


def _in_dtype_of(update: Any, like: Any) -> Any:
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
    return updates if likes is None else leaves.rebuild(map(_in_dtype_of, leaves.values, likes))
