"""AdaDelta."""

from typing import NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Slot,
    Tree,
    chain,
    denominator,
    lift,
    moving_average,
    safe_sqrt,
    square,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdaDeltaState(NamedTuple):
    """The moving averages of the squared gradient and of the squared step."""

    e_g: Tree
    e_x: Tree


@transformation
def scale_by_adadelta(rho: Decay = 0.9, eps: NonNegative = 1e-6) -> GradientTransformation:
    """Scale the gradient by the ratio of recent steps' size to recent gradients' size.

        a = rho a + (1 - rho) g²
        update = d = g sqrt((b + eps) / (a + eps))
        b = rho b + (1 - rho) d²

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.
    """

    def rule(g: Array, a: Array, b: Array) -> tuple[Array, ...]:
        floor = eps + float(jnp.finfo(a.dtype).tiny)
        a = moving_average(a, square(g), rho)
        b = moving_average(b, square(g) / (a + floor) * (b + eps), rho)
        # The same `d`, from the new `b`: the old one can then be overwritten in place.
        spread = denominator(moving_average(a + floor, square(g), rho))
        return g / spread * safe_sqrt(b + rho * eps), a, b

    return lift(
        rule,
        ScaleByAdaDeltaState,
        yields="direction",
        e_g=Slot(squares=True),
        e_x=Slot(squares=True),
    )


@transformation
def adadelta(
    learning_rate: Rate = 1.0,
    rho: Decay = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
) -> GradientTransformation:
    """AdaDelta: an L2 penalty, `scale_by_adadelta`, then the learning rate."""
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    )
