"""Different treatment for different leaves."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from gradxform.base.checks import Refusal, require, require_keys, require_state
from gradxform.base.labels import (
    map_labelled,
    require_label,
    resolve_labels,
    resolve_mask,
    showing_part_of,
)
from gradxform.base.trees import gradient_point, is_leaf, structure_of
from gradxform.base.types import AnyTransformation, GradientTransformation, Mask, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.recipe import flattenable
from gradxform.core.roles import STEPS, LeafRole, leaf_roles, trained_paths
from gradxform.core.traits import Member, Stage


class MaskedNode(NamedTuple):
    """Stands in for the leaves that a mask leaves out. It has no leaves of its own."""


class MaskedState(NamedTuple):
    """The state of the inner transformation, for the selected leaves."""

    inner_state: Any


class PartitionState(NamedTuple):
    """A `MaskedState` for each label."""

    inner_states: Mapping[Hashable, Any]


def _hole_in(state: Any) -> Any:
    """The `MaskedNode` that `state` was made with, which is Optax's if Optax made it."""

    def is_hole(node: Any) -> bool:
        return type(node).__name__ == "MaskedNode"

    kinds = {type(node) for node in jax.tree.leaves(state, is_hole) if is_hole(node)}
    return kinds.pop()() if len(kinds) == 1 else MaskedNode()


def _select(mask: Tree, tree: Tree, hole: Any) -> Tree:
    def select(keep: bool | None, subtree: Tree) -> Tree:
        return None if keep is None else subtree if keep else hole

    return None if tree is None else map_labelled(select, mask, tree)


def selected(mask: Mask, params: Tree) -> Tree:
    """The parameters, with a `MaskedNode` for whatever `mask` leaves out."""
    params = gradient_point(params)
    return _select(resolve_mask(mask, params), params, MaskedNode())


def _merge(keep: bool | None, old: Tree, new: Tree) -> Tree:
    require_label(keep, old)
    return new if keep else old


@transformation
def masked(
    inner: AnyTransformation, mask: Mask, *, mask_compatible_extra_args: bool = False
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
        with showing_part_of(params):
            return MaskedState(inner.init(selected(mask, params)))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, MaskedState)
        params = gradient_point(params)
        if not jax.tree.leaves((updates, params)):
            _, inner_state = inner.update(updates, state.inner_state, params, **extra)
            return updates, MaskedState(inner_state)
        model = updates if params is None else params
        keep = resolve_mask(mask, model)
        select = functools.partial(_select, keep, hole=_hole_in(state))
        if mask_compatible_extra_args:
            structure = structure_of(updates, is_leaf)
            extra = {
                name: select(value) if structure_of(value, is_leaf) == structure else value
                for name, value in extra.items()
            }
        with showing_part_of(model):
            changed, inner_state = inner.update(
                select(updates), state.inner_state, select(params), **extra
            )
        return map_labelled(_merge, keep, updates, changed), MaskedState(inner_state)

    def roles(params: Tree) -> dict[str, LeafRole]:
        inside = _roles_within(inner, mask, params)
        steps = any(role in STEPS for role in inside.values())
        return {
            path: inside[path] if path in inside else _unfinished(path) if steps else "gradient"
            for path in trained_paths(params)
        }

    return Stage(
        init,
        update,
        yields="gradient" if inner.traits.yields == "gradient" else roles,
        takes_sparse_rows=True,
        takes_gate=True,
        frozen=inner.traits.frozen and functools.partial(_frozen_within, inner, mask),
        members=lambda state, params: [Member(inner, state.inner_state, mask=mask)],
    )


def _roles_within(inner: Stage, mask: Mask, params: Tree) -> dict[str, LeafRole]:
    if not jax.tree.leaves(params):
        return {}
    with showing_part_of(gradient_point(params)):
        return leaf_roles(inner.traits.yields, selected(mask, params))


def _frozen_within(inner: Stage, mask: Mask, params: Tree) -> set[str]:
    with showing_part_of(gradient_point(params)):
        return inner.traits.frozen(selected(mask, params)) if inner.traits.frozen else set()


def _unfinished(path: str) -> Refusal:
    return Refusal(
        f"`masked` would return the gradient of `params{path}` as its update, which climbs the "
        "loss. Give each leaf an optimizer with "
        "`partition({'train': tx, 'freeze': set_to_zero()}, labels)`."
    )


def masked_rule(inner: GradientTransformation, mask: Mask) -> GradientTransformation:
    """`masked` for one rule without slots, which can then share a walk with its neighbours."""
    whole, rules = stage(masked(inner, mask)), stage(inner).traits.rules
    if rules is None:
        return whole
    rules = jax.tree.map(lambda rule: dataclasses.replace(rule, mask=mask), rules)
    return whole.declaring(rules=MaskedState(rules))


@transformation
def partition(
    transforms: Mapping[Hashable, AnyTransformation],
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
    members = {label: stage(tx) for label, tx in transforms.items()}

    def masks(tree: Tree) -> dict[Hashable, Mask]:
        labels = None  # A tree without leaves is the placeholder of `tree_map_params`.
        if jax.tree.leaves(tree):
            labels = resolve_labels(param_labels, gradient_point(tree), "param_labels", transforms)
        return {label: jax.tree.map(lambda x, label=label: x == label, labels) for label in members}

    def groups(tree: Tree) -> dict[Hashable, Stage]:
        options = {"mask_compatible_extra_args": mask_compatible_extra_args}
        return {k: stage(masked(transforms[k], mask, **options)) for k, mask in masks(tree).items()}

    def init(params: Tree) -> PartitionState:
        return PartitionState(flattenable({k: tx.init(params) for k, tx in groups(params).items()}))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, PartitionState)
        require_keys(state.inner_states, transforms)
        states = {}
        for label, tx in groups(updates if params is None else params).items():
            updates, states[label] = tx.update(updates, state.inner_states[label], params, **extra)
        return updates, PartitionState(flattenable(states))

    def roles(params: Tree) -> dict[str, LeafRole]:
        parts = [_roles_within(members[k], mask, params) for k, mask in masks(params).items()]
        return dict.fromkeys(trained_paths(params)) | dict(collections.ChainMap(*parts))

    def frozen(params: Tree) -> set[str]:
        parts = (_frozen_within(members[k], mask, params) for k, mask in masks(params).items())
        return set().union(*parts)

    def labelled(state: Any, params: Tree) -> list[Member]:
        own, states = masks(params), state.inner_states
        return [Member(tx, states[k].inner_state, k, own[k]) for k, tx in members.items()]

    kinds = {tx.traits.yields for tx in members.values()}
    is_uniform = len(kinds) == 1 and not any(map(callable, kinds))
    return Stage(
        init,
        update,
        yields=kinds.pop() if is_uniform else roles,
        takes_sparse_rows=True,
        takes_gate=True,
        frozen=frozen if any(tx.traits.frozen for tx in members.values()) else None,
        members=labelled,
    )
