"""Step sizes."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Finite, Rate, require, require_state
from gradxform.base.numerics import safe_increment, zero_count
from gradxform.base.types import Array, EmptyState, GradientTransformation, Schedule, Tree
from gradxform.core.applying import RoundingState, has_narrow_leaves
from gradxform.core.chain import identity
from gradxform.core.pair import transformation
from gradxform.core.passes import Pass
from gradxform.core.walk import Leafwise, Plan


class ScaleByScheduleState(NamedTuple):
    """The number of updates made."""

    count: Array  # type: ignore[assignment]


class _CountAndRounding(NamedTuple):
    count: Array  # type: ignore[assignment]
    rounding: RoundingState


class RoundingScheduleState(_CountAndRounding, ScaleByScheduleState):  # type: ignore[misc]
    """`ScaleByScheduleState` for half-precision parameters."""


def multiply(g: Array, *, scalars: Any) -> Array:
    """The rule of a stage that multiplies every leaf by one factor."""
    return scalars * g


def _counted(rounding: RoundingState, factor: Any) -> RoundingState:
    return RoundingState(rounding.descents + jnp.any(factor < 0).astype(jnp.int32))


@transformation
def scale(step_size: Finite) -> GradientTransformation:
    """Multiply the updates by `step_size`, which is negative for descent."""

    def init(params: Tree) -> Any:
        return RoundingState(zero_count()) if has_narrow_leaves(params) else EmptyState()

    def plan(state: Any) -> Plan:
        if isinstance(state, RoundingState):
            state = _counted(state, step_size)
        return Plan([Pass(multiply, scalars=step_size)], lambda: state)

    return GradientTransformation(init, Leafwise(plan))


def _scheduled(schedule: Schedule, sign: int) -> GradientTransformation:
    def init(params: Tree) -> Any:
        if has_narrow_leaves(params):
            return RoundingScheduleState(zero_count(), RoundingState(zero_count()))
        return ScaleByScheduleState(zero_count())

    def plan(state: Any) -> Plan:
        require_state(state, ScaleByScheduleState)
        factor, count = sign * schedule(state.count), safe_increment(state.count)
        new: Any = ScaleByScheduleState(count)
        if isinstance(state, RoundingScheduleState):
            new = RoundingScheduleState(count, _counted(state.rounding, factor))
        return Plan([Pass(multiply, scalars=factor)], lambda: new)

    return GradientTransformation(init, Leafwise(plan))


@transformation
def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by `step_size_fn(count)`, where `count` starts at 0."""
    require(callable(step_size_fn), "`step_size_fn` must be a schedule; for a number, use `scale`.")
    return _scheduled(step_size_fn, 1)


@transformation
def scale_by_learning_rate(
    learning_rate: Rate | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply the updates by `-learning_rate`: the last stage of an optimizer.

    Args:
        learning_rate: A number or a schedule. `None` leaves the updates alone, sign included.
        flip_sign: Whether to negate, so that adding the result descends.
    """
    sign = -1 if flip_sign else 1
    if learning_rate is None:
        return identity()
    if callable(learning_rate):
        return _scheduled(learning_rate, sign)
    return scale(sign * learning_rate)


def with_rounding_of(model: Any, state: Any, count: Any) -> Any:
    """`state`, with `count` in each `RoundingState` that `model` has and it lacks."""
    if isinstance(model, RoundingState):
        return state if isinstance(state, RoundingState) else RoundingState(count)
    if isinstance(model, RoundingScheduleState):
        return RoundingScheduleState(state.count, getattr(state, "rounding", RoundingState(count)))
    if not isinstance(model, tuple | dict) or not isinstance(state, tuple | dict):
        return state
    if isinstance(model, dict) and isinstance(state, dict):
        return type(state)({k: with_rounding_of(model.get(k), v, count) for k, v in state.items()})
    if type(model) is tuple and hasattr(state, "_fields"):  # An optimizer that is not a chain.
        state = (state, EmptyState())
    parts = [with_rounding_of(a, b, count) for a, b in zip(model, state, strict=False)]
    if len(model) != len(state):
        return state
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)
