"""Step sizes."""

from typing import Any

import jax
import numpy as np

from gradxform.base.checks import Finite, Rate, WrongType, require
from gradxform.base.compiling import evaluating_now
from gradxform.base.types import GradientTransformation, Scalar, Schedule, Tree
from gradxform.core.chain import identity
from gradxform.core.counts import ScaleByScheduleState
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.core.roles import LeafRole, Role, leaf_roles
from gradxform.core.traits import Stage
from gradxform.core.walk import multiply


@transformation
def scale(step_size: Finite) -> GradientTransformation:
    """Multiply the updates by `step_size`, which is negative for descent.

    On a plain gradient, a positive factor leaves a gradient. To ascend with it, use
    `scale_by_learning_rate(rate, flip_sign=False)`, whose result is rounded as a step.
    """
    return _fixed(step_size).declaring(yields=_role_of([step_size]))


def _scheduled(schedule: Schedule, sign: int) -> Stage:
    tx = lift(
        multiply, ScaleByScheduleState, scalars=lambda t: sign * schedule(t - 1), yields="step"
    )
    return tx.declaring(rate=lambda state: schedule(state.count))


def _fixed(factor: Scalar) -> Stage:
    return lift(multiply, scalars=lambda t: factor, yields="step").declaring(rate=lambda _: factor)


def _role_of(factors: Any) -> Role | None:
    """What a bare factor makes of a gradient. A positive one, such as 1 / batch, rescales it."""
    if any(isinstance(factor, jax.core.Tracer) for factor in factors):
        return None
    lowest, highest = np.min(np.real(factors)), np.max(np.real(factors))
    return "step" if lowest < 0 else "gradient" if highest > 0 else "zero"


@transformation
def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by `step_size_fn(count)`, where `count` starts at 0."""
    require(
        callable(step_size_fn),
        "`step_size_fn` must be a schedule; for a number, use `scale`.",
        WrongType,
    )

    def roles(params: Tree) -> dict[str, LeafRole]:
        with evaluating_now():
            factors = [step_size_fn(np.int32(count)) for count in (0, 1, 100)]
        role = _role_of(factors)
        return leaf_roles(None if role == "zero" else role, params)  # It may start later.

    return _scheduled(step_size_fn, 1).declaring(yields=roles)


@transformation
def scale_by_learning_rate(
    learning_rate: Rate | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply the updates by `-learning_rate`: the last stage of an optimizer.

    Args:
        learning_rate: A number or a schedule. `None` leaves the updates alone, sign included.
        flip_sign: Whether to negate, so that adding the result descends.
    """
    sign = -1 if flip_sign else 1
    if learning_rate is None:
        return identity()
    if callable(learning_rate):
        return _scheduled(learning_rate, sign)
    return _fixed(sign * learning_rate)
