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


class LookaheadParams(NamedTuple):
    """Two copies of the parameters. Gradients are taken at `fast`; evaluate at `slow`."""

    fast: Tree
    slow: Tree

    @classmethod
    def init_synced(cls, params: Tree) -> "LookaheadParams":
        """Start both copies at `params`, in separate buffers."""
        return cls(params, jax.tree.map(jax.numpy.array, params))
