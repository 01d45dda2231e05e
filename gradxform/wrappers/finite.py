"""Skipping steps whose gradients are not finite."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import NonNegative, require_state
from gradxform.base.compiling import compiled
from gradxform.base.numerics import safe_increment, zero_count
from gradxform.base.trees import Leaves
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.branching import zero_unless
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import all_finite
from gradxform.core.traits import Stage


class ApplyIfFiniteState(NamedTuple):
    """How many bad gradients came in a row, whether the last was good, and how many in all."""

    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any


@compiled
def are_finite(updates: Tree, params: Tree) -> Array:
    """Whether the gradients of all trained leaves are finite."""
    return all_finite(Leaves(updates).trained(params))


def update_if(
    condition: Array, tx: Stage, updates: Tree, state: Any, params: Tree, extra: Any
) -> tuple[Tree, Any]:
    """A stage's update where `condition` holds; else zeros, and the state as it was.

    The stage always runs. That suits a condition that is rarely false: `lax.cond` would have to
    store the updates.
    """
    updates, state = tx.update(updates, state, params, only_if=condition, **extra)
    return zero_unless(condition, updates), state


@transformation
def apply_if_finite(
    inner: AnyTransformation, max_consecutive_errors: NonNegative
) -> GradientTransformation:
    """Return zero updates, and leave `inner`'s state alone, if a gradient is NaN or infinite.

    After `max_consecutive_errors` such steps in a row the gradient goes through, so that a broken
    run fails visibly.
    """
    inner = stage(inner)

    def init(params: Tree) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(zero_count(), jnp.array(True), zero_count(), inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, ApplyIfFiniteState)
        is_finite = are_finite(updates, params)
        in_a_row = jnp.where(is_finite, 0, safe_increment(state.notfinite_count))
        total = jnp.where(is_finite, state.total_notfinite, safe_increment(state.total_notfinite))
        new = ApplyIfFiniteState(in_a_row, is_finite, total, None)
        updates, inner_state = update_if(
            stepped(state, new, extra), inner, updates, state.inner_state, params, extra
        )
        return updates, new._replace(inner_state=inner_state)

    def stepped(old: Any, new: Any, extra: Any) -> Array:
        return new.last_finite | (new.notfinite_count > max_consecutive_errors)

    return inner.wrapped(init, update, "inner_state", stepped=stepped, takes_sparse_rows=True)
