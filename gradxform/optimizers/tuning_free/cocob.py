"""Training by coin betting."""

from typing import NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Slot,
    Tree,
    bounded,
    chain,
    largest_float,
    lift,
    magnitude,
    quotient,
    real_product,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class COCOBState(NamedTuple):
    """`p₀`, `θ`, `L`, `G` and `R` of `scale_by_cocob`."""

    init_particles: Tree
    cumulative_gradients: Tree
    scale: Tree
    subgradients: Tree
    reward: Tree


@transformation
def scale_by_cocob(alpha: Positive = 100.0, eps: NonNegative = 1e-8) -> GradientTransformation:
    """Let each entry bet on its next step. It takes *negative* gradients, and comes last.

        L = max(L, |g|)      G += |g|      θ += g      R = max(R + (p - p₀) g, 0)
        p = p₀ + θ (L + R) / (L max(G + L, alpha L))

    Orabona and Tommasi, "Training deep networks without learning rates through coin betting",
    2017, algorithm 2.

    Args:
        alpha: The first steps have a size of about `1 / alpha`.
        eps: The first `L`.
    """

    def rule(
        g: Array, net: Array, origin: Array, peak: Array, gross: Array, won: Array, *, param: Array
    ) -> tuple[Array, ...]:
        peak, gross, net = jnp.maximum(peak, magnitude(g)), gross + magnitude(g), net + g
        limit = largest_float(won) / 4
        won, gain = jnp.minimum(won, 2 * limit), bounded(real_product(g, param - origin), limit)
        won = won + jnp.maximum(gain, -won)  # Not `max(won + gain, 0)`, which XLA would copy.
        bet = quotient(net, jnp.maximum(gross + peak, alpha * peak)) * (1 + quotient(won, peak))
        return origin - param + bet, net, origin, peak, gross, won

    tx = lift(
        rule,
        COCOBState,
        cumulative_gradients=Slot(exact=True),
        init_particles=Slot(jnp.copy),
        scale=Slot(eps, squares=True, exact=True),
        subgradients=Slot(squares=True, exact=True),
        reward=Slot(squares=True, exact=True),
    )
    return tx.declaring(yields="step")  # The learning rate before it keeps the count for rounding.


@transformation
def cocob(
    learning_rate: Rate = 1.0,
    alpha: Positive = 100.0,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """COCOB: an L2 penalty, the learning rate, then `scale_by_cocob`.

    The learning rate only weights gradients against each other, so a constant one has no effect.
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
        scale_by_cocob(alpha, eps),
    )
