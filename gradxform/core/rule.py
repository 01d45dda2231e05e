"""The lifter: from the mathematics of one array to an `(init, update)` pair on trees."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.checks import Refusal, require_state
from gradxform.base.compiling import once_per_shape
from gradxform.base.numerics import safe_increment, zero_count
from gradxform.base.settings import settings
from gradxform.base.trees import bare, gradient_point, is_box, shape_of
from gradxform.base.types import Array, EmptyState, GradientTransformation, Tree
from gradxform.core.passes import Pass
from gradxform.core.walk import Leafwise, Plan, walk
from gradxform.storage.packing import Packing
from gradxform.storage.slots import Slot


def lift(
    rule: Callable[..., Any],
    state: type[Any] = EmptyState,
    *,
    scalars: Callable[[Any], Any] | None = None,
    counter: str = "count",
    **slots: Slot,
) -> GradientTransformation:
    """Turn a rule for one array into a transformation of trees.

    The lifter walks the trees, skips `None` and integer leaves, checks shapes, computes in at
    least float32, counts steps, and creates state sharded like the parameters.

    Args:
        rule: `rule(g, *slots)` returns `(update, *new_slots)`, or just the update if there are no
            slots. If it has a keyword `param`, it gets the parameter; if `scalars`, those.
        state: A `NamedTuple` with a field for each slot and, to count steps, one more.
        scalars: Works out what all leaves share, once a step, from the step number `t`. That is 1
            at the first update, and `None` if `state` has no count.
        counter: The name of the field that counts steps.
        **slots: The rule's slots, in the order that it takes them.
    """
    if set(state._fields) - {counter} != set(slots):
        raise Refusal(
            f"{state.__name__} has the fields {state._fields}, but the slots are {tuple(slots)}. "
            f"Give `lift` one `Slot` for each field but `{counter}`."
        )
    counts = counter in state._fields

    def pack(values: dict[str, Tree], count: Array | None) -> Any:
        return state(**values, **({counter: count} if counts else {}))

    def init(params: Tree) -> Any:
        params = gradient_point(params)
        if slots and settings().packs:
            packing = Packing(params)
            if packing.suits(Pass(rule, slots, scalars=scalars and scalars(zero_count() + 1))):
                params = packing.pack(params)
        values = {key: _first_values(slot, params) for key, slot in slots.items()}
        return pack(values, zero_count())

    def plan(old: Any) -> Plan:
        require_state(old, state)
        count = safe_increment(getattr(old, counter)) if counts else None
        values = {key: getattr(old, key) for key in slots}
        one = Pass(rule, slots, values, scalars(count) if scalars else None, count)
        return Plan([one], lambda: pack(one.values, count))

    return GradientTransformation(init, Leafwise(plan))


def _first_values(slot: Slot, params: Tree) -> Tree:
    first = once_per_shape(lambda p: slot.compressed(slot.first_value(p)))

    def keeping_box(node: Any) -> Tree:
        """A box's metadata names the parameter's axes, so stays only on an array with those."""
        value = jax.tree.map(first, node)
        return (
            bare(value) if is_box(node) and shape_of(bare(value)) != shape_of(bare(node)) else value
        )

    if slot.mirrors_param:
        return jax.tree.map(first, params)
    return jax.tree.map(keeping_box, params, is_leaf=is_box)


def map_updates(rule: Callable[..., Array], updates: Tree, params: Tree, scalars: Any) -> Tree:
    """Apply a rule without slots, whose scalars depend on more than the step."""
    return walk([Pass(rule, scalars=scalars)], updates, params)


def checked_updates(updates: Tree, params: Tree) -> Tree:
    """The updates in working precision, checked against the parameters if those are given."""
    return map_updates(lambda g: g, updates, params, None)
