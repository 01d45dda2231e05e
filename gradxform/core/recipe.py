"""A call to a factory, kept as a value: comparable, hashable, picklable and a pytree."""

import collections
import enum
import functools
import inspect
import math
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gradxform.base.checks import argument_check, blaming, with_short_refusals
from gradxform.base.numerics import is_inexact, widen
from gradxform.base.types import Mask

# Annotates a dictionary among the arguments whose order matters. JAX would sort its keys.
IN_ORDER = "in order"

# Every decorated factory, by its module and name: all that `from_config` may call.
FACTORIES = weakref.WeakValueDictionary[str, Callable[..., Any]]()


class _Hole(enum.Enum):
    """Marks the place of a child among the static leaves."""

    CHILD = enum.auto()


class Blueprint(NamedTuple):
    """The static part of a recipe."""

    factory: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]


def _normalise(leaf: Any) -> Any:
    """Plain Python for the scalars that can be, and full precision for the arrays."""
    if isinstance(leaf, jax.core.Tracer):
        return widen(leaf) if is_inexact(leaf) else leaf
    if isinstance(leaf, np.generic | np.ndarray) and leaf.ndim == 0:
        return leaf.item()
    if isinstance(leaf, jax.Array) and leaf.shape == () and leaf.dtype == bool:
        return leaf.item()
    return leaf


def _as_float(value: Any) -> Any:
    """A float for a known scalar, since `nnx.Optimizer` refuses a `tx` that holds an array."""
    is_known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return value.item() if is_known and not value.ndim and is_inexact(value) else value


class _Label(float):
    """A float in a mask or among labels, which must stay static."""


def _as_label(leaf: Any) -> Any:
    is_concrete = isinstance(leaf, np.generic | jax.Array) and not isinstance(leaf, jax.core.Tracer)
    leaf = leaf.item() if is_concrete and not leaf.ndim else leaf
    return _Label(leaf) if isinstance(leaf, float) else leaf


def flattenable(value: Any) -> Any:
    """`value`; in a form that JAX need not sort, if it is a dictionary with keys such as enums."""
    if type(value) is dict and {type(key) for key in value} not in ({str}, {int}, {bool}, set()):
        return collections.OrderedDict(value)
    return value


def _is_closed(node: Any) -> bool:
    """Whether `node` hides its arrays from tree functions. In a recipe they must be children."""
    return hasattr(type(node), "with_leaves")


def _opened(node: Any) -> Any:
    return node.with_leaves() if _is_closed(node) else node


def _is_child(leaf: Any) -> bool:
    return isinstance(leaf, float | complex | np.ndarray | jax.Array) and type(leaf) is not _Label


def _same(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    if np.shape(a) != np.shape(b) or _is_key(a) != _is_key(b):
        return False
    with jax.ensure_compile_time_eval():
        return bool(np.all(a == b)) if _is_key(a) else np.array_equal(a, b)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


class Recipe:
    """A factory and its arguments. Floats and arrays are children; the rest is static.

    Recipes among the arguments are flattened into this one, so their floats are children too.
    """

    def __init_subclass__(cls, is_leaf: bool = False) -> None:
        if not is_leaf:
            jax.tree_util.register_pytree_node(cls, lambda r: (r.children, r.blueprint), cls)

    def __init__(self, blueprint: Blueprint, children: Iterable[Any]) -> None:
        self.blueprint, self.children = blueprint, tuple(children)

    @classmethod
    def of(cls, factory: Callable[..., Any], arguments: dict[str, Any]) -> Self:
        """Record a call. An old pickle may lack a parameter that `factory` has gained since."""
        parameters = signature_of(factory).parameters
        arguments = {name: arguments.get(name, each.default) for name, each in parameters.items()}
        values = tuple(map(flattenable, arguments.values()))
        leaves, structure = jax.tree.flatten(values, _is_closed)
        if any(map(_is_closed, leaves)):
            opened = jax.tree.unflatten(structure, [_opened(leaf) for leaf in leaves])
            leaves, structure = jax.tree.flatten(opened)
        return cls._split(factory, structure, [_normalise(leaf) for leaf in leaves], _is_child)

    @classmethod
    def _split(
        cls, factory: Any, structure: Any, leaves: list[Any], is_child: Callable[[Any], bool]
    ) -> Self:
        static = tuple(_Hole.CHILD if is_child(leaf) else leaf for leaf in leaves)
        return cls(Blueprint(factory, structure, static), filter(is_child, leaves))

    def _leaves(self) -> list[Any]:
        children = iter(self.children)
        return [next(children) if leaf is _Hole.CHILD else leaf for leaf in self.blueprint.leaves]

    @property
    def name(self) -> str:
        """The factory's name."""
        return self.blueprint.factory.__name__

    __name__ = name  # As the functions that it stands in for have.

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        names = signature_of(self.blueprint.factory).parameters
        return dict(zip(names, self.blueprint.structure.unflatten(self._leaves()), strict=True))

    def build(self) -> Any:
        """Run the factory's body."""
        call = self.as_call()
        with blaming(self.name):
            return call.func.__wrapped__(*call.args, **call.keywords)  # type: ignore[attr-defined]

    @property
    def recipe(self) -> "Recipe":
        """Itself. A recorded pair has this property too."""
        return self

    @functools.cached_property
    def is_traceable(self) -> bool:
        """Whether it holds only data. A caller's function may branch on values or be impure."""
        plain = bool | int | float | str | enum.Enum | np.dtype | type

        def is_data(node: Any) -> bool:
            if hasattr(type(node), "recipe"):
                return node.recipe.is_traceable
            return isinstance(node, plain) or _is_child(node) or hasattr(node, "recipe_kind")

        def is_whole(node: Any) -> bool:
            # A caller's function may be a pytree, as a `Partial` is, whose leaves do not show it.
            is_theirs = callable(node) and not type(node).__module__.startswith("gradxform.")
            return is_theirs or hasattr(type(node), "recipe")

        return all(map(is_data, jax.tree.leaves(self.arguments, is_whole)))

    @functools.cached_property
    def pinned(self) -> Self:
        """The same recipe, for `jit`, with zeros and round decays such as 0.999 made static.

        A zero's term can then be left out, and `1 - decay` keeps the digits that float32 would
        lose. Other floats stay children, so that a new value at each step compiles nothing new.
        """

        def is_child(leaf: Any) -> bool:
            is_decay = isinstance(leaf, float) and 0.9 <= leaf < 1
            is_round = is_decay and math.isclose(1 - leaf, float(f"{1 - leaf:.0e}"), rel_tol=1e-7)
            return _is_child(leaf) and not (is_round or (isinstance(leaf, float) and leaf == 0))

        return self._split(*self.blueprint[:2], self._leaves(), is_child)

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is type(self)
            and self.blueprint == other.blueprint
            and all(map(_same, self.children, other.children))
        )

    def __hash__(self) -> int:
        return hash(self.blueprint)

    def as_call(self) -> functools.partial[Any]:
        """A function that calls the factory again. Pickled, it names nothing else of ours."""
        factory = self.blueprint.factory
        call = inspect.BoundArguments(signature_of(factory), self.arguments)  # type: ignore[arg-type]
        return functools.partial(factory, *call.args, **call.kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.as_call(), ()

    def __repr__(self) -> str:
        parts: list[str] = []
        for name, value in self.arguments.items():
            parameter = signature_of(self.blueprint.factory).parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                parts += map(repr, value)
            elif parameter.kind is parameter.VAR_KEYWORD:
                parts += (f"{key}={item!r}" for key, item in value.items())
            elif repr(value) != repr(parameter.default):
                parts.append(f"{name}={value!r}")
        return f"{self.name}({', '.join(parts)})"


@functools.cache
def signature_of(factory: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, remembered."""
    return inspect.signature(factory)


def recording(factory: Callable[..., Any], kind: type[Recipe], wrap: Callable[[Any], Any]) -> Any:
    """Decorate `factory` so that a call checks its arguments and returns `wrap(recipe)`."""
    hints = typing.get_type_hints(factory, include_extras=True)
    checks = {name: argument_check(name, hint) for name, hint in hints.items()}
    ordered = {name for name, hint in hints.items() if IN_ORDER in typing.get_args(hint)}

    @functools.wraps(factory)
    @with_short_refusals
    def record(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature_of(record).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{record.__name__}() {error}") from None
        call.apply_defaults()
        with blaming(record.__name__):
            for name, value in call.arguments.items():
                if check := checks.get(name):
                    check(value)
                    call.arguments[name] = _as_float(value)
                if hints.get(name) == Mask:
                    call.arguments[name] = jax.tree.map(_as_label, value)
                if name in ordered and isinstance(value, Mapping):
                    call.arguments[name] = collections.OrderedDict(value)
        recipe = kind.of(record, call.arguments)
        recipe.build()  # The body's own refusals come now, not at the first step.
        return wrap(recipe)

    # Spelt out, the annotations would bury the names and defaults that `help` is asked for.
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(factory).parameters.values()]
    record.__signature__ = inspect.Signature(plain)  # type: ignore[attr-defined]
    record.recipe_kind = kind  # type: ignore[attr-defined]
    FACTORIES[f"{factory.__module__}.{factory.__qualname__}"] = record
    return record
