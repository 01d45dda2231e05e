"""What a stage declares about itself. The core acts on this record, and guesses nothing."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from gradxform.base.types import GradientTransformation, Mask, Tree
from gradxform.core.roles import Yields, followed_by, require_yields


class Member(NamedTuple):
    """A stage inside another, as `describe`, `stage_norms` and `current_learning_rate` see it.

    Attributes:
        tx: The inner stage.
        state: Its part of the state.
        label: Its name among several members, if it has one.
        mask: The leaves that it is given; by default, all.
        feed: `feed(updates, params)` returns what it is given as those, if they are changed first.
    """

    tx: "Stage"
    state: Any
    label: Hashable = None
    mask: Mask = None
    feed: Callable[[Tree, Tree], tuple[Tree, Tree]] | None = None


@dataclasses.dataclass(frozen=True)
class Traits:
    """A stage's record. The defaults claim nothing, which is always safe.

    Attributes:
        yields: What its result is: a `Role`, or a function of the parameters that gives one for
            each leaf. A `"step"` is rounded into half-precision parameters; a `"gradient"` is not.
        rules: If it works leaf by leaf, its `Rule`s, nested as its state is. Neighbours in a chain
            then share one walk over the leaves.
        takes_sparse_rows: Whether `update` handles `SparseRows`. If not, they are refused.
        takes_gate: Whether `update` has a keyword `only_if`, and keeps its state where that is
            false. If not, the caller selects between the old state and the new, which costs more.
            Leave it false in a wrapper that passes an `only_if` of its own.
        rereads: Whether `update` sums over its results, or uses them twice. Its trace is then
            rewritten so that they need not be stored.
        frozen: A function of the parameters that gives the paths of the leaves that must not move.
        rate: A function of the state that gives the factor of the next step.
        stepped: For a stage that holds some steps back: a function of the old state, the new state
            and the extra arguments that says whether this call made one.
        members: A function of the state and the parameters (or `None`) that gives its `Member`s.
        in_sequence: Whether each member gets the result of the one before.
        shares_rate: Whether its members, which treat different leaves, all have the same rate.
    """

    yields: Yields = None
    rules: Any = None
    takes_sparse_rows: bool = False
    takes_gate: bool = False
    rereads: bool = False
    frozen: Callable[[Tree], set[str]] | None = None
    rate: Callable[[Any], Any] | None = None
    stepped: Callable[[Any, Any, dict[str, Any]], Any] | None = None
    members: Callable[[Any, Tree], list[Member]] | None = None
    in_sequence: bool = False
    shares_rate: bool = False


class Stage(GradientTransformation):
    """An `(init, update)` pair with its record: `Stage(init, update, yields="step")`.

    The keywords are the fields of `Traits`. Return it from a `@transformation`: only the outermost
    call of one of those rounds its steps.
    """

    traits = Traits()
    name = ""  # `stage` sets these two: the factory's name, and its arguments if they are known.
    arguments: dict[str, Any] | None = None

    def __new__(cls, init: Any, update: Any, **traits: Any) -> "Stage":
        self = tuple.__new__(cls, (init, update))
        self.traits = Traits(**traits)
        require_yields(self.traits.yields)
        return self

    def declaring(self, **changes: Any) -> "Stage":
        """The same pair, with some of its record changed."""
        changed = Stage(*self, **vars(self.traits) | changes)
        changed.name, changed.arguments = self.name, self.arguments
        return changed

    def wrapped(self, init: Any, update: Any, field: str | None = None, **traits: Any) -> "Stage":
        """A wrapper around this stage, which yields and freezes what this does.

        If the wrapper has a state of its own, `field` must name the part that holds this stage's.
        """

        def members(state: Any, params: Tree) -> list[Member]:
            return [Member(self, state if field is None else getattr(state, field))]

        yields = followed_by(self.traits.yields, "gradient", is_rate=False)  # It may rescale them.
        inherited = {"yields": yields, "frozen": self.traits.frozen, "members": members}
        return Stage(init, update, **inherited | traits)


def _stage_of(declared: tuple[Traits, str], halves: Any) -> Stage:
    tx = Stage(*halves)
    tx.traits, tx.name = declared
    return tx


# As a plain named tuple, it would lose its record on the way through a factory's arguments.
jax.tree_util.register_pytree_node(Stage, lambda tx: (tuple(tx), (tx.traits, tx.name)), _stage_of)
