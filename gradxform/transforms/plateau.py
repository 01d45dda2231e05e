"""Smaller steps once a metric stops improving."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import (
    Count,
    Domain,
    Fraction,
    NonNegative,
    Steps,
    require,
    require_state,
)
from gradxform.base.numerics import cast, dtype_of, real_dtype, working_dtype, zero_count
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.pair import transformation
from gradxform.core.traits import Stage
from gradxform.core.walk import map_updates, multiply

Factor: TypeAlias = Annotated[Scalar, Domain("a number in (0, 1)", lambda x: (x > 0) & (x < 1))]


class ReduceLROnPlateauState(NamedTuple):
    """The scale, the best average, checks since then and left to wait, and the average so far."""

    scale: Array
    best_value: Array
    plateau_count: Array
    cooldown_count: Array
    count: Array  # type: ignore[assignment]
    avg_value: Array


@transformation
def reduce_on_plateau(
    factor: Factor = 0.1,
    patience: Steps = 10,
    rtol: Fraction = 1e-4,
    atol: NonNegative = 0.0,
    cooldown: Steps = 0,
    accumulation_size: Count = 1,
    min_scale: Fraction = 0.0,
) -> GradientTransformation:
    """Scale the updates, by less each time that `value` stops falling.

    Chain it after an optimizer, and call `update(grads, state, params, value=loss)`. A check
    counts as an improvement if `value < best - rtol |best| - atol`.

    Args:
        factor: Multiplies the scale, which starts at 1, at each plateau.
        patience: How many checks in a row without improvement make a plateau.
        rtol: The least improvement, relative to the best value.
        atol: The least improvement, in the value's units.
        cooldown: How many checks to sit out after a reduction.
        accumulation_size: How many values are averaged for one check.
        min_scale: The scale stops here.
    """

    def init(params: Tree) -> ReduceLROnPlateauState:
        dtype = real_dtype(working_dtype(*jax.tree.leaves(params)))
        scale, best, average = (jnp.full((), x, dtype) for x in (1, jnp.inf, 0))
        return ReduceLROnPlateauState(
            scale, best, zero_count(), zero_count(), zero_count(), average
        )

    def checked(state: ReduceLROnPlateauState) -> tuple[Any, ...]:
        best, is_cooling = state.best_value, state.cooldown_count > 0
        margin = rtol * jnp.where(jnp.isinf(best), 0, abs(best)) + atol
        improves = state.avg_value < best - margin
        stalled = jnp.where(improves | is_cooling, 0, state.plateau_count + 1)
        reduces = (stalled > 0) & (stalled >= patience)
        return (
            jnp.where(reduces, jnp.maximum(factor * state.scale, min_scale), state.scale),
            jnp.where(improves, state.avg_value, best),
            jnp.where(reduces, 0, stalled),
            jnp.where(reduces, cooldown, jnp.maximum(state.cooldown_count - 1, 0)),
            0,
            0,
        )

    def update(
        updates: Tree, state: Any, params: Tree = None, *, value: Scalar
    ) -> tuple[Tree, Any]:
        require_state(state, ReduceLROnPlateauState)
        require(jnp.shape(value) == (), f"`value` must be a scalar, not {jnp.shape(value)}.")
        count, dtype = state.count + 1, dtype_of(state.avg_value)
        shift = cast(value, dtype) / count - state.avg_value / count
        state = state._replace(count=count, avg_value=state.avg_value + shift)
        state = ReduceLROnPlateauState._make(
            cast(jnp.where(count >= accumulation_size, new, old), dtype_of(old))
            for new, old in zip(checked(state), state, strict=True)
        )
        return map_updates(multiply, updates, params, state.scale), state

    return Stage(
        init, update, yields="gradient", rate=lambda state: state.scale, takes_sparse_rows=True
    )
