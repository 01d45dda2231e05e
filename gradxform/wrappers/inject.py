"""Hyperparameters kept in the state, to be read, edited or scheduled."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import WrongKeys, blaming, require, require_state
from gradxform.base.numerics import (
    is_inexact,
    real_dtype,
    safe_increment,
    widen,
    working_dtype,
    zero_count,
)
from gradxform.base.trees import has_narrow_leaves
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.branching import either, where_open
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Member, Stage
from gradxform.wrappers.injectable import Call, as_stateful, static_names

# How far `1 - decay` may be off, relatively. Float32 meets this up to 0.999, but not at 0.9999.
_TOLERANCE = 2e-5


class InjectStatefulHyperparamsState(NamedTuple):
    """The step count, the hyperparameters and the schedules' states by name, and the inner state.

    A scheduled hyperparameter holds the value that the last update used.
    """

    count: Array  # type: ignore[assignment]
    hyperparams: dict[str, Any]
    hyperparams_states: dict[str, Any]
    inner_state: Any


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., GradientTransformation]:
    """Make a factory keep its hyperparameters in the state, and take a schedule for any of them.

        tx = inject_hyperparams(adam)(1e-3, b1=linear_schedule(0.8, 0.9, 100))
        state = tx.init(params)
        state.hyperparams["learning_rate"] = 1e-4  # Used from the next update on.

    Booleans, dtypes, masks and integers that set a size stay out of the state by themselves.
    Editing a scheduled hyperparameter has no effect.

    A decay above 0.999 keeps the digits that float32 lacks, until it is edited. That takes a
    branch, which may cost memory: name it in `static_args` if it will never change.

    Args:
        inner_factory: Any function that returns a transformation.
        static_args: The names of further arguments to pass on as they are.
        hyperparam_dtype: How to store the hyperparameters; by default, as the parameters but in
            at least float32.
    """
    with blaming("inject_hyperparams"):
        static = static_names(inner_factory, static_args)
        require(
            hyperparam_dtype is None or jax.dtypes.issubdtype(hyperparam_dtype, jnp.floating),
            f"`hyperparam_dtype` must be a float dtype or None, but is {hyperparam_dtype!r}.",
        )
    dtype = None if hyperparam_dtype is None else np.dtype(hyperparam_dtype).name

    @functools.wraps(inner_factory, updated=())
    def factory(*args: Any, **kwargs: Any) -> GradientTransformation:
        with blaming("inject_hyperparams"):
            options = {"static_args": static, "hyperparam_dtype": dtype}
            return _inject(Call.of(inner_factory, args, kwargs, static, **options))

    return factory


@transformation
def _inject(*calls: Call) -> GradientTransformation:
    (call,) = calls  # A starred argument prints without its name.
    given = {name: call.arguments[name] for name in call.injected}
    schedules = {name: as_stateful(value) for name, value in given.items() if callable(value)}
    dtype = dict(call.options).get("hyperparam_dtype")

    def stored(values: dict[str, Any], tree: Tree) -> dict[str, Array]:
        default = real_dtype(working_dtype(*jax.tree.leaves(tree)))
        return {name: _stored(value, dtype, default) for name, value in values.items()}

    def inner(values: dict[str, Array], exact: dict[str, float]) -> Stage:
        return stage(call.make({name: exact.get(name, widen(values[name])) for name in given}))

    def blurred(values: dict[str, Array]) -> dict[str, float]:
        return {name: x for name, x in given.items() if _loses_digits(x, values[name].dtype)}

    def init(params: Tree) -> InjectStatefulHyperparamsState:
        states = {name: schedule.init() for name, schedule in schedules.items()}
        first = {name: schedule(states[name]) for name, schedule in schedules.items()}
        values = stored(given | first, params)
        inner_state = inner(values, blurred(values)).init(params)
        return InjectStatefulHyperparamsState(zero_count(), values, states, inner_state)

    def update(
        updates: Tree, state: Any, params: Tree = None, *, only_if: Any = None, **extra: Any
    ) -> tuple[Tree, Any]:
        require_state(state, InjectStatefulHyperparamsState)
        _require_names(state, call, schedules)
        states = dict(state.hyperparams_states)
        held = {name: state.hyperparams[name] for name in given}
        values = stored(held, updates if params is None else params)
        # Optax stores half precision for such parameters, and integers. Its state must stay so.
        values |= {name: x for name, x in held.items() if has_narrow_leaves(x)}
        whole = {name: x for name, x in held.items() if _are_whole(x, given[name])}
        for name, schedule in schedules.items():
            value = schedule(states[name], **extra)
            if _are_whole(held[name], value):
                whole[name] = jnp.array(value, held[name].dtype)
            values[name] = jnp.array(value, values[name].dtype)
            states[name] = schedule.update(states[name], **extra)

        def run(exact: dict[str, float]) -> tuple[Tree, Any]:
            tx = inner(values, exact)
            return tx.update(updates, state.inner_state, params, only_if=only_if, **extra)

        # Until such a decay is edited, the number that the caller gave stands in for it.
        if exact := blurred(values):
            is_unedited = jnp.stack([_still(values[k], x) for k, x in exact.items()]).all()
            result, inner_state = either(is_unedited, lambda: run(exact), lambda: run({}))
        else:
            result, inner_state = run({})
        own = safe_increment(state.count), {**state.hyperparams, **values, **whole}, states
        old = state.count, dict(state.hyperparams), dict(state.hyperparams_states)
        return result, InjectStatefulHyperparamsState._make(
            [*where_open(only_if, own, old), inner_state]
        )

    def members(state: Any, params: Tree) -> list[Member]:
        values = {name: state.hyperparams[name] for name in given}
        values |= {name: each(state.hyperparams_states[name]) for name, each in schedules.items()}
        return [Member(inner(values, {}), state.inner_state)]

    first = stage(call.make(given | {name: each(each.init()) for name, each in schedules.items()}))
    return first.wrapped(init, update, members=members, takes_sparse_rows=True, takes_gate=True)


_inject.__name__ = "inject_hyperparams"  # For `repr` and refusals. Pickle uses `__qualname__`.


def _stored(value: Any, dtype: Any, default: Any) -> Array:
    """A hyperparameter in a buffer of its own. A float array keeps its dtype, if wide enough."""
    is_typed = isinstance(value, jax.Array) and is_inexact(value) and not value.weak_type
    if is_typed or jnp.iscomplexobj(value):
        default = working_dtype(value)
    return jnp.array(value, default if dtype is None or jnp.iscomplexobj(value) else dtype)


def _are_whole(held: Any, given: Any) -> bool:
    """Whether the state holds an integer array for what was given as an integer."""
    is_array = hasattr(held, "dtype")
    return is_array and not (is_inexact(held) or is_inexact(given) or callable(given))


def _loses_digits(value: Any, dtype: Any) -> bool:
    """Whether `value` is a decay so near 1 that storing it changes `1 - value`."""
    if not (isinstance(value, float) and 0.9 <= value < 1):
        return False
    return abs(float(np.asarray(value, dtype)) - value) > _TOLERANCE * (1 - value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _still(held: Array, original: float) -> Array:
    """1 if `held` is `original` as stored, else 0."""
    return jnp.all(held == np.asarray(original, held.dtype)).astype(jnp.float32)


@_still.defjvp
def _still_jvp(original: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # One that is being differentiated counts as edited: a constant would have no derivative.
    return jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)


def _require_names(state: Any, call: Call, schedules: dict[str, Any]) -> None:
    # Optax also stores the sizes and dtypes that are static here. They are carried along.
    carried = {k for k, v in call.arguments.items() if type(v) is int or isinstance(v, type)}
    require(
        set(state.hyperparams) - carried <= set(call.injected) <= set(state.hyperparams),
        f"`state.hyperparams` has {sorted(state.hyperparams)}, but the hyperparameters are "
        f"{sorted(call.injected)}. Edit only the entries that `init` made.",
        WrongKeys,
    )
    require(
        set(schedules) <= set(state.hyperparams_states),
        f"{sorted(schedules)} are scheduled, but `state.hyperparams_states` has only "
        f"{sorted(state.hyperparams_states)}. Use the state from this transformation's `init`.",
        WrongKeys,
    )
