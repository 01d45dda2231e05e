"""AdaGrad."""

from typing import NamedTuple

from gradxform.extend import (
    Array,
    GradientTransformation,
    NonNegative,
    Rate,
    Slot,
    Tree,
    bounded_sum,
    chain,
    denominator,
    epsilons,
    lift,
    square,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByRssState(NamedTuple):
    """The sum of squared gradients."""

    sum_of_squares: Tree


class ScaleByRssWithCountState(NamedTuple):
    """The sum of squared gradients, and how many there were."""

    count: Array  # type: ignore[assignment]
    sum_of_squares: Tree


@transformation
def accumulate_squares(
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-8,
    *,
    eps_in_sqrt: bool = False,
    average: bool = False,
) -> GradientTransformation:
    """Divide the gradient by the root of the sum of all its squares so far.

        G += g²
        update = g / (sqrt(G) + eps)

    Duchi, Hazan and Singer, "Adaptive subgradient methods for online learning and stochastic
    optimization", 2011.

    Args:
        initial_accumulator_value: Where `G` starts.
        eps: Added to the root.
        eps_in_sqrt: Add `eps` under the root instead.
        average: Use `G / t` in place of `G`: a root mean square.
    """

    def rule(g: Array, total: Array, *, scalars: Array) -> tuple[Array, Array]:
        total = bounded_sum(total, square(g))
        return g / denominator(scalars * total, *epsilons(eps, eps_in_sqrt)), total

    return lift(
        rule,
        ScaleByRssWithCountState if average else ScaleByRssState,
        yields="direction",
        scalars=lambda t: 1 / t.astype(float) if average else 1.0,
        sum_of_squares=Slot(initial_accumulator_value, squares=True),
    )


@transformation
def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-8,
    *,
    eps_in_sqrt: bool = False,
) -> GradientTransformation:
    """AdaGrad: `accumulate_squares`, then the learning rate."""
    return chain(
        accumulate_squares(initial_accumulator_value, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
    )
