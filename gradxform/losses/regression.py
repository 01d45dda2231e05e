"""Losses of the error `e = predictions - targets`, entry by entry. Targets default to zero."""

import math

import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import Refusal, require
from gradxform.base.types import Array, Scalar
from gradxform.losses.inputs import elementwise, like


def _error(predictions: ArrayLike, targets: ArrayLike | None) -> Array:
    x, y = elementwise(predictions, 0.0 if targets is None else targets, "targets")
    return x - y


def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`e²`. The targets are one number, or have the shape of the predictions."""
    if targets is not None and jnp.shape(targets) not in ((), jnp.shape(predictions)):
        raise Refusal(
            f"`targets` has shape {jnp.shape(targets)}, but `predictions` has "
            f"{jnp.shape(predictions)}. Squeeze or broadcast one of them first."
        )
    return _error(predictions, targets) ** 2


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`e² / 2`."""
    return 0.5 * squared_error(predictions, targets)


def huber_loss(
    predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: Scalar = 1.0
) -> Array:
    """`e² / 2` up to `|e| = delta`, and `delta (|e| - delta / 2)` beyond.

    Huber, "Robust estimation of a location parameter", 1964.
    """
    require(delta >= 0, "`delta` must be >= 0.")
    error = _error(predictions, targets)
    delta = like(delta, error)
    # The derivative of `clip` multiplies by a mask, which makes NaN of an infinite error.
    slope = jnp.where(error > delta, delta, jnp.where(error < -delta, -delta, error))
    return slope * (error - 0.5 * slope)


def log_cosh(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`log cosh e`: about `e² / 2` near zero, and `|e| - log 2` far from it."""
    error = _error(predictions, targets)
    size = jnp.abs(error)
    # The first form would overflow far from zero, and the second would cancel near it.
    near = jnp.log1p(2 * jnp.sinh(jnp.where(size < 1, error, 0) / 2) ** 2)
    far = size + jnp.log1p(jnp.exp(-2 * size)) - math.log(2)
    return jnp.where(size < 1, near, far)
