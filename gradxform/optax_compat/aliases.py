"""Optax's type aliases, and its second names for things."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import chex

from gradxform.base.numerics import safe_increment
from gradxform.base.types import (
    Array,
    EmptyState,
    GradientTransformation,
    Mask,
    Scalar,
    Schedule,
    Tree,
)
from gradxform.losses import generalized_kl_divergence
from gradxform.optax_compat.functions import inject_hyperparams
from gradxform.tree import map_params, norm
from gradxform.wrappers.masks import PartitionState, partition

ArrayTree: TypeAlias = chex.ArrayTree
OptState: TypeAlias = ArrayTree
Params: TypeAlias = ArrayTree
Updates: TypeAlias = ArrayTree
MaskOrFn: TypeAlias = Mask
ScalarOrSchedule: TypeAlias = Scalar | Schedule
TransformInitFn: TypeAlias = Callable[[Params], OptState]
TransformUpdateFn: TypeAlias = Callable[..., tuple[Updates, OptState]]
TransformUpdateExtraArgsFn: TypeAlias = TransformUpdateFn

# A pair's signature says which extra arguments it takes, so one class serves for both.
GradientTransformationExtraArgs = GradientTransformation

AdaptiveGradClipState = EmptyState
AddDecayedWeightsState = EmptyState
ClipByGlobalNormState = EmptyState
ClipState = EmptyState
NonNegativeParamsState = EmptyState
ScaleByTrustRatioState = EmptyState
ScaleState = EmptyState
MultiTransformState = PartitionState

convex_kl_divergence = generalized_kl_divergence
inject_stateful_hyperparams = inject_hyperparams
multi_transform = partition
safe_int32_increment = safe_increment
tree_map_params = map_params


class InjectHyperparamsState(NamedTuple):
    """A class that Optax still exports, though its `inject_hyperparams` returns another."""

    count: Array  # type: ignore[assignment]
    hyperparams: dict[str, Any]
    inner_state: Any


def tree_l1_norm(tree: Tree) -> Array:
    """`gradxform.tree.norm` with `ord=1`."""
    return norm(tree, 1)


def tree_l2_norm(tree: Tree, squared: bool = False) -> Array:
    """`gradxform.tree.norm`."""
    return norm(tree, 2, squared)


def tree_linf_norm(tree: Tree) -> Array:
    """`gradxform.tree.norm` with `ord="inf"`."""
    return norm(tree, "inf")
