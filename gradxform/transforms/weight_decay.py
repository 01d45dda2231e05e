"""Weight decay."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import FiniteOrSchedule, Rate
from gradxform.base.numerics import agreement, is_zero
from gradxform.base.types import Array, GradientTransformation, Mask, Scalar
from gradxform.core.chain import identity
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.core.traits import Stage
from gradxform.wrappers.masks import masked, masked_rule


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
    return _decaying(lambda g, *, param, scalars: g + scalars * param, weight_decay)


@transformation
def add_cautious_weight_decay(
    weight_decay: Rate = 0.0, mask: Mask = None
) -> GradientTransformation:
    """`add_decayed_weights`, only where the step already takes the parameter toward zero.

        update = u + weight_decay p        where u p >= 0

    Put it after a stage such as `scale_by_adam`, and before the learning rate.

    Chen et al., "Cautious weight decay", 2025.
    """
    if mask is not None:
        return masked(add_cautious_weight_decay(weight_decay), mask)

    def rule(u: Array, *, param: Array, scalars: Scalar) -> Array:
        return u + jnp.where(agreement(u, param) >= 0, scalars * param, 0)

    return _decaying(rule, weight_decay)


def _decaying(rule: Callable[..., Array], weight_decay: FiniteOrSchedule) -> Stage:
    """A rule whose `scalars` are this step's weight decay."""
    if not callable(weight_decay):
        return lift(rule, scalars=lambda t: weight_decay, yields="gradient")
    return lift(rule, WeightDecaySchedule, scalars=lambda t: weight_decay(t - 1), yields="gradient")
