"""The one piece of ambient state: what a call tells the stages inside it, however deep."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Prehashed:
    """A large setting. `jit` hashes the settings at every call, so this does that once."""

    def __init__(self, value: Any) -> None:
        self.value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Prehashed) and self.value == other.value)


class Settings(NamedTuple):
    """The settings in force while a transformation is traced.

    Attributes:
        packs: Whether elementwise rules see small leaves as one vector (`flatten`). `False`
            overrules any `flatten` further in.
        storage: The dtype that new slots are compressed to (`compress_state`).
        shards: The mesh axes that split the model, whose leaves then look whole (`sharded`).
        model: The whole model, for a stage that a mask shows only some of its leaves.
        stacks: The path of each stacked leaf, with the axes that count its layers (`stacked`).
        layer_maps: How many `vmap`s over such axes this is traced in.
        variables: The types of the variables, if the model is one of NNX.
        differentiated: Whether `init` is given values that are being differentiated.
        compiling: Whether this is inside a `compiled` function.
        rereading: Whether an outer stage will rewrite this trace to spare temporaries.
        rewrites: Whether traces may be rewritten for speed (`without_rewrites`).
    """

    packs: bool | None = None
    storage: Any = None
    shards: frozenset[str] | None = None
    model: Any = None
    stacks: frozenset[tuple[str, tuple[int, ...]]] = frozenset()
    layer_maps: int = 0
    variables: Any = None
    differentiated: bool = False
    compiling: bool = False
    rereading: bool = False
    rewrites: bool = True


# Unlike a context variable, this is part of the key of `jit`'s caches.
_settings = jax.make_user_context(Settings())


def settings() -> Settings:
    """The current settings."""
    return _settings.value


def using(**changes: Any) -> Any:
    """A context in which some settings are changed."""
    return _settings(settings()._replace(**changes))


def with_settings(function: Callable[..., Any], **changes: Any) -> Callable[..., Any]:
    """`function`, run with some settings changed."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with using(**changes):
            return function(*args, **kwargs)

    return call
