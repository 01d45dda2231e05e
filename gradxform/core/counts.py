"""The counts that seed rounding noise. Each advances at every call, so the noise never repeats."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.numerics import zero_count
from gradxform.base.rounding import Noise
from gradxform.base.trees import has_fields_of, states_in
from gradxform.base.types import Array
from gradxform.core.branching import where_open


class RoundingState(NamedTuple):
    """The calls of a stage that may make a step, kept only for half-precision parameters."""

    descents: Array


class ScaleByScheduleState(NamedTuple):
    """The number of updates made."""

    count: Array  # type: ignore[assignment]


class _CountAndRounding(NamedTuple):
    count: Array  # type: ignore[assignment]
    rounding: RoundingState


class RoundingScheduleState(_CountAndRounding, ScaleByScheduleState):  # type: ignore[misc]
    """`ScaleByScheduleState` for half-precision parameters."""


class CountedState(NamedTuple):
    """A count beside the state of a rule that has none, kept only if its slots are rounded."""

    count: Array  # type: ignore[assignment]
    inner_state: Any

    def __getattr__(self, name: str) -> Any:
        if name not in self.inner_state._fields:
            raise AttributeError(name)
        return getattr(self.inner_state, name)


def is_rounding(node: Any) -> bool:
    """Whether `node` is a `RoundingState`."""
    return has_fields_of(node, RoundingState)


def with_rounding(state: Any) -> Any:
    """A rule's first state, with a `RoundingState`."""
    rounding = RoundingState(zero_count())
    if type(state) is ScaleByScheduleState:
        return RoundingScheduleState(state.count, rounding)
    return (state, rounding) if state._fields else rounding


def _has_rounding_beside(state: Any) -> bool:
    return type(state) in (tuple, list) and len(state) == 2 and is_rounding(state[1])


def own_part(state: Any) -> tuple[Any, Array | None]:
    """A rule's own state within `state`, and the count of any `CountedState` around it."""
    if _has_rounding_beside(state):
        state = state[0]
    return (state.inner_state, state.count) if has_fields_of(state, CountedState) else (state, None)


def with_own_part(state: Any, own: Any, gate: Any) -> Any:
    """`state` with a new own part. The counts around it advance, except where `gate` is false."""

    def advanced(count: Array) -> Array:
        return where_open(gate, count + 1, count)  # Wrapping around does noise no harm.

    if _has_rounding_beside(state):
        return type(state)([with_own_part(state[0], own, gate), jax.tree.map(advanced, state[1])])
    if has_fields_of(state, CountedState):
        return state._replace(count=advanced(state.count), inner_state=own)
    if is_rounding(own):
        return jax.tree.map(advanced, own)
    if is_rounding(getattr(own, "rounding", None)):
        return own._replace(rounding=jax.tree.map(advanced, own.rounding))
    return own


def step_noise(state: Any, is_stratified: bool = True) -> Noise | None:
    """This step's noise for rounding parameters, if `state` holds any `RoundingState`."""
    counts = [jnp.max(node.descents) for node in states_in(state, RoundingState)]
    if not counts:
        return None
    latest = jnp.stack(counts).max()
    # Stages that run at different times drift apart, which renews the noise though `latest` stays.
    drift = sum(latest - count for count in counts).astype(jnp.uint32)  # type: ignore[union-attr]
    if is_stratified:
        return Noise.stratified(latest, drift)
    return Noise.fresh(latest.astype(jnp.uint32) + (drift << 20))


def own_state(state: Any) -> Any:
    """A rule's own state, without any count that `lift` has put around it."""
    return own_part(state)[0]
