"""AMSGrad."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    NonNegative,
    Rate,
    Slot,
    Tree,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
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

    def rule(g: Array, mu: Array, nu: Array, nu_max: Array, *, t: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(g), b2)
        mu_hat = debiased(mu, b1, t) if bias_correction_mu else mu
        nu_max = jnp.maximum(nu_max, debiased(nu, b2, t) if bias_correction_nu else nu)
        return mu_hat / denominator(nu_max, eps, eps_root), mu, nu, nu_max

    squares = Slot(squares=True)
    return lift(
        rule,
        ScaleByAmsgradState,
        yields="direction",
        mu=Slot(dtype=mu_dtype),
        nu=squares,
        nu_max=squares,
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
