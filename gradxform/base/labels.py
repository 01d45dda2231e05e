"""Masks and labels: trees, prefixes of trees, or functions of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradxform.base.boxes import unboxed
from gradxform.base.checks import Refusal
from gradxform.base.numerics import dtype_of
from gradxform.base.settings import Prehashed, settings, using
from gradxform.base.stacks import one_layer_of
from gradxform.base.trees import differences, gradient_point, is_leaf, shape_of, structure_of
from gradxform.base.types import Mask, OneLeaf, Tree
from gradxform.base.variables import on_variables


def resolve_labels(labels: Mask, tree: Tree, name: str, allowed: Any) -> Tree:
    """The argument `name` as a prefix of `tree`, each of its leaves one of `allowed`."""
    # An Equinox model is callable, and so is a tree of labels in its shape.
    if callable(labels) and type(labels) is not type(tree):
        labels = on_variables(labels, one_layer_of(tree))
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


def _is_one_leaf(node: Any) -> bool:
    return isinstance(node, OneLeaf)


def showing_part_of(model: Tree) -> Any:
    """A context for a stage that is given only some leaves of `model`. See `whole_model`."""
    leaves, structure = jax.tree.flatten(model, _is_one_leaf)
    outline = structure, tuple((shape_of(x), dtype_of(x)) for x in leaves)
    return using(model=settings().model or Prehashed(outline))


def whole_model() -> Tree:
    """The tree that the outermost mask was given, with abstract leaves; `None` outside any mask."""
    if settings().model is None:
        return None
    structure, kinds = settings().model.value
    return structure.unflatten(jax.ShapeDtypeStruct(*kind) for kind in kinds)
