"""MADGRAD."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import bounded, bounded_sum, square, value_at
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.optimizers import joint
from gradxform.storage.slots import Slot
from gradxform.transforms.weight_decay import add_decayed_weights


class MadgradState(NamedTuple):
    """The step count, and `v`, `s` and `p₀` of `scale_by_madgrad`."""

    count: Array  # type: ignore[assignment]
    grad_sum_sq: Tree
    s: Tree
    x0: Tree


def _cube_root(x: Array) -> Array:
    """`cbrt` to a few parts in a million, but vectorised, and with a finite derivative at zero."""
    return jnp.where(x == 0, 0, jnp.exp(jnp.log(jnp.where(x == 0, 1, x)) / 3))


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
        v = bounded_sum(v, bounded(scalars * square(g), float(jnp.finfo(v.dtype).max) / 2))
        s = bounded_sum(s, scalars * g)
        pull = joint.quotient(s, _cube_root(v) + eps)
        return (1 - momentum) * (param - origin + pull), v, s, origin

    inner = lift(
        rule,
        MadgradState,
        scalars=lambda t: value_at(learning_rate, t - 1) * jnp.sqrt(t.astype(float)),
        grad_sum_sq=Slot(squares=True, exact=True),
        s=Slot(exact=True),
        x0=joint.ORIGIN,
    )

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        return inner.update(updates, state, params)

    return joint.descending(inner.init, update, MadgradState)


@transformation
def madgrad(
    learning_rate: Rate, momentum: Decay = 0.9, weight_decay: Rate = 0.0, eps: NonNegative = 1e-6
) -> GradientTransformation:
    """MADGRAD: an L2 penalty, then `scale_by_madgrad`."""
    return chain(add_decayed_weights(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))
