"""Models whose layers are stacked along an axis, as `scan` and `vmap` need them."""

from collections.abc import Callable
from typing import Any

from gradxform.base.checks import Refusal, require
from gradxform.base.labels import leaf_mask, resolve_mask
from gradxform.base.numerics import is_inexact
from gradxform.base.settings import with_settings
from gradxform.base.stacks import layer_axes
from gradxform.base.trees import Leaves, gradient_point, shape_of, slash_paths
from gradxform.base.types import AnyTransformation, GradientTransformation, Mask, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Member, Stage
from gradxform.wrappers.selection import select


@transformation
def stacked(inner: AnyTransformation, where: Mask, axis: int = 0) -> GradientTransformation:
    """Give a model with stacked layers the steps that `inner` gives the same model unstacked.

    Each layer has its own norms, factored moments, matrices and noise, and a mask function sees the
    shape of one layer. Norms of the whole tree stay global. Nothing is sliced: the state is stacked
    too, and the cost of compiling does not depend on the number of layers.

    Args:
        inner: The transformation. A stage that declares nothing, such as another library's, is
            refused: chain it outside.
        where: The stacked leaves: a mask, or a pattern for `select`.
        axis: The axis that counts layers. Inside another `stacked`, as for experts within layers,
            it is an axis of one layer.
    """
    require(type(axis) is int, f"`axis` must be an integer, but is {axis!r}.")
    require(where is not None, "`where` must select the stacked leaves. `True` is all of them.")
    inner, mask = stage(inner), select(where) if isinstance(where, str) else where

    def stacks(params: Tree) -> frozenset[tuple[str, tuple[int, ...]]]:
        model = gradient_point(params)
        leaves = Leaves(model, "params")

        def axes_of(leaf: Any, is_stacked: bool, outer: tuple[int, ...]) -> tuple[int, ...]:
            if not (is_stacked and is_inexact(leaf)):
                return outer
            free = [k for k in range(len(shape_of(leaf))) if k not in outer]
            if not -len(free) <= axis < len(free):
                raise Refusal(
                    f"the shape is {shape_of(leaf)}, which has no axis {axis} to count layers. "
                    "Leave this leaf out of `where`."
                )
            return tuple(sorted((*outer, free[axis])))

        if not leaves.values:
            return frozenset()
        axes = leaves.map(axes_of, leaf_mask(mask, model, None) or (), layer_axes(model))
        return frozenset(pair for pair in zip(slash_paths(model), axes, strict=True) if pair[1])

    def of_params(function: Any) -> Any:
        if not callable(function):
            return function
        return lambda params: with_settings(function, stacks=stacks(params))(params)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        run = with_settings(inner.update, stacks=stacks(updates if params is None else params))
        return run(updates, state, params, **extra)

    def members(state: Any, params: Tree) -> list[Member]:
        member = Member(inner, state)
        if params is None:
            return [member]
        return [_within(member, lambda f: with_settings(f, stacks=stacks(params)))]

    return inner.wrapped(
        of_params(inner.init),
        update,
        yields=of_params(inner.traits.yields),
        frozen=of_params(inner.traits.frozen),
        members=members,
        takes_sparse_rows=True,
        takes_gate=True,
    )


def _within(member: Member, told: Callable[[Any], Any]) -> Member:
    """`member` for `describe` and the readings, which call it and its members from outside."""
    tx, mask = member.tx, member.mask

    def members(state: Any, params: Tree) -> list[Member]:
        return [_within(each, told) for each in told(tx.traits.members)(state, params)]

    opened = Stage(*map(told, tx), **vars(tx.traits) | {"members": tx.traits.members and members})
    opened.name, opened.arguments = tx.name, tx.arguments
    chosen = None if mask is None else told(lambda tree: resolve_mask(mask, tree))
    return member._replace(tx=opened, mask=chosen)
