"""Holding updates back, to release their sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import Count, require_state
from gradxform.base.numerics import bounded_sum, is_inexact
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.core.traits import Stage
from gradxform.storage.slots import Slot


class ApplyEvery(NamedTuple):
    """The place in the cycle of `k` steps, and the sum of that cycle's updates."""

    count: Array  # type: ignore[assignment]
    grad_acc: Tree


@transformation
def apply_every(k: Count = 1) -> GradientTransformation:
    """Return the sum of the last `k` updates at every `k`th step, and zeros in between.

    The other stages of a chain still run at every step. To hold them back too, use `MultiSteps`.
    """

    def rule(g: Array, total: Array, *, scalars: Array) -> tuple[Array, Array]:
        total = bounded_sum(total, g)
        return jnp.where(scalars, total, -0.0), total

    summing = lift(rule, ApplyEvery, scalars=lambda t: t >= k, grad_acc=Slot(exact=True))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, ApplyEvery)
        # Selecting, unlike multiplying by zero, leaves a NaN behind with the cycle it came in.
        totals = jax.tree.map(
            lambda x: jnp.where(state.count == 0, -0.0, x) if is_inexact(x) else x, state.grad_acc
        )
        updates, new = summing.update(updates, ApplyEvery(state.count, totals), params)
        return updates, new._replace(count=jnp.where(new.count >= k, 0, new.count))

    return Stage(summing.init, update, yields="average", stepped=lambda _, new, __: new.count == 0)
