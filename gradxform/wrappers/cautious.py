"""Leaving out the entries of a step that pull the wrong way."""

from typing import Any

import jax.numpy as jnp

from gradxform.base.checks import Positive
from gradxform.base.numerics import agreement, widen
from gradxform.base.stacks import layer_axes, over_layers
from gradxform.base.trees import Leaves, is_trained
from gradxform.base.types import AnyTransformation, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import mean


@transformation
def cautious(
    inner: AnyTransformation, min_share: Positive = 1e-3, *, is_direction: bool = False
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

    def guarded(g: Any, u: Any, param: Any, axes: tuple[int, ...]) -> Any:
        return over_layers(agreeing, axes)(g, u) if is_trained(g, param) else u

    def agreeing(g: Any, u: Any) -> Any:
        u, sign = widen(u), agreement(widen(u), widen(g))
        keep = (sign > 0 if is_direction else sign < 0).astype(u.real.dtype)
        return u * keep / jnp.maximum(mean(keep), min_share)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        steps, state = inner.update(updates, state, params, **extra)
        leaves = Leaves(updates)
        columns = leaves.align(steps, "the inner updates"), leaves.align_params(params)
        return leaves.rebuild(map(guarded, leaves.values, *columns, layer_axes(updates))), state

    return inner.wrapped(inner.init, update)
