"""Which stages a transformation is made of, and which leaves each is given."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from gradxform.base.labels import unboxed
from gradxform.base.numerics import is_inexact
from gradxform.base.trees import gradient_point
from gradxform.base.types import Tree


@dataclasses.dataclass
class Visit:
    """One call of an `init`.

    Attributes:
        name: The factory's name.
        arguments: Its arguments, or `None` for a foreign pair.
        paths: The trained leaves that it was given.
        members: The calls that it made in turn.
        state_bytes: The size of the state that it returned.
    """

    name: str
    arguments: dict[str, Any] | None
    paths: list[str]
    members: list["Visit"] = dataclasses.field(default_factory=list)
    state_bytes: int = 0

    def flattened(self) -> Iterator["Visit"]:
        """This visit, and all inside it."""
        yield self
        for member in self.members:
            yield from member.flattened()


_parent = contextvars.ContextVar[Visit | None]("parent", default=None)


def is_surveying() -> bool:
    """Whether `survey` is running."""
    return _parent.get() is not None


@contextlib.contextmanager
def _within(visit: Visit) -> Iterator[None]:
    token = _parent.set(visit)
    try:
        yield
    finally:
        _parent.reset(token)


def visited(init: Any, params: Tree, name: str, recipe: Any = None) -> Any:
    """`init(params)`, noted if a survey is running."""
    parent = _parent.get()
    if parent is None:
        return init(params)
    leaves = jax.tree.leaves_with_path(unboxed(gradient_point(params)))
    paths = [jax.tree_util.keystr(path) for path, leaf in leaves if is_inexact(leaf)]
    visit = Visit(name, recipe and recipe.arguments, paths)
    parent.members.append(visit)
    with _within(visit):
        state = init(params)
    arrays = [leaf for leaf in jax.tree.leaves(state) if hasattr(leaf, "dtype")]
    visit.state_bytes = sum(array.size * array.dtype.itemsize for array in arrays)
    return state


def survey(init: Any, params: Tree) -> Visit:
    """Trace `init`, allocating nothing, and return the outermost visit."""
    root = Visit("", None, [])

    def trace(params: Tree) -> None:
        with _within(root):
            init(params)

    jax.eval_shape(trace, params)
    return root.members[0]
