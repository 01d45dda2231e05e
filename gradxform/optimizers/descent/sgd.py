"""Gradient descent and momentum."""

from typing import Any, NamedTuple

from gradxform.extend import (
    Array,
    Decay,
    Fraction,
    GradientTransformation,
    Rate,
    Slot,
    Tree,
    bounded_sum,
    chain,
    identity,
    lift,
    require,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate


class TraceState(NamedTuple):
    """The velocity."""

    trace: Tree


@transformation
def trace(
    decay: Fraction, nesterov: bool = False, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Keep a decaying sum of the updates, `v = decay v + g`, and return it.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    Args:
        decay: How much of the velocity survives a step.
        nesterov: Return `decay v + g`, which looks one step ahead.
        accumulator_dtype: How to store the velocity; by default, in at least float32.
    """

    def rule(g: Array, velocity: Array) -> tuple[Array, Array]:
        velocity = bounded_sum(decay * velocity, g)
        return decay * velocity + g if nesterov else velocity, velocity

    return lift(rule, TraceState, yields="average", trace=Slot(dtype=accumulator_dtype))


def optional_trace(
    momentum: Decay | None, nesterov: bool, accumulator_dtype: Any = None
) -> GradientTransformation:
    """The momentum stage of an optimizer whose `momentum` may be `None`."""
    if momentum is None:
        require(not nesterov, "`nesterov=True` needs a momentum, such as `momentum=0.9`.")
        return identity()
    return trace(momentum, nesterov, accumulator_dtype)


@transformation
def sgd(
    learning_rate: Rate,
    momentum: Decay | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> GradientTransformation:
    """Gradient descent, `p -= lr g`; with `momentum`, `v = momentum v + g` and `p -= lr v`."""
    return chain(
        optional_trace(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate)
    )


@transformation
def momentum(
    learning_rate: Rate, decay: Decay = 0.9, nesterov: bool = False
) -> GradientTransformation:
    """Classical momentum, with the rate inside the velocity: `v = decay v - lr g`, `p += v`.

    It equals `sgd(learning_rate, decay)` only while the rate is constant.

    Polyak, "Some methods of speeding up the convergence of iteration methods", 1964.
    """
    return chain(scale_by_learning_rate(learning_rate), trace(decay, nesterov))
