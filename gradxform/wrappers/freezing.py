"""Leaving some parameters as they are."""

from typing import Any

import jax

from gradxform.base.labels import resolve_mask
from gradxform.base.numerics import filled_like
from gradxform.base.types import AnyTransformation, GradientTransformation, Mask, Tree
from gradxform.core.lift import lift
from gradxform.core.pair import stage, transformation
from gradxform.core.roles import trained_paths
from gradxform.wrappers.masks import masked, partition


@transformation
def set_to_zero() -> GradientTransformation:
    """Replace the updates by zeros. To keep later stages from moving the leaves, use `freeze`."""
    return lift(filled_like, yields="zero")


@transformation
def _frozen() -> GradientTransformation:
    return stage(set_to_zero()).declaring(frozen=lambda params: set(trained_paths(params)))


@transformation
def freeze(mask: Mask) -> GradientTransformation:
    """Keep the leaves where `mask` is true as they are, wherever in a chain it stands."""
    return masked(_frozen(), mask)


@transformation
def selective_transform(
    optimizer: AnyTransformation, *, freeze_mask: Mask
) -> GradientTransformation:
    """Train the leaves where `freeze_mask` is false. The others stay, and take no state."""

    def labels(params: Tree) -> Any:
        mask = resolve_mask(freeze_mask, params, "freeze_mask")
        return jax.tree.map(lambda is_frozen: "freeze" if is_frozen else "train", mask)

    return partition({"train": optimizer, "freeze": _frozen()}, labels)
