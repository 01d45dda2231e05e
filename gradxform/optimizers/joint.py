"""Shared by the methods whose step size is worked out from all leaves jointly.

A lifted rule sees one leaf. These methods walk the leaves, reduce over them, and walk again.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import require_state
from gradxform.base.numerics import (
    bounded,
    filled_like,
    real_dtype,
    safe_sqrt,
    squarable,
    square,
    widen,
    working_dtype,
)
from gradxform.base.trees import Leaves, gradient_point, is_trained, require_params
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.applying import RoundingState, has_narrow_leaves
from gradxform.core.pair import stage
from gradxform.core.passes import Pass
from gradxform.core.rule import map_updates
from gradxform.core.walk import in_place, walk
from gradxform.storage.slots import Slot
from gradxform.transforms.scaling import scale

# These are read outside their rule too. Starting from a function, they are never packed.
ZEROS = Slot(filled_like)
SQUARES = Slot(lambda param: filled_like(param.real), squares=True)
ORIGIN = Slot(jnp.copy)


def first_values(slots: dict[str, Slot], params: Tree) -> dict[str, Tree]:
    """Each slot for every parameter."""
    params = gradient_point(params)
    return {key: jax.tree.map(slot.first_value, params) for key, slot in slots.items()}


def first_scalar(params: Tree, value: Scalar = 0.0, shape: tuple[int, ...] = ()) -> Array:
    """A real number of state, as precise as the widest parameter and at least float32."""
    return jnp.full(shape, value, real_dtype(working_dtype(*jax.tree.leaves(params))))


def kept(value: Any, old: Array) -> Array:
    """`value` as the successor of `old`: of its dtype, and with room to add another such."""
    return bounded(jnp.asarray(value, old.dtype), float(jnp.finfo(old.dtype).max) / 4)


def capped(updates: Tree, params: Tree) -> Tree:
    """The gradients as a rule that squares them sees them. An infinite one becomes NaN."""
    return map_updates(squarable, updates, params, None)


def advance(
    rule: Callable[..., Any],
    slots: dict[str, Slot],
    state: Any,
    updates: Tree,
    params: Tree,
    scalars: Any,
) -> tuple[Tree, dict[str, Tree]]:
    """Run a rule on some fields of `state`, and return the updates and those fields."""
    one = Pass(rule, slots, {key: getattr(state, key) for key in slots}, scalars, state.count)
    return walk([one], updates, params), one.values


def terms(function: Callable[..., Any], updates: Tree, params: Tree, *others: Tree) -> Tree:
    """`function(g, p, *others)` in working precision at each trained leaf, and `None` elsewhere."""
    leaves = Leaves(updates)
    columns = [leaves.align(other, "`state`") for other in others]
    rows = zip(leaves.values, leaves.align_params(require_params(params)), *columns, strict=True)
    return leaves.rebuild(
        function(*map(widen, row)) if is_trained(*row[:2]) else None for row in rows
    )


def combined(function: Callable[..., Any], updates: Tree, params: Tree, *others: Tree) -> Tree:
    """As `terms`, but the other leaves keep their updates."""
    leaves = Leaves(updates)
    new = leaves.structure.flatten_up_to(terms(function, updates, params, *others))
    return leaves.rebuild(g if u is None else u for g, u in zip(leaves.values, new, strict=True))


def inner_product(a: Array, b: Array) -> Array:
    """The terms of the real inner product."""
    return (a.conj() * b).real


def magnitude(x: Array) -> Array:
    """`|x|`, with a finite derivative at a complex zero."""
    return safe_sqrt(square(x)) if jnp.iscomplexobj(x) else jnp.abs(x)


def quotient(a: Any, b: Array) -> Array:
    """`a / b` where `b` is positive, and zero where it is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def descending(
    init: Callable[[Tree], Any], update: Callable[..., Any], kind: type[Any]
) -> GradientTransformation:
    """An optimizer from a pair whose updates are to be subtracted, with a state of type `kind`.

    It is a chain with `scale(-1)`, whose state is left out unless half precision needs it.
    """
    flip = stage(scale(-1.0))

    def first_state(params: Tree) -> Any:
        return (init(params), flip.init(params)) if has_narrow_leaves(params) else init(params)

    @in_place
    def step(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        rounds = type(state) is tuple and len(state) == 2 and isinstance(state[1], RoundingState)
        own, rounding = state if rounds else (state, flip.init(None))
        require_state(own, kind)
        updates, own = update(updates, own, gradient_point(require_params(params)), **extra)
        updates, rounding = flip.update(updates, rounding, params)
        return updates, (own, rounding) if rounds else own

    return GradientTransformation(first_state, step)
