"""Adan."""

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
    bounded,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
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

    def rule(g: Array, m: Array, v: Array, n: Array, last: Array, *, t: Array) -> tuple[Array, ...]:
        change = jnp.where(t == 1, -0.0, g - last)
        m = moving_average(m, g, b1)
        v = moving_average(v, change, b2)
        n = moving_average(n, square(bounded(g + b2 * change)), b3)
        mean = debiased(m, b1, t) + b2 * debiased(v, b2, t)
        return mean / denominator(debiased(n, b3, t), eps, eps_root), m, v, n, g

    return lift(
        rule,
        ScaleByAdanState,
        yields="direction",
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
