"""Weight decay."""

from typing import NamedTuple

from gradxform.base.checks import FiniteOrSchedule
from gradxform.base.numerics import is_zero
from gradxform.base.types import Array, EmptyState, GradientTransformation, Mask
from gradxform.core.chain import identity
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.wrappers.masks import masked_rule


class WeightDecaySchedule(NamedTuple):
    """The number of updates made, for a scheduled weight decay."""

    count: Array  # type: ignore[assignment]


@transformation
def add_decayed_weights(
    weight_decay: FiniteOrSchedule = 0.0, mask: Mask = None
) -> GradientTransformation:
    """Add `weight_decay * p` to the updates.

    Before an adaptive rule this is an L2 penalty; after it, decoupled weight decay.

    Args:
        weight_decay: A number or a schedule. After the learning rate, it must be negative.
        mask: Which leaves decay, as in `masked`. By default, all.
    """
    if mask is not None:
        return masked_rule(add_decayed_weights(weight_decay), mask)
    if is_zero(weight_decay):
        return identity()
    return lift(
        lambda g, *, param, scalars: g + scalars * param,
        WeightDecaySchedule if callable(weight_decay) else EmptyState,
        scalars=lambda t: weight_decay(t - 1) if callable(weight_decay) else weight_decay,
    )
