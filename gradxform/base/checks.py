"""Refusals, and the annotations that say which values a hyperparameter may take."""

import contextlib
import dataclasses
import functools
import numbers
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import jax
import numpy as np

from gradxform.base.types import Scalar, Schedule

F = TypeVar("F", bound=Callable[..., Any])


class Refusal(ValueError):
    """Bad input. The message starts with the transformations it was raised in, outermost first."""

    def __init__(self, reason: str, where: tuple[str, ...] = ()) -> None:
        super().__init__(f"{' > '.join(where)}: {reason}" if where else reason)
        self.reason, self.where = reason, where

    def at(self, leaf: str) -> "Refusal":
        """The same refusal, naming a leaf."""
        return type(self)(f"at {leaf}, {self.reason}", self.where)


# Each of these is also the built-in error that code written for Optax expects of that mistake.
class WrongType(Refusal, TypeError):
    """An argument that is missing, or is not the kind of value that is needed."""


class WrongObject(WrongType, AttributeError):
    """Something else in the place of a transformation or its state."""


class WrongKeys(WrongType, KeyError):
    """A dictionary with other keys than are needed."""

    __str__ = Exception.__str__  # `KeyError` would put the message in quotes.


class Unchecked:
    """A number that range checks let through, since its caller has judged it by a wider range."""


class UncheckedFloat(Unchecked, float):
    """An `Unchecked` scalar."""

    def __truediv__(self, other: Any) -> Any:
        # A factory may damp a rate before it hands it to another.
        return UncheckedFloat(float(self) / other) if type(other) is float else float(self) / other


class UncheckedArray(Unchecked, np.ndarray):
    """An `Unchecked` array."""


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put `name` in front of any refusal raised inside."""
    try:
        yield
    except Refusal as refusal:
        if name and name not in refusal.where[:1]:
            refusal.where = (name, *refusal.where)
            refusal.args = Refusal(refusal.reason, refusal.where).args
        raise


def with_short_refusals(function: F) -> F:
    """Decorate a public function, so that a refusal's traceback ends there.

    The message already names each stage on the way. Set `JAX_TRACEBACK_FILTERING=off` to see all.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            if jax.config.jax_traceback_filtering == "off":  # type: ignore[attr-defined]
                raise
            raise refusal.with_traceback(None) from None

    return call  # type: ignore[return-value]


def require_state(state: Any, kind: type[Any]) -> None:
    """Refuse a state without the fields of `kind`. Its class may be another library's."""
    if not all(field in getattr(state, "_fields", ()) for field in kind._fields):
        raise WrongObject(
            f"`state` should be a {kind.__name__}{kind._fields}, but is a {type(state).__name__}. "
            "Call `update(grads, state, params)` with the state from this transformation's `init`."
        )


def require_parts(state: Any, count: int) -> None:
    """Refuse a state that is not a sequence with a part for each of `count` stages."""
    is_sequence = isinstance(state, tuple | list)
    if not is_sequence or len(state) != count:
        found = f"{len(state)} parts" if is_sequence else f"type {type(state).__name__}"
        raise WrongObject(
            f"has {count} stages, but `state` has {found}. Call `update(grads, state, params)` "
            "with the state from this transformation's `init`."
        )


def require_keys(state: Any, keys: Iterable[Any]) -> None:
    """Refuse a state that is not a dictionary with exactly these keys."""
    if not isinstance(state, Mapping) or set(state) != set(keys):
        raise WrongKeys(
            f"`state` should have the parts {list(keys)}. Pass the state from this "
            "transformation's `init`."
        )


def require(condition: Any, reason: str, error: type[Refusal] = Refusal) -> None:
    """Refuse unless `condition` holds everywhere. A traced condition cannot be known, so passes."""
    if not isinstance(condition, jax.core.Tracer) and not np.all(np.asarray(condition)):
        raise error(reason)


def require_within(value: Any, low: float, high: float, reason: str) -> None:
    """Refuse a number outside `[low, high]`, unless it is `Unchecked`."""
    require(isinstance(value, Unchecked) or (value >= low) & (value <= high), reason)


@dataclasses.dataclass(frozen=True)
class Domain:
    """The numbers an argument accepts. Attach one with `typing.Annotated`."""

    description: str
    contains: Callable[[Any], Any]


def _is_whole(x: Any) -> Any:
    return np.isfinite(x) & (np.floor(x) == x)


_DECAY = Domain("a number in [0, 1)", lambda x: (x >= 0) & (x < 1))
_FINITE = Domain("a finite number", np.isfinite)
_RATE = Domain("a finite number >= 0", lambda x: np.isfinite(x) & (x >= 0))
_STEPS = Domain("a finite number of steps >= 0", _RATE.contains)
_COUNT = Domain("a whole number >= 1", lambda x: _is_whole(x) & (x >= 1))

Decay: TypeAlias = Annotated[Scalar, _DECAY]
Fraction: TypeAlias = Annotated[Scalar, Domain("a number in [0, 1]", lambda x: (x >= 0) & (x <= 1))]
Finite: TypeAlias = Annotated[Scalar, _FINITE]
NonNegative: TypeAlias = Annotated[Scalar, Domain("a number >= 0", lambda x: x >= 0)]
Positive: TypeAlias = Annotated[Scalar, Domain("a number > 0", lambda x: x > 0)]
Steps: TypeAlias = Annotated[Scalar, _STEPS]
Count: TypeAlias = Annotated[int, _COUNT]
Rate: TypeAlias = Annotated[Scalar | Schedule, _RATE]
DecayOrSchedule: TypeAlias = Annotated[Scalar | Schedule, _DECAY]
FiniteOrSchedule: TypeAlias = Annotated[Scalar | Schedule, _FINITE]
CountOrSchedule: TypeAlias = Annotated[int | Schedule, _COUNT]


def _alternatives(hint: Any) -> Iterator[Any]:
    """The members of a union, with their annotations and their literal values."""
    if typing.get_origin(hint) is Callable:
        yield Callable
    elif typing.get_args(hint) and typing.get_origin(hint) is not typing.Literal:
        for part in typing.get_args(hint):
            yield from _alternatives(part)
    else:
        yield hint


def argument_check(name: str, hint: Any) -> Callable[[Any], None] | None:
    """The check that an argument's annotation asks for, if it has a `Domain` or a `Literal`."""
    if hint is bool:
        return lambda value: require(
            not isinstance(value, str), f"`{name}` must be True or False, but is {value!r}."
        )
    if typing.get_origin(hint) not in (Annotated, typing.Union, typing.Literal):
        return None
    options = list(_alternatives(hint))
    domains = [option for option in options if isinstance(option, Domain)]
    words = [
        word
        for option in options
        if typing.get_origin(option) is typing.Literal
        for word in typing.get_args(option)
    ]
    if not domains and not words:
        return None
    expected = [domain.description for domain in domains] + [repr(word) for word in words]
    expected += ["a schedule"] * (Callable in options) + ["None"] * (type(None) in options)

    def accepts(value: Any) -> bool:
        if value is None:
            return type(None) in options
        if isinstance(value, str):
            return value in words
        if callable(value):
            return Callable in options
        if isinstance(value, jax.core.Tracer | Unchecked):
            return bool(domains)
        if not isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array):
            return False
        return any(np.all(domain.contains(np.asarray(value, float))) for domain in domains)

    def check(value: Any) -> None:
        if not accepts(value):
            raise WrongType(f"`{name}` must be {' or '.join(expected)}, but is {value!r}.")

    return check
