"""Rectified Adam."""

from typing import Annotated, Any, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    Domain,
    GradientTransformation,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    average_weight,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adam import ScaleByAdamState, nesterov_mean
from gradxform.transforms.scaling import scale_by_learning_rate

Threshold: TypeAlias = Annotated[
    Scalar, Domain("a number >= 4, below which the rectifier is not real", lambda x: x >= 4)
]


def _langevin(y: Array) -> Array:
    """`coth(y) - 1 / y` for `y <= 1/2`, as a continued fraction."""
    tail: Any = 15.0
    for odd in range(13, 1, -2):
        tail = odd + y * y / tail
    return y / tail


def _window(t: Array, b2: Scalar) -> Array:
    """`rho`: the length of the plain average that the second moment resembles."""
    weight = average_weight(b2, t)
    late = 2 / (1 - b2) - 1 - 2 * (t * (1 - weight)) / weight
    # Early on those terms nearly cancel. Their poles can be subtracted on paper instead.
    y = -jnp.log1p(jnp.maximum(b2 - 1.0, -0.9)) / 2
    early = t + (_langevin(y) - t * _langevin(jnp.minimum(t * y, 0.5)))
    return jnp.where(t * y < 0.5, early, late)


@transformation
def scale_by_radam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Threshold = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`scale_by_adam`, damped while the second moment rests on few gradients.

        top = 2 / (1 - b2) - 1        rho = top - 2 t b2^t / (1 - b2^t)
        r² = (rho - 4) (rho - 2) top / ((top - 4) (top - 2) rho)
        update = r m' / (sqrt(v' + eps_root) + eps)  if rho > threshold, else m'

    Liu et al., "On the variance of the adaptive learning rate and beyond", 2020.
    """

    def rectifier(t: Array) -> tuple[Array, Array]:
        rho = _window(t, b2)
        is_ready = rho > threshold
        rho, top = jnp.where(is_ready, rho, 5.0), jnp.where(is_ready, 2 / (1 - b2) - 1, 5.0)
        return is_ready, jnp.sqrt((rho - 4) / (top - 4) * (rho - 2) / (top - 2) * top / rho)

    def rule(g: Array, mu: Array, nu: Array, *, t: Array, scalars: Any) -> tuple[Array, ...]:
        is_ready, r = scalars
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(g), b2)
        mu_hat = nesterov_mean(g, mu, b1, t) if nesterov else debiased(mu, b1, t)
        spread = jnp.where(is_ready, denominator(debiased(nu, b2, t), eps, eps_root), 1)
        return r * mu_hat / spread, mu, nu

    return lift(
        rule,
        ScaleByAdamState,
        yields="direction",
        scalars=rectifier,
        mu=Slot(),
        nu=Slot(squares=True),
    )


@transformation
def radam(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Threshold = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Rectified Adam: `scale_by_radam`, then the learning rate."""
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )
