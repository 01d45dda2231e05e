"""One method's direction, with another's step length."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    GradientTransformation,
    Mask,
    Tree,
    norm,
    require_state,
    scaled_norm,
    stage,
    transformation,
    widen,
)
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.views import View


class GraftState(NamedTuple):
    """The states of the two members."""

    magnitude: Any
    direction: Any


@transformation
def graft(
    magnitude: GradientTransformation, direction: GradientTransformation, *, axes: Mask = None
) -> GradientTransformation:
    """Run both on the gradient, and give each leaf of `direction` the norm of `magnitude`'s.

        update = d |m| / |d|,  and zero where d is

    A learning rate tuned for `magnitude` then carries over. The sign is `direction`'s: pass two
    whole optimizers, or two `scale_by_*` stages and follow them with a learning rate.

    Agarwal et al., "Disentangling adaptive gradient methods from learning rates", 2020.

    Args:
        axes: Take the norms of each matrix in a leaf, as in `scale_by_muon`, not of the leaf.
    """
    magnitude, direction = stage(magnitude), stage(direction)

    def rule(view: View, d: Array, m: Array) -> Array:
        over = None if axes is None else tuple(view.matrix_axes)
        value, scale = scaled_norm(d, over, keepdims=True)
        return widen(d) * scale / jnp.where(value == 0, 1, value) * norm(m, over, keepdims=True)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, GraftState)
        sized, first = magnitude.update(updates, state.magnitude, params, **extra)
        aimed, second = direction.update(updates, state.direction, params, **extra)
        return Matrices(aimed, params, axes).each(rule, sized), GraftState(first, second)

    return GradientTransformation(
        lambda params: GraftState(magnitude.init(params), direction.init(params)), update
    )
