"""RMSProp, plain and centred."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    Tree,
    average_weight,
    chain,
    denominator,
    epsilons,
    lift,
    moving_average,
    require,
    square,
    transformation,
)
from gradxform.optimizers.descent.sgd import optional_trace
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByRmsState(NamedTuple):
    """The moving average of the squared gradient."""

    nu: Tree


class ScaleByRmsWithCountState(NamedTuple):
    """`ScaleByRmsState` with a step count."""

    count: Array  # type: ignore[assignment]
    nu: Tree


class ScaleByRStdDevState(NamedTuple):
    """The moving averages of the gradient and of its square."""

    mu: Tree
    nu: Tree


class ScaleByRStdDevWithCountState(NamedTuple):
    """`ScaleByRStdDevState` with a step count."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def _rms(
    decay: Scalar, eps: Scalar, start: Any, eps_in_sqrt: bool, debias: bool, centered: bool
) -> GradientTransformation:
    from_first = isinstance(start, str)
    require(
        not (from_first and debias),
        '`initial_scale="first"` leaves no bias to correct: drop `bias_correction`.',
    )

    def scalars(t: Array) -> tuple[Any, Any]:
        memory = jnp.where(t == 1, 0.0, decay) if from_first else decay
        return memory, 1 / average_weight(decay, t) if debias else 1.0

    def rule(g: Array, nu: Array, mu: Any = None, *, scalars: Any) -> tuple[Array, ...]:
        memory, correction = scalars
        nu = moving_average(nu, square(g), memory)
        spread = correction * nu
        if not centered:
            return g / denominator(spread, *epsilons(eps, eps_in_sqrt)), nu
        mu = moving_average(mu, g, decay)
        # Under a steady gradient the difference is rounding noise, and may be negative.
        noise = float(jnp.finfo(nu.dtype).eps) * spread
        variance = jnp.maximum(spread - square(correction * mu), noise)
        return g / denominator(variance, *epsilons(eps, eps_in_sqrt)), nu, mu

    counts = from_first or debias
    slots: dict[str, Any] = {"nu": Slot(0.0 if from_first else start, squares=True, exact=centered)}
    state: type[Any] = ScaleByRmsWithCountState if counts else ScaleByRmsState
    if centered:
        slots["mu"] = Slot(exact=True)  # The variance is a small difference of the two.
        state = ScaleByRStdDevWithCountState if counts else ScaleByRStdDevState
    return lift(rule, state, yields="direction", scalars=scalars, **slots)


@transformation
def scale_by_rms(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative | Literal["first"] = 0.0,
    eps_in_sqrt: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divide the gradient by its moving root mean square.

        s = decay s + (1 - decay) g²
        update = g / (sqrt(s) + eps)

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5, 2012.

    Args:
        decay: The average remembers about `1 / (1 - decay)` steps.
        eps: Added to the root.
        initial_scale: Where `s` starts. With `"first"`, the first update sets `s = g²`.
        eps_in_sqrt: Add `eps` under the root instead.
        bias_correction: Use `s / (1 - decay^t)` in place of `s`.
    """
    return _rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=False)


@transformation
def scale_by_stddev(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative | Literal["first"] = 0.0,
    eps_in_sqrt: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`scale_by_rms` with `s - m²` in place of `s`, where `m` is the gradient's moving average.

    Graves, "Generating sequences with recurrent neural networks", 2013.
    """
    return _rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=True)


@transformation
def rmsprop(
    learning_rate: Rate,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative | Literal["first"] = 0.0,
    eps_in_sqrt: bool = False,
    centered: bool = False,
    momentum: Decay | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """RMSProp: `scale_by_rms` (`scale_by_stddev` if `centered`), the rate, then any momentum."""
    normalise = scale_by_stddev if centered else scale_by_rms
    return chain(
        normalise(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        optional_trace(momentum, nesterov),
    )
