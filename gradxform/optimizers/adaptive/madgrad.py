"""MADGRAD."""

from typing import NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    NonNegative,
    Rate,
    Slot,
    Tree,
    bounded,
    bounded_sum,
    chain,
    largest_float,
    lift,
    own_state,
    quotient,
    square,
    transformation,
    value_at,
)
from gradxform.transforms.weight_decay import add_decayed_weights


class MadgradState(NamedTuple):
    """The step count, and `v`, `s` and `p₀` of `scale_by_madgrad`."""

    count: Array  # type: ignore[assignment]
    grad_sum_sq: Tree
    s: Tree
    x0: Tree


def _cube_root(x: Array) -> Array:
    """`cbrt` to a few parts in a million, but vectorised, and with a finite derivative at zero."""
    return jnp.where(x == -0.0, -0.0, jnp.exp(jnp.log(jnp.where(x == -0.0, 1, x)) / 3))


@transformation
def scale_by_madgrad(
    learning_rate: Rate, momentum: Decay = 0.9, eps: NonNegative = 1e-6
) -> GradientTransformation:
    """Move toward a point set by weighted sums of all gradients. It needs no further stage.

        s += lr sqrt(t) g          v += lr sqrt(t) g²
        z = p₀ - s / (cbrt(v) + eps)
        p = momentum p + (1 - momentum) z

    Defazio and Jelassi, "Adaptivity without compromise: a momentumized, adaptive, dual averaged
    gradient method for stochastic optimization", 2021.
    """

    def rule(
        g: Array, v: Array, s: Array, origin: Array, *, param: Array, scalars: Array
    ) -> tuple[Array, ...]:
        v = bounded_sum(v, bounded(scalars * square(g), largest_float(v) / 2))
        s = bounded_sum(s, scalars * g)
        pull = quotient(s, _cube_root(v) + eps)
        return (1 - momentum) * (origin - pull - param), v, s, origin

    tx = lift(
        rule,
        MadgradState,
        scalars=lambda t: value_at(learning_rate, t - 1) * jnp.sqrt(t.astype(float)),
        yields="step",
        grad_sum_sq=Slot(squares=True, exact=True),
        s=Slot(exact=True),
        x0=Slot(jnp.copy),
    )
    return tx.declaring(rate=lambda state: value_at(learning_rate, own_state(state).count))


@transformation
def madgrad(
    learning_rate: Rate, momentum: Decay = 0.9, weight_decay: Rate = 0.0, eps: NonNegative = 1e-6
) -> GradientTransformation:
    """MADGRAD: an L2 penalty, then `scale_by_madgrad`."""
    return chain(add_decayed_weights(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))
