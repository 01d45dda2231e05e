"""What a stage's result is, and what that makes the result of a chain."""

import typing
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax

from gradxform.base.boxes import unboxed
from gradxform.base.checks import Refusal, require
from gradxform.base.numerics import is_inexact
from gradxform.base.trees import gradient_point, is_leaf
from gradxform.base.types import Tree

Role: TypeAlias = Literal[
    "gradient",  # What came in, adjusted: clipped, or with decay or noise added.
    "average",  # A sum over the steps, in proportion to what came in, such as momentum.
    "direction",  # Of a size that does not follow what came in, such as Adam's.
    "step",  # To be added to the parameters.
    "exact step",  # A step that suits the parameters' dtype already.
    "zero",
]

# `None` is unknown. A refusal stands for a leaf that some later stage must still make a step of.
LeafRole: TypeAlias = Role | Refusal | None
Yields: TypeAlias = Role | Callable[[Tree], dict[str, LeafRole]] | None

STEPS = ("step", "exact step")
_UNFINISHED = ("gradient", "average", "direction")


def require_yields(yields: Yields) -> None:
    """Refuse a misspelt role."""
    roles = typing.get_args(Role)
    is_known = yields is None or callable(yields) or yields in roles
    require(is_known, f"`yields` must be one of {roles}, but is {yields!r}.")


def trained_paths(params: Tree) -> list[str]:
    """The path of each real or complex leaf, the same in `init` as in `update`."""
    leaves = jax.tree.leaves_with_path(unboxed(gradient_point(params)), is_leaf)
    return [jax.tree_util.keystr(path) for path, leaf in leaves if is_inexact(leaf)]


def leaf_roles(yields: Yields, params: Tree) -> dict[str, LeafRole]:
    """The role of each trained leaf, by its path."""
    return yields(params) if callable(yields) else dict.fromkeys(trained_paths(params), yields)


def followed_by(first: Yields, second: Yields, is_rate: bool) -> Yields:
    """What two stages yield in sequence. `is_rate` says that the second is a step size."""
    if second in (*STEPS, "zero"):  # Whatever came first, which then need not be worked out.
        return second
    if not (callable(first) or callable(second)):
        return _after(first, second, is_rate)  # type: ignore[return-value]

    def roles(params: Tree) -> dict[str, LeafRole]:
        before, after = leaf_roles(first, params), leaf_roles(second, params)
        return {path: _after(before[path], role, is_rate) for path, role in after.items()}

    return roles


def _after(first: LeafRole, second: LeafRole, is_rate: bool) -> LeafRole:
    if second in (*STEPS, "zero"):
        return second
    if isinstance(second, Refusal):
        return second if first in _UNFINISHED else first
    if first in STEPS or (is_rate and second != "direction" and first in ("average", "direction")):
        return "step"
    if second is None:
        return None
    return first if second == "gradient" or isinstance(first, Refusal) else second


def require_finished(yields: Yields, params: Tree) -> None:
    """Raise the refusal of any leaf that no stage has made a step of."""
    for role in yields(params).values() if callable(yields) else ():
        if isinstance(role, Refusal):
            raise role


def replacing_steps(yields: Yields, role: Role) -> Yields:
    """`role` for every leaf but the unfinished, for a wrapper that needs an optimizer inside."""
    if not callable(yields):
        return role
    return lambda params: {
        k: x if isinstance(x, Refusal) else role for k, x in yields(params).items()
    }
