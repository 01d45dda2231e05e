"""Telling a factory's hyperparameters from its masks, sizes, flags and dtypes."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import WrongType, require
from gradxform.base.numerics import dtype_of, is_inexact, safe_increment, zero_count
from gradxform.base.trees import is_numeric
from gradxform.base.types import Array, GradientTransformation, Schedule
from gradxform.core.pair import is_factory, stage
from gradxform.core.schedule import RecordedSchedule


@runtime_checkable
class StatefulSchedule(Protocol):
    """A schedule with a state of its own, which may follow the extra arguments of `update`."""

    def init(self) -> Any:
        """The first state."""

    def update(self, state: Any, **extra_args: Any) -> Any:
        """The next state."""

    def __call__(self, state: Any, **extra_args: Any) -> Any:
        """The value at `state`."""


class WrappedScheduleState(NamedTuple):
    """The number of updates made."""

    count: Array  # type: ignore[assignment]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WrappedSchedule:
    """An ordinary schedule as a `StatefulSchedule`."""

    schedule_fn: Schedule

    def init(self) -> WrappedScheduleState:
        """The first state."""
        return WrappedScheduleState(zero_count())

    def update(self, state: WrappedScheduleState, **extra_args: Any) -> WrappedScheduleState:
        """The next state."""
        return WrappedScheduleState(safe_increment(state.count))

    def __call__(self, state: WrappedScheduleState, **extra_args: Any) -> Any:
        return self.schedule_fn(state.count)


def as_stateful(schedule: Any) -> StatefulSchedule:
    """Either kind of schedule as a stateful one."""
    return schedule if isinstance(schedule, StatefulSchedule) else WrappedSchedule(schedule)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """A call to a factory, with the names of the arguments that go into the state."""

    factory: Callable[..., GradientTransformation]
    arguments: dict[str, Any]
    injected: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, factory: Any, args: Any, kwargs: Any, static: Collection[str], **options: Any
    ) -> "Call":
        """Sort the arguments, defaults included, and let the factory refuse bad ones."""
        signature = inspect.signature(factory)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        hints = {}
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            arguments.update(value if parameter.kind is parameter.VAR_KEYWORD else {name: value})
            hints[name] = _types_in(
                getattr(factory, "__annotations__", {}).get(name, parameter.annotation)
            )
        given = tuple((key, value) for key, value in options.items() if value)
        call = cls(factory, arguments, (), given)

        first = {}
        for name, value in arguments.items():
            if name not in static and _may_vary(factory, hints.get(name, set()), value):
                value = _first_value(value) if callable(value) else value
                if _is_number(value):
                    first[name] = value
        stage(call.make(first))
        injected = tuple(
            name
            for name, value in first.items()
            if is_inexact(value)
            or callable(arguments[name])
            or (is_factory(factory) and float in hints.get(name, ()))
            or not call._is_structural(name, first)
        )
        return dataclasses.replace(call, injected=injected)

    def make(self, values: dict[str, Any]) -> GradientTransformation:
        """Call the factory, with `values` in place of those arguments."""
        signature, remaining = inspect.signature(self.factory), {**self.arguments, **values}
        bound = signature.bind_partial()
        for name, parameter in signature.parameters.items():
            is_rest = parameter.kind is parameter.VAR_KEYWORD
            bound.arguments[name] = remaining if is_rest else remaining.pop(name)
        return self.factory(*bound.args, **bound.kwargs)

    def _is_structural(self, name: str, values: dict[str, Any]) -> bool:
        """Whether a step on a trial matrix goes differently with this integer as a traced float."""

        def step(changes: dict[str, Any], matrix: Array) -> Any:
            tx = stage(self.make({**values, **changes}))
            return tx.update(matrix, tx.init(matrix), matrix)

        def outcome(changes: dict[str, Any]) -> Any:
            try:
                result = jax.eval_shape(step, changes, np.ones((2, 2), np.float32))
            except Exception as error:  # The matrix may not suit the factory, either way.
                return type(error)
            return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(result)]

        return outcome({name: np.ones(np.shape(values[name]), np.float32)}) != outcome({})

    def __repr__(self) -> str:
        """What stands between the outer brackets of `inject_hyperparams(factory)(arguments)`."""
        defaults = {k: p.default for k, p in inspect.signature(self.factory).parameters.items()}
        head = [getattr(self.factory, "__name__", None) or repr(self.factory)]
        head += (f"{key}={value!r}" for key, value in self.options)
        tail = [
            f"{key}={self.arguments[key]!r}"
            for key in {**defaults, **self.arguments}
            if key in self.arguments and repr(self.arguments[key]) != repr(defaults.get(key))
        ]
        return f"{', '.join(head)})({', '.join(tail)}"


def static_names(factory: Any, static_args: Any) -> tuple[str, ...]:
    """`static_args` as a tuple, each of them a parameter of `factory`."""
    require(
        callable(factory) and not hasattr(factory, "update"),
        f"expected a function that makes a transformation, but got {factory!r}. "
        "Write `inject_hyperparams(adam)(1e-3)`.",
        WrongType,
    )
    names = tuple(sorted({static_args} if isinstance(static_args, str) else set(static_args)))
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    require(
        takes_any or set(names) <= set(parameters),
        f"`static_args` is {names}, but the factory's parameters are {tuple(parameters)}.",
    )
    return names


def _types_in(hint: Any) -> set[Any]:
    """The members of an annotation, without its metadata, and with functions as `Callable`."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _types_in(parts[0])
    if origin is Callable:
        return {Callable}
    if parts and origin is not typing.Literal:
        return set().union(*map(_types_in, parts))
    return {hint} if isinstance(hint, type) and hint is not inspect.Parameter.empty else set()


def _may_vary(factory: Any, types: set[Any], value: Any) -> bool:
    """Whether the annotation leaves room for a hyperparameter."""
    if isinstance(value, type) or (int in types and float not in types and not is_inexact(value)):
        return False
    # Our factories say `float` of every number that may be traced. Others are less exact.
    return not (is_factory(factory) and types & {int, Callable} and float not in types)


def _first_value(function: Any) -> Any:
    """What `function` gives as a schedule. A mask function gives no number, or fails."""
    schedule = as_stateful(function)
    try:
        return schedule(schedule.init())
    except Exception:
        if isinstance(function, StatefulSchedule | RecordedSchedule):
            raise
        return None


def _is_number(value: Any) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool)
    return is_numeric(value) and jax.dtypes.issubdtype(dtype_of(value), jnp.number)
