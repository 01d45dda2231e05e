"""NovoGrad."""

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
    denominator,
    filled_like,
    is_zero,
    lift,
    moving_average,
    summed,
    transformation,
    value_at,
    with_squared_norm,
)
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByNovogradState(NamedTuple):
    """The step count, the velocity, and one average of the squared norm per leaf."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


@transformation
def scale_by_novograd(
    b1: Decay = 0.9,
    b2: Decay = 0.25,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    weight_decay: Rate = 0.0,
    mu_dtype: Any = None,
) -> GradientTransformation:
    """Momentum on gradients that are normalised leaf by leaf.

        v = b2 v + (1 - b2) ‖g‖², or ‖g‖² at the first step
        update = m = b1 m + g / (sqrt(v + eps_root) + eps) + weight_decay p

    Ginsburg et al., "Stochastic gradient methods with layer-wise adaptive moments for training of
    deep networks", 2019.
    """

    def rule(g: Array, mu: Array, nu: Array, *, param: Array, scalars: Any) -> tuple[Array, ...]:
        is_first, decay = scalars
        g, power = with_squared_norm(g)
        nu = jnp.where(is_first, power, moving_average(nu, power, b2))
        step = g * (1 / denominator(nu, eps, eps_root))
        mu = b1 * mu + (step if is_zero(weight_decay) else step + decay * param)
        return mu, mu, nu

    return lift(
        rule,
        ScaleByNovogradState,
        yields="direction",
        scalars=lambda t: (t == 1, value_at(weight_decay, t - 1)),
        mu=Slot(dtype=mu_dtype),
        nu=Slot(lambda param: summed(filled_like(param.real)), squares=True),
    )


@transformation
def novograd(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.25,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: Rate = 0.0,
) -> GradientTransformation:
    """NovoGrad: `scale_by_novograd`, then the learning rate."""
    return chain(
        scale_by_novograd(b1, b2, eps, eps_root, weight_decay),
        scale_by_learning_rate(learning_rate),
    )
