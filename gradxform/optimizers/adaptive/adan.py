"""Adan."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import average_weight, moving_average
from gradxform.base.types import Array, GradientTransformation, Mask, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.optimizers.adaptive.adam import Corrections, bounded_square
from gradxform.storage.slots import Slot
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdanState(NamedTuple):
    """The three moving averages, the last gradient and the step count."""

    m: Tree
    v: Tree
    n: Tree
    g: Tree
    t: Array


@transformation
def scale_by_adan(
    b1: Decay = 0.98,
    b2: Decay = 0.92,
    b3: Decay = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
) -> GradientTransformation:
    """Adam on a gradient that is extrapolated by its last change `d`, which is zero at first.

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) d
        n = b3 n + (1 - b3) (g + b2 d)²
        update = (m' + b2 v') / (sqrt(n' + eps_root) + eps)

    A prime marks a bias-corrected average. The paper's betas are one minus these decays.

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models",
    2022.
    """

    def scalars(t: Array) -> tuple[Any, ...]:
        v_weight = b2 * jnp.sqrt(average_weight(b3, t)) / average_weight(b2, t)
        return Corrections.at(t, b1, b3, eps, eps_root), v_weight, t == 1

    def rule(
        g: Array, m: Array, v: Array, n: Array, last: Array, *, scalars: Any
    ) -> tuple[Array, ...]:
        corrections, v_weight, is_first = scalars
        change = jnp.where(is_first, 0, g - last)
        m = moving_average(m, g, b1)
        v = moving_average(v, change, b2)
        n = moving_average(n, bounded_square(g + b2 * change), b3)
        return (corrections.mean(g, m) + v_weight * v) / corrections.spread(n), m, v, n, g

    return lift(
        rule,
        ScaleByAdanState,
        scalars=scalars,
        counter="t",
        m=Slot(),
        v=Slot(),
        n=Slot(squares=True),
        g=Slot(exact=True),
    )


@transformation
def adan(
    learning_rate: Rate,
    b1: Decay = 0.98,
    b2: Decay = 0.92,
    b3: Decay = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """Adan: `scale_by_adan`, decoupled weight decay as in `adamw`, then the learning rate."""
    return chain(
        scale_by_adan(b1, b2, b3, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
