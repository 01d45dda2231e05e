"""The first moment that every matrix method keeps, in its parameter's own shape."""

from typing import Any, NamedTuple

from gradxform.extend import (
    Array,
    GradientTransformation,
    Scalar,
    Slot,
    Tree,
    debiased,
    lift,
    moving_average,
)
from gradxform.optimizers.adaptive.adam import nesterov_mean


class MomentumState(NamedTuple):
    """The fields that the state of every matrix method starts with."""

    count: Array  # type: ignore[assignment]
    mu: Tree


def momentum(decay: Scalar, nesterov: bool, dtype: Any) -> GradientTransformation:
    """Adam's `m'`: the moving average of the gradient, corrected for its start at zero."""

    def rule(g: Array, mu: Array, *, t: Array) -> tuple[Array, Array]:
        mu = moving_average(mu, g, decay)
        return nesterov_mean(g, mu, decay, t) if nesterov else debiased(mu, decay, t), mu

    return lift(rule, MomentumState, yields="average", mu=Slot(dtype=dtype))
