"""Different treatment for different leaves."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from gradxform.base.checks import require, require_keys, require_state
from gradxform.base.compiling import is_compiling
from gradxform.base.labels import map_labelled, require_label, resolve_labels, resolve_mask
from gradxform.base.trees import gradient_point, is_leaf, structure_of
from gradxform.base.types import GradientTransformation, Mask, Tree
from gradxform.core.pair import planner, stage, transformation
from gradxform.core.recipe import flattenable
from gradxform.core.walk import Leafwise, Plan
from gradxform.storage.sparse import takes_sparse_rows


class MaskedNode(NamedTuple):
    """Stands in for the leaves that a mask leaves out. It has no leaves of its own."""


class MaskedState(NamedTuple):
    """The state of the inner transformation, for the selected leaves."""

    inner_state: Any


class PartitionState(NamedTuple):
    """A `MaskedState` for each label."""

    inner_states: Mapping[Hashable, Any]


def _select(mask: Tree, tree: Tree) -> Tree:
    def select(keep: bool | None, subtree: Tree) -> Tree:
        return None if keep is None else subtree if keep else MaskedNode()

    return None if tree is None else map_labelled(select, mask, tree)


def _merge(keep: bool | None, old: Tree, new: Tree) -> Tree:
    require_label(keep, old)
    return new if keep else old


@transformation
def masked(
    inner: GradientTransformation, mask: Mask, *, mask_compatible_extra_args: bool = False
) -> GradientTransformation:
    """Apply `inner` to some leaves, and pass the others through unchanged.

    To train only some leaves, use `partition` or `selective_transform`. A masked optimizer whose
    other leaves would reach the parameters as raw gradients is refused.

    Args:
        inner: The transformation of the selected leaves.
        mask: Booleans in the parameters' structure or a prefix of it, or a function that makes
            them from the parameters.
        mask_compatible_extra_args: Also mask extra arguments that are structured like the updates.
    """
    inner = stage(inner)

    def init(params: Tree) -> MaskedState:
        params = gradient_point(params)
        if not jax.tree.leaves(params):  # Such as the placeholder of `tree_map_params`.
            return MaskedState(inner.init(params))
        return MaskedState(inner.init(_select(resolve_mask(mask, params), params)))

    @takes_sparse_rows
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, MaskedState)
        params = gradient_point(params)
        if not jax.tree.leaves((updates, params)):
            _, inner_state = inner.update(updates, state.inner_state, params, **extra)
            return updates, MaskedState(inner_state)
        keep = resolve_mask(mask, updates if params is None else params)
        if mask_compatible_extra_args:
            structure = structure_of(updates, is_leaf)
            extra = {
                name: _select(keep, value) if structure_of(value, is_leaf) == structure else value
                for name, value in extra.items()
            }
        changed, inner_state = inner.update(
            _select(keep, updates), state.inner_state, _select(keep, params), **extra
        )
        return map_labelled(_merge, keep, updates, changed), MaskedState(inner_state)

    return GradientTransformation(init, update)


def masked_rule(inner: GradientTransformation, mask: Mask) -> GradientTransformation:
    """`masked` for one rule without slots, which can then share a walk with its neighbours."""
    whole, inner_plan = masked(inner, mask), planner(inner)
    if not (is_compiling() and inner_plan):
        return whole

    def plan(state: Any) -> Plan:
        require_state(state, MaskedState)
        passes, next_state = inner_plan(state.inner_state)
        passes = [dataclasses.replace(one, mask=mask) for one in passes]
        return Plan(passes, lambda: MaskedState(next_state()))

    return GradientTransformation(stage(whole).init, Leafwise(plan))


@transformation
def partition(
    transforms: Mapping[Hashable, GradientTransformation],
    param_labels: Mask,
    *,
    mask_compatible_extra_args: bool = False,
) -> GradientTransformation:
    """Give each group of leaves a transformation of its own.

    Args:
        transforms: A transformation for each label.
        param_labels: Labels in the parameters' structure or a prefix of it, or a function that
            makes them from the parameters.
        mask_compatible_extra_args: As in `masked`.
    """
    require(isinstance(transforms, Mapping), "`transforms` must map labels to transformations.")
    for tx in transforms.values():
        stage(tx)

    def groups(tree: Tree) -> dict[Hashable, GradientTransformation]:
        labels = None  # A tree without leaves is the placeholder of `tree_map_params`.
        if jax.tree.leaves(tree):
            labels = resolve_labels(param_labels, gradient_point(tree), "param_labels", transforms)

        def group(label: Hashable) -> GradientTransformation:
            mask = jax.tree.map(lambda other: other == label, labels)
            options = {"mask_compatible_extra_args": mask_compatible_extra_args}
            return stage(masked(transforms[label], mask, **options))

        return {label: group(label) for label in transforms}

    def init(params: Tree) -> PartitionState:
        return PartitionState(flattenable({k: tx.init(params) for k, tx in groups(params).items()}))

    @takes_sparse_rows
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, PartitionState)
        require_keys(state.inner_states, transforms)
        states = {}
        for label, tx in groups(updates if params is None else params).items():
            updates, states[label] = tx.update(updates, state.inner_states[label], params, **extra)
        return updates, PartitionState(flattenable(states))

    return GradientTransformation(init, update)
