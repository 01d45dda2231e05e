"""Masks and labels: trees, prefixes of trees, or functions of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.trees import differences, gradient_point, is_leaf, structure_of
from gradxform.base.types import Mask, Tree


def _is_nnx_variable(node: Any) -> bool:
    return hasattr(type(node), "get_metadata")


def unboxed(tree: Tree) -> Tree:
    """`tree` without Flax NNX's boxes, which `init` is given and `update` is not."""
    return jax.tree.map(
        lambda node: next(iter(jax.tree.leaves(node)), None) if _is_nnx_variable(node) else node,
        tree,
        is_leaf=_is_nnx_variable,
    )


def resolve_labels(labels: Mask, tree: Tree, name: str, allowed: Any) -> Tree:
    """The argument `name` as a prefix of `tree`, each of its leaves one of `allowed`."""
    # An Equinox model is callable, and so is a tree of labels in its shape.
    if callable(labels) and type(labels) is not type(tree):
        labels = labels(unboxed(tree))
    labels = unboxed(labels)

    def checked(path: Any, label: Any) -> Any:
        where = f"`{name}{jax.tree_util.keystr(path)}`"
        if isinstance(label, jax.core.Tracer) or np.ndim(label):
            raise Refusal(
                f"{where} must be one plain Python value, not an array: decide it from the "
                "leaf's path, shape or dtype."
            )
        label = label.item() if hasattr(label, "item") else label
        if label not in allowed:
            raise Refusal(f"{where} is {label!r}, but must be one of {list(allowed)}.")
        return label

    return jax.tree.map_with_path(checked, labels)


def resolve_mask(mask: Mask, tree: Tree, name: str = "mask") -> Tree:
    """The argument `name` as a prefix of `tree` with boolean leaves."""
    return jax.tree.map(bool, resolve_labels(mask, tree, name, (True, False)))


def map_labelled(function: Callable[..., Any], labels: Tree, *trees: Tree) -> Tree:
    """Map over each label, `None` included, and the subtrees under it."""
    structure = structure_of(labels, is_leaf)
    try:
        rows = [structure.flatten_up_to(tree) for tree in (labels, *trees)]
    except (ValueError, TypeError):
        found = differences(labels, "the mask", trees[0], "the tree")
        raise Refusal(
            f"the mask or labels do not fit: {found}. "
            "Give them the parameters' structure, or a prefix."
        ) from None
    return structure.unflatten(map(function, *rows))


def require_label(label: Any, updates: Tree) -> None:
    """Refuse `None` as the label of leaves that have gradients."""
    if label is None and jax.tree.leaves(updates):
        raise Refusal("the mask or labels hold `None` for a leaf with a gradient. Give it a value.")


def leaf_mask(mask: Mask, updates: Tree, params: Tree) -> list[bool] | None:
    """Whether `mask` selects each leaf of `updates`; `None` if there is no mask."""
    if mask is None:
        return None
    flags: list[bool] = []

    def extend(keep: bool, subtree: Tree) -> None:
        require_label(keep, subtree)
        flags.extend(bool(keep) for _ in jax.tree.leaves(subtree, is_leaf))

    tree = updates if params is None else gradient_point(params)
    map_labelled(extend, resolve_mask(mask, tree), updates)
    return flags
