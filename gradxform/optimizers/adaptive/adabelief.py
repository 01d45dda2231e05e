"""AdaBelief."""

from typing import Any, NamedTuple

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import moving_average
from gradxform.base.types import Array, GradientTransformation, Mask, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.optimizers.adaptive.adam import Corrections, bounded_square
from gradxform.storage.slots import Slot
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

    def rule(g: Array, mu: Array, nu: Array, *, scalars: Any) -> tuple[Array, ...]:
        corrections, floor = scalars
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, bounded_square(g - mu) + floor, b2)
        return corrections.step(g, mu, nu), mu, nu

    return lift(
        rule,
        ScaleByBeliefState,
        scalars=lambda t: (Corrections.at(t, b1, b2, eps, 0.0, nesterov), eps_root / (1 - b2)),
        mu=Slot(),
        nu=Slot(squares=True),
    )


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
