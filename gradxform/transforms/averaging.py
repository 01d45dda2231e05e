"""Averages over the steps."""

from typing import Any, NamedTuple

from gradxform.base.checks import Fraction, require
from gradxform.base.numerics import debiased, moving_average
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.storage.slots import Slot


class EmaState(NamedTuple):
    """The step count and the moving average, without bias correction."""

    count: Array  # type: ignore[assignment]
    ema: Tree


@transformation
def ema(
    decay: Fraction, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Keep an exponential moving average of the updates, `m = decay m + (1 - decay) g`.

    Args:
        decay: The average remembers about `1 / (1 - decay)` steps.
        debias: Return `m / (1 - decay^t)`, which makes up for starting at zero, instead of `m`.
        accumulator_dtype: How to store the average; by default, in at least float32.
    """
    require(not debias or decay < 1, "with `debias`, `decay` must be under 1.")

    def rule(g: Array, ema: Array, *, t: Array) -> tuple[Array, Array]:
        ema = moving_average(ema, g, decay)
        return debiased(ema, decay, t) if debias else ema, ema

    return lift(rule, EmaState, yields="average", ema=Slot(dtype=accumulator_dtype))
