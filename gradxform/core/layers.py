"""A rule for one layer, as a rule for a stack of layers."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.boxes import is_box
from gradxform.base.stacks import layer_axes, over_layers
from gradxform.base.trees import is_leaf, structure_of
from gradxform.base.types import Array, Tree
from gradxform.core.rule import Rule
from gradxform.storage.slots import Slot


def for_stack(rule: Rule, axes: tuple[int, ...]) -> Rule:
    """`rule`, for a leaf whose `axes` count layers. Its slots are stored as whole stacks."""
    if not axes:
        return rule
    slots = {name: _slot_for_stack(slot, axes) for name, slot in rule.slots.items()}
    return dataclasses.replace(rule, function=layer_by_layer(rule.function, axes), slots=slots)


def layer_by_layer(function: Callable[..., Any], axes: tuple[int, ...]) -> Callable[..., Any]:
    """A function with a rule's arguments, applied to each layer with a random key of its own."""

    @functools.wraps(function)
    def whole(g: Array, *slots: Tree, **shared: Any) -> Any:
        own = {name: shared.pop(name) for name in shared.keys() & {"param", "key"}}
        key = own.pop("key", None)

        def layer(g: Array, slots: Tree, own: Any, number: Any) -> Any:
            keys = {} if key is None else {"key": jax.random.fold_in(key, number.ravel()[0])}
            return function(g, *slots, **own, **keys, **shared)

        numbers = None if key is None else _layer_numbers(g, axes)
        return over_layers(layer, axes)(g, slots, own, numbers)

    return whole if axes else function


def _layer_numbers(x: Array, axes: tuple[int, ...]) -> Array:
    shape = [size if k in axes else 1 for k, size in enumerate(x.shape)]
    return jnp.arange(math.prod(shape)).reshape(shape)


def _slot_for_stack(slot: Slot, axes: tuple[int, ...]) -> Slot:
    if not callable(slot.start):
        return slot
    return dataclasses.replace(slot, start=over_layers(slot.start, axes))


def first_values(slot: Slot, params: Tree) -> Tree:
    """`slot.first_values(params)`, where a slot with a shape of its own has it in each layer."""
    if slot.mirrors_param or not any(axes := layer_axes(params)):
        return slot.first_values(params)

    def is_whole(node: Any) -> bool:
        return is_leaf(node) or is_box(node)

    pairs = zip(jax.tree.leaves(params, is_whole), axes, strict=True)
    values = (_slot_for_stack(slot, own).first_values(leaf) for leaf, own in pairs)
    return structure_of(params, is_whole).unflatten(values)
