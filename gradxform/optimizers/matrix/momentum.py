"""The first moment that every matrix method keeps, in its parameter's own shape."""

from typing import Any, NamedTuple

from gradxform.base.numerics import moving_average
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.rule import lift
from gradxform.optimizers.adaptive.adam import Corrections
from gradxform.storage.slots import Slot


class MomentumState(NamedTuple):
    """The fields that the state of every matrix method starts with."""

    count: Array  # type: ignore[assignment]
    mu: Tree


def momentum(decay: Scalar, nesterov: bool, dtype: Any) -> GradientTransformation:
    """Adam's `m'`: the moving average of the gradient, corrected for its start at zero."""

    def rule(g: Array, mu: Array, *, scalars: Corrections) -> tuple[Array, Array]:
        mu = moving_average(mu, g, decay)
        return scalars.mean(g, mu), mu

    return lift(
        rule,
        MomentumState,
        scalars=lambda t: Corrections.at(t, decay, 0.0, 0.0, 0.0, nesterov),
        mu=Slot(dtype=dtype),
    )
