"""AMSGrad."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import average_weight, denominator, moving_average, square
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.storage.slots import Slot
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByAmsgradState(NamedTuple):
    """Adam's state, and the largest second moment so far."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    nu_max: Tree


@transformation
def scale_by_amsgrad(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """`scale_by_adam` with a denominator that never shrinks.

        w = max(w, v')
        update = m' / (sqrt(w + eps_root) + eps)

    The paper corrects neither moment's bias: turn both corrections off to follow it.

    Reddi, Kale and Kumar, "On the convergence of Adam and beyond", 2018.
    """

    def scalars(t: Array) -> tuple[Scalar, Scalar]:
        return (
            1 / average_weight(b1, t) if bias_correction_mu else 1.0,
            1 / average_weight(b2, t) if bias_correction_nu else 1.0,
        )

    def rule(g: Array, mu: Array, nu: Array, peak: Array, *, scalars: Any) -> tuple[Array, ...]:
        mu_correction, nu_correction = scalars
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(g), b2)
        peak = jnp.maximum(peak, nu_correction * nu)
        return mu_correction * mu / denominator(peak, eps, eps_root), mu, nu, peak

    return lift(
        rule,
        ScaleByAmsgradState,
        scalars=scalars,
        mu=Slot(dtype=mu_dtype),
        nu=Slot(squares=True),
        nu_max=Slot(squares=True),
    )


@transformation
def amsgrad(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> GradientTransformation:
    """AMSGrad: `scale_by_amsgrad`, then the learning rate."""
    return chain(
        scale_by_amsgrad(b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu),
        scale_by_learning_rate(learning_rate),
    )
