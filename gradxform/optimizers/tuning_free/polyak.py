"""Polyak's step size."""

from typing import Any, Literal, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    AllLeaves,
    Array,
    Finite,
    GradientTransformation,
    Member,
    NonNegative,
    Rate,
    Scalar,
    Tree,
    chain,
    is_zero,
    lift,
    require,
    safe_sqrt,
    stage,
    transformation,
    widen,
)
from gradxform.optimizers.descent.sgd import sgd

Variant: TypeAlias = Literal["sps", "sps+"]


def _resize(g: Array, *, scalars: tuple[Array, Array]) -> Array:
    inverse_norm, length = scalars
    return g * inverse_norm * length


@transformation
def scale_by_polyak(
    f_min: Finite = 0.0,
    max_learning_rate: NonNegative = 1.0,
    eps: NonNegative = 0.0,
    variant: Variant = "sps",
) -> GradientTransformation:
    """Scale the gradient by the step at which a linear model of the loss reaches `f_min`.

        update = g min((value - f_min) / (‖g‖² + eps), max_learning_rate)

    Pass the loss as `update(grads, state, params, value=loss)`.

    Loizou et al., "Stochastic Polyak step-size for SGD: an adaptive learning rate for fast
    convergence", 2021.

    Args:
        f_min: A lower bound on the loss.
        max_learning_rate: The largest factor.
        eps: Added to the squared norm.
        variant: Where the loss is below `f_min`, `"sps"` climbs back and `"sps+"` stays put.
    """

    def scalars(t: None, *, leaves: AllLeaves, value: Scalar) -> tuple[Array, Array]:
        require(
            jnp.ndim(value) == 0,
            f"`value` must be a scalar, but has shape {jnp.shape(value)}. Pass the mean loss.",
        )
        gap = widen(value) - f_min
        if variant == "sps+":
            gap = jnp.maximum(gap, 0)
        # As a direction and a length: the squared norm and the factor may both be out of range.
        size = leaves.norm()
        if not is_zero(eps):
            size = jnp.hypot(size, safe_sqrt(jnp.asarray(eps, size.dtype)))
        size = jnp.where(size == 0, 1, size)
        length = jnp.minimum(gap / size, max_learning_rate * size)
        return 1 / size, length

    return lift(_resize, yields="direction", scalars=scalars)


@transformation
def polyak_sgd(
    max_learning_rate: NonNegative = 1.0,
    scaling: Rate = 1.0,
    f_min: Finite = 0.0,
    eps: NonNegative = 0.0,
    variant: Variant = "sps",
) -> GradientTransformation:
    """Gradient descent with Polyak's step size: `scale_by_polyak`, times `-scaling`."""
    inner = stage(chain(scale_by_polyak(f_min, max_learning_rate, eps, variant), sgd(scaling)))

    # The state lists the two stages in reverse, which is the layout of Optax's checkpoints.
    def update(updates: Tree, state: Any, params: Tree = None, *, value: Any) -> tuple[Tree, Any]:
        state = state[::-1] if isinstance(state, tuple | list) else state
        updates, state = inner.update(updates, state, params, value=value)
        return updates, state[::-1]

    def members(state: Any, params: Tree) -> list[Member]:
        return [Member(inner, state[::-1])]

    return inner.wrapped(lambda params: inner.init(params)[::-1], update, members=members)
