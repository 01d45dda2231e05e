"""Measurements of the updates as they pass through a chain, kept in the state."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import Decay, Refusal, blaming, require, require_state
from gradxform.base.numerics import dtype_of, widen
from gradxform.base.trees import gradient_point
from gradxform.base.types import EmptyState, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Stage
from gradxform.transforms.averaging import ema
from gradxform.transforms.functions import stateless, widened

Measure: TypeAlias = Callable[[Tree], Tree]


class SnapshotState(NamedTuple):
    """The last measurement, under its name."""

    measurement: dict[str, Tree]


class MonitorState(NamedTuple):
    """The last measurements by name, and the measures' own states in order."""

    measurements: dict[str, Tree]
    measure_states: tuple[Any, ...]


def _require_function(measure: Any) -> None:
    require(callable(measure), f"`measure` must be a function of the updates, but is {measure!r}.")


def _kept(measured: Tree, last: Tree) -> Tree:
    """`measured` in the dtypes of `last`, in new buffers: a measure may return its input."""
    return jax.tree.map(lambda new, old: jnp.array(new, dtype_of(old)), measured, last)


@transformation
def snapshot(measure_name: str, measure: Measure) -> GradientTransformation:
    """Keep `measure(updates)` in the state, and pass the updates on unchanged.

    Read it with `tree.get(state, measure_name)`. At first it is the measure of the parameters.
    """
    _require_function(measure)

    def init(params: Tree) -> SnapshotState:
        first = measure(widened(gradient_point(params)))
        return SnapshotState({measure_name: _kept(first, first)})

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, SnapshotState)
        measured = {measure_name: measure(widened(updates))}
        return updates, SnapshotState(_kept(measured, state.measurement))

    return Stage(init, update, yields="gradient")


@transformation
def measure_with_ema(
    measure: Measure, decay: Decay, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """A measure for `monitor`: the moving average of `measure(updates)`, as in `ema`.

    Booleans and integers are averaged as floats.
    """
    _require_function(measure)
    average = stage(ema(decay, debias, accumulator_dtype))

    def measured(tree: Tree) -> Tree:
        return jax.tree.map(widen, measure(widened(tree)))

    def init(params: Tree) -> tuple[Any, ...]:
        return EmptyState(), average.init(measured(gradient_point(params)))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        result, averaged = average.update(measured(updates), state[1])
        return result, (state[0], averaged)

    return GradientTransformation(init, update)


def monitor(measures: Mapping[str, GradientTransformation | Measure]) -> GradientTransformation:
    """Keep several measurements in the state, and pass the updates on unchanged.

    Read one with `tree.get(state, name)`. Each is zero before the first update.

    Args:
        measures: By name, functions of the updates, or transformations such as
            `measure_with_ema`, whose results are the measurements.
    """
    with blaming("monitor"):
        require(isinstance(measures, Mapping), "`measures` must be a dict from names to measures.")
    # Recording would sort a plain dict, and checkpoints depend on the order of the states.
    return _monitor(collections.OrderedDict(measures))


def _as_stage(measure: Any) -> GradientTransformation:
    return stage(stateless(lambda updates, _: measure(updates)) if callable(measure) else measure)


def _zero_result(tx: GradientTransformation, *args: Any) -> Tree:
    """Zeros like the result of `update`, on the arguments' devices. Nothing else is computed."""
    zeros = jax.jit(lambda *xs: jax.tree.map(jnp.zeros_like, tx.update(*xs)[0]), keep_unused=True)
    return zeros(*args)


@transformation
def _monitor(measures: Mapping[str, Any]) -> GradientTransformation:
    stages = {name: _as_stage(measure) for name, measure in measures.items()}

    def init(params: Tree) -> MonitorState:
        states, first = tuple(tx.init(params) for tx in stages.values()), {}
        for (name, tx), state in zip(stages.items(), states, strict=True):
            # One that needs an extra argument cannot be tried here, and joins at the first update.
            with contextlib.suppress(Refusal):
                first[name] = _zero_result(tx, gradient_point(params), state, params)
        return MonitorState(_kept(first, first), states)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, MonitorState)
        measurements, states = {}, []
        for (name, tx), old in zip(stages.items(), state.measure_states, strict=True):
            measured, new = tx.update(updates, old, params, **extra)
            measurements[name] = _kept(measured, state.measurements.get(name, measured))
            states.append(new)
        return updates, MonitorState(measurements, tuple(states))

    return Stage(init, update, yields="gradient")


_monitor.__name__ = "monitor"  # For `repr` and refusals. Pickle uses `__qualname__`.
