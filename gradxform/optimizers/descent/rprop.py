"""Resilient backpropagation."""

from typing import Annotated, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Domain,
    GradientTransformation,
    NonNegative,
    Positive,
    Scalar,
    Slot,
    Tree,
    chain,
    lift,
    require,
    transformation,
)
from gradxform.transforms.scaling import scale

StepSize: TypeAlias = Annotated[
    Scalar, Domain("a finite number >= 0", lambda x: (x >= 0) & (x < jnp.inf))
]
Shrinkage: TypeAlias = Annotated[Scalar, Domain("a number in (0, 1]", lambda x: (x > 0) & (x <= 1))]
Growth: TypeAlias = Annotated[Scalar, Domain("a number >= 1", lambda x: x >= 1)]


class ScaleByRpropState(NamedTuple):
    """Each entry's step size, and its last step."""

    step_sizes: Tree
    prev_updates: Tree


@transformation
def scale_by_rprop(
    learning_rate: StepSize,
    eta_minus: Shrinkage = 0.5,
    eta_plus: Growth = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Positive = 50.0,
) -> GradientTransformation:
    """Step along the gradient's sign, by a size that each entry adapts on its own.

    The size starts at `learning_rate`. It grows by `eta_plus` while the gradient keeps its sign.
    When the sign turns, it shrinks by `eta_minus` and the entry sits that step out. A complex
    entry has turned if its direction has changed by more than a right angle.

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning: the RPROP
    algorithm", 1993, without its backtracking, as in PyTorch.
    """
    require(min_step_size <= max_step_size, "`min_step_size` must not exceed `max_step_size`.")

    def rule(g: Array, size: Array, last: Array) -> tuple[Array, ...]:
        direction = jnp.sign(g)
        agreement = (direction.conj() * last).real
        factor = jnp.where(agreement > 0, eta_plus, jnp.where(agreement < 0, eta_minus, 1))
        # Ending on a sum keeps XLA from working the size out again, from copies of both slots.
        size = jnp.clip(size * factor, min_step_size, max_step_size) + 0 * agreement
        step = jnp.where(agreement < 0, 0, direction) * size
        return step, size, step

    tx = lift(
        rule,
        ScaleByRpropState,
        yields="direction",
        step_sizes=Slot(learning_rate, squares=True, exact=True),
        prev_updates=Slot(),
    )
    return tx.declaring(rate=lambda state: learning_rate)


@transformation
def rprop(
    learning_rate: StepSize,
    eta_minus: Shrinkage = 0.5,
    eta_plus: Growth = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Positive = 50.0,
) -> GradientTransformation:
    """Rprop: `scale_by_rprop`, downhill. It needs full-batch gradients, whose signs are exact."""
    return chain(
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        scale(-1.0),
    )
