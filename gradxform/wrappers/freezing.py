"""Leaving some parameters as they are."""

from typing import Any

import jax

from gradxform.base.labels import resolve_mask
from gradxform.base.types import GradientTransformation, Mask, Tree
from gradxform.core.pair import transformation
from gradxform.transforms.constraining import set_to_zero
from gradxform.wrappers.masks import masked, partition


@transformation
def freeze(mask: Mask) -> GradientTransformation:
    """Zero the updates where `mask` is true. Put it last: a later weight decay would move them."""
    return masked(set_to_zero(), mask)


@transformation
def selective_transform(
    optimizer: GradientTransformation, *, freeze_mask: Mask
) -> GradientTransformation:
    """Train the leaves where `freeze_mask` is false. The others stay, and take no state."""

    def labels(params: Tree) -> Any:
        mask = resolve_mask(freeze_mask, params, "freeze_mask")
        return jax.tree.map(lambda is_frozen: "freeze" if is_frozen else "train", mask)

    return partition({"train": optimizer, "freeze": set_to_zero()}, labels)
