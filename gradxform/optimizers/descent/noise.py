"""Gradient noise."""

from typing import Any, NamedTuple

import jax

from gradxform.extend import (
    Array,
    GradientTransformation,
    NonNegative,
    Rate,
    chain,
    lift,
    require_key,
    safe_sqrt,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate


class AddNoiseState(NamedTuple):
    """The step count, and the next random key as `jax.random.key_data`, which any format saves."""

    count: Array  # type: ignore[assignment]
    rng_key: Array


@transformation
def add_noise(
    eta: NonNegative, gamma: NonNegative, key: Array | int | None = None
) -> GradientTransformation:
    """Add Gaussian noise of variance `eta / t^gamma`, where `t` is 1 at the first update.

    `key` is a random key or an integer seed; by default, 0.

    Neelakantan et al., "Adding gradient noise improves learning for very deep networks", 2015.
    """
    seed: Any = 0 if key is None else key
    require_key(seed, "key")

    def rule(g: Array, *, key: Array, scalars: Array) -> Array:
        return g + scalars * jax.random.normal(key, g.shape, g.dtype)

    def deviation(t: Array) -> Array:
        return safe_sqrt(eta / t.astype(float) ** gamma)

    return lift(rule, AddNoiseState, scalars=deviation, seed=seed, yields="gradient")


@transformation
def noisy_sgd(
    learning_rate: Rate,
    eta: NonNegative = 0.01,
    gamma: NonNegative = 0.55,
    key: Array | int | None = None,
) -> GradientTransformation:
    """Gradient descent with annealed noise: `add_noise`, then the learning rate."""
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))
