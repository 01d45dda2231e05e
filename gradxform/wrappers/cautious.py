"""Leaving out the entries of a step, or of weight decay, that pull the wrong way."""

from typing import Any

import jax.numpy as jnp

from gradxform.base.checks import Positive, Rate
from gradxform.base.numerics import widen
from gradxform.base.trees import Leaves, is_trained
from gradxform.base.types import Array, EmptyState, GradientTransformation, Mask, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import mean
from gradxform.core.rule import lift
from gradxform.transforms.weight_decay import WeightDecaySchedule
from gradxform.wrappers.masks import masked


def _agreement(a: Array, b: Array) -> Array:
    """Has the sign of `a b`, which itself might underflow."""
    return (jnp.sign(a).conj() * jnp.sign(b)).real


@transformation
def cautious(
    inner: GradientTransformation, min_share: Positive = 1e-3, *, is_direction: bool = False
) -> GradientTransformation:
    """Keep only the entries of `inner`'s step that descend along the current gradient.

        keep = u g < 0
        update = keep u / max(mean(keep), min_share)        with the mean over each leaf

    The paper leaves weight decay unmasked, which for AdamW is
    `chain(cautious(scale_by_adam(), is_direction=True), add_decayed_weights(...),
    scale_by_learning_rate(...))`.

    Liang et al., "Cautious optimizers: improving training with one line of code", 2024.

    Args:
        inner: An optimizer. Its state is the whole state.
        min_share: Limits how much the kept entries are enlarged.
        is_direction: Whether `inner` is a stage such as `scale_by_adam`, whose result points along
            the gradient and is negated later.
    """
    inner = stage(inner)

    def guarded(g: Any, u: Any, param: Any) -> Any:
        if not is_trained(g, param):
            return u
        u, agreement = widen(u), _agreement(widen(u), widen(g))
        keep = (agreement > 0 if is_direction else agreement < 0).astype(u.real.dtype)
        return u * keep / jnp.maximum(mean(keep), min_share)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        steps, state = inner.update(updates, state, params, **extra)
        leaves = Leaves(updates)
        columns = leaves.align(steps, "the inner updates"), leaves.align_params(params)
        return leaves.rebuild(map(guarded, leaves.values, *columns)), state

    return GradientTransformation(inner.init, update)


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
    return lift(
        lambda u, *, param, scalars: u + jnp.where(_agreement(u, param) >= 0, scalars * param, 0),
        WeightDecaySchedule if callable(weight_decay) else EmptyState,
        scalars=lambda t: weight_decay(t - 1) if callable(weight_decay) else weight_decay,
    )
