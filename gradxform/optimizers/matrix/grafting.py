"""One method's direction, with another's step length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    AnyTransformation,
    Array,
    GradientTransformation,
    Leaves,
    Mask,
    Member,
    Stage,
    Tree,
    bare,
    layer_axes,
    norm,
    require,
    require_state,
    scaled_norm,
    shape_of,
    stage,
    transformation,
    widen,
)
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.views import MatrixAxes, View


class GraftState(NamedTuple):
    """The states of the two members."""

    magnitude: Any
    direction: Any


@transformation
def graft(
    magnitude: AnyTransformation, direction: AnyTransformation, *, axes: Mask = None
) -> GradientTransformation:
    """Run both on the gradient, and give each leaf of `direction` the norm of `magnitude`'s.

        update = d |m| / |d|,  and zero where d is

    A learning rate tuned for `magnitude` then carries over. The sign is `direction`'s: pass two
    whole optimizers, or two `scale_by_*` stages and follow them with a learning rate.

    Agarwal et al., "Disentangling adaptive gradient methods from learning rates", 2020.

    Args:
        axes: Take the norms of each matrix in a leaf, as in `scale_by_muon`, not of the leaf.
    """

    def rule(view: View, d: Array, m: Array) -> Array:
        require(view.parts == (1, 1), "cannot take the norms of a matrix's parts. Leave those out.")
        return with_norm_of(d, m, tuple(view.matrix_axes))

    def whole(leaf: Any, layers: tuple[int, ...]) -> MatrixAxes:
        return MatrixAxes(tuple(k for k in range(len(shape_of(leaf))) if k not in layers), ())

    def combine(aimed: Tree, sized: Tree, params: Tree, state: GraftState) -> Tree:
        # A leaf's own norm needs no layout, so none is read, and none can be refused.
        leaves, layouts = Leaves(bare(aimed)), axes
        if axes is None:
            layouts = leaves.rebuild(map(whole, leaves.values, layer_axes(aimed)))
        return Matrices(aimed, params, layouts, state=state).each(rule, sized)

    return grafting(magnitude, direction, combine)


def with_norm_of(d: Array, m: Array, over: tuple[int, ...] | None) -> Array:
    """`d`, scaled to have the norm of `m` over these axes. Zero stays zero."""
    value, scale = scaled_norm(d, over, keepdims=True)
    return widen(d) * scale / jnp.where(value == 0, 1, value) * norm(m, over, keepdims=True)


def grafting(
    magnitude: AnyTransformation,
    direction: AnyTransformation,
    combine: Callable[[Tree, Tree, Tree, GraftState], Tree],
) -> GradientTransformation:
    """Run both, and return `combine(direction's updates, magnitude's, params, the new state)`."""
    magnitude, direction = stage(magnitude), stage(direction)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, GraftState)
        sized, first = magnitude.update(updates, state.magnitude, params, **extra)
        aimed, second = direction.update(updates, state.direction, params, **extra)
        state = GraftState(first, second)
        return combine(aimed, sized, params, state), state

    def members(state: Any, params: Tree) -> list[Member]:
        return [Member(magnitude, state.magnitude), Member(direction, state.direction)]

    return Stage(
        lambda params: GraftState(magnitude.init(params), direction.init(params)),
        update,
        yields=magnitude.traits.yields,  # The result has its size, and so its learning rate.
        frozen=direction.traits.frozen or magnitude.traits.frozen,
        members=members,
    )
