"""The pair, and the names that signatures use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

import jax

Array: TypeAlias = jax.Array
Tree: TypeAlias = Any  # Any pytree: parameters, gradients or updates.
OptState: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
Schedule: TypeAlias = Callable[[Any], Any]
Mask: TypeAlias = Tree | Callable[[Tree], Tree]


class InitFunction(Protocol):
    """`init(params)` returns the first state."""

    def __call__(self, params: Tree) -> OptState: ...


class UpdateFunction(Protocol):
    """`update(updates, state, params)` returns the transformed updates and the next state."""

    def __call__(
        self, updates: Tree, state: OptState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, OptState]: ...


class AnyTransformation(Protocol):
    """What a chain or wrapper takes: a pair of ours, of Optax's, or your own."""

    @property
    def init(self) -> Callable[..., Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


if TYPE_CHECKING:
    # Flax annotates its `tx` with Optax's class, though it takes any pair.
    from optax import GradientTransformationExtraArgs

    class GradientTransformation(GradientTransformationExtraArgs):
        """A pair of pure functions, `init` and `update`."""

        init: InitFunction
        update: UpdateFunction

        def __new__(cls, init: Callable[..., Any], update: Callable[..., Any]) -> Self: ...

else:

    class GradientTransformation(NamedTuple):
        """A pair of pure functions.

        Attributes:
            init: `init(params)` returns the first state.
            update: `update(updates, state, params=None, **extra)` returns the transformed updates
                and the next state.
        """

        init: InitFunction
        update: UpdateFunction


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


class OneLeaf:
    """The base of a pytree node that stands for a single array, and so is never walked into."""
