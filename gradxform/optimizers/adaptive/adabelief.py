"""AdaBelief."""

from typing import NamedTuple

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
from gradxform.optimizers.adaptive.adam import nesterov_mean
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByBeliefState(NamedTuple):
    """The step count, and the moving averages of the gradient and of its squared surprise."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


@transformation
def scale_by_belief(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """`scale_by_adam`, dividing by how far the gradient strays from its average.

        v = b2 v + (1 - b2) (g - m)² + eps_root
        update = m' / (sqrt(v') + eps)

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients",
    2020.
    """

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(bounded(g - mu)) + eps_root / (1 - b2), b2)
        mu_hat = nesterov_mean(g, mu, b1, t) if nesterov else debiased(mu, b1, t)
        return mu_hat / denominator(debiased(nu, b2, t), eps), mu, nu

    return lift(rule, ScaleByBeliefState, yields="direction", mu=Slot(), nu=Slot(squares=True))


@transformation
def adabelief(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: Rate | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """AdaBelief: `scale_by_belief`, any decoupled weight decay, then the learning rate."""
    stages = [scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov)]
    if weight_decay is not None:
        stages.append(add_decayed_weights(weight_decay, weight_decay_mask))
    return chain(*stages, scale_by_learning_rate(learning_rate))
