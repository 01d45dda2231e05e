"""Lion."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    Fraction,
    GradientTransformation,
    Mask,
    Positive,
    Rate,
    Slot,
    Tree,
    chain,
    lift,
    moving_average,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByLionState(NamedTuple):
    """The step count and the gradient's moving average."""

    count: Array  # type: ignore[assignment]
    mu: Tree


@transformation
def scale_by_lion(
    b1: Fraction = 0.9,
    b2: Decay = 0.99,
    mu_dtype: Any = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: Positive = 1.0,
) -> GradientTransformation:
    """Take the sign of a mix of the gradient and its moving average.

        c = b1 m + (1 - b1) g
        m = b2 m + (1 - b2) g
        update = sign(c)

    Chen et al., "Symbolic discovery of optimization algorithms", 2023.

    Args:
        b1: The average's share of the mix.
        b2: Decay of the average.
        mu_dtype: How to store the average; by default, in at least float32.
        mode: `"smooth"` returns `tanh(smooth_beta c)`, and `"refined"` returns `c` clipped to one.
        smooth_beta: The slope at zero of the smooth mode.
    """

    def direction(c: Array) -> Array:
        if mode == "hard":
            return jnp.sign(c)
        if mode == "refined":
            return jnp.where(jnp.abs(c) < 1, c, jnp.sign(c))
        if jnp.iscomplexobj(c):  # The complex `tanh` has poles.
            return jnp.sign(c) * jnp.tanh(smooth_beta * jnp.abs(c))
        return jnp.tanh(smooth_beta * c)

    def rule(g: Array, old: Array) -> tuple[Array, Array]:
        mu = moving_average(old, g, b2)
        if isinstance(b2, float) and b2 >= 0.9:
            # The same `c`, from the new average: the old one can then be overwritten in place.
            return direction(g + b1 / b2 * (mu - g)), mu
        return direction(moving_average(old, g, b1)), mu

    return lift(rule, ScaleByLionState, yields="direction", mu=Slot(dtype=mu_dtype))


@transformation
def lion(
    learning_rate: Rate,
    b1: Fraction = 0.9,
    b2: Decay = 0.99,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-3,
    mask: Mask = None,
) -> GradientTransformation:
    """Lion: `scale_by_lion`, decoupled weight decay as in `adamw`, then the learning rate."""
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
