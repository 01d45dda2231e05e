"""The pair, and the names that signatures use."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax

Array: TypeAlias = jax.Array
Tree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
Mask: TypeAlias = Tree | Callable[[Tree], Tree]


class GradientTransformation(NamedTuple):
    """A pair of pure functions.

    Attributes:
        init: `init(params)` returns the first state.
        update: `update(updates, state, params=None, **extra)` returns the transformed updates
            and the next state.
    """

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


class OneLeaf:
    """The base of a pytree node that stands for a single array, and so is never walked into."""
