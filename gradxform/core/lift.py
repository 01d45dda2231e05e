"""`lift`: from the mathematics of one array to a stage on trees."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, require
from gradxform.base.keys import first_key, require_key
from gradxform.base.numerics import real_dtype, working_dtype, zero_count
from gradxform.base.settings import settings
from gradxform.base.trees import gradient_point, has_narrow_leaves
from gradxform.base.types import EmptyState, Tree
from gradxform.core.counts import CountedState, with_rounding
from gradxform.core.layers import first_values
from gradxform.core.roles import Yields
from gradxform.core.rule import Rule
from gradxform.core.traits import Stage
from gradxform.core.walk import begin_step, suits_packing, walk
from gradxform.storage.packing import Packing
from gradxform.storage.slots import Slot, any_rounded


def lift(
    rule: Callable[..., Any],
    state: type[Any] = EmptyState,
    *,
    scalars: Callable[..., Any] | None = None,
    shared: Mapping[str, Any] | None = None,
    counter: str = "count",
    seed: Any = None,
    yields: Yields = None,
    **slots: Slot,
) -> Stage:
    """Turn a rule for one array into a transformation of trees.

    It walks the trees, skips `None` and integer leaves, checks shapes, computes in at least
    float32, counts steps, and creates state sharded like the parameters.

    Args:
        rule: `rule(g, *slots)` returns `(update, *new_slots)`, or just the update if there are no
            slots. It gets any of these that it has as keyword-only arguments: `param`; `t`, the
            step number, which is 1 at the first update; `scalars`; `path`, as in `"mlp/kernel"`;
            `key`, a random key; and extra arguments of `update`, such as `value`.
        state: A `NamedTuple` with a field for each slot, each entry of `shared` and, to count
            steps, one more.
        scalars: `scalars(t)` works out what all leaves share, once a step. `t` is `None` if `state`
            has no count. As keyword-only arguments, it may ask for extra arguments of `update`;
            for `leaves`, an `AllLeaves` with sums over the whole tree; and for `state`. With that
            last, it returns a pair: the scalars, and a dictionary of new values for `shared`.
        shared: The fields of `state` that do not belong to one leaf. Each starts at a number, or
            at what a function of the parameters returns.
        counter: The name of the field that counts steps.
        seed: A random key or an integer, for a rule that takes `key`. `state` needs a field
            `rng_key`.
        yields: What the result is, as in `Traits`. A whole optimizer should say `"step"`.
        **slots: The rule's slots, in the order that it takes them, or by the names it gives them.
    """
    shared = dict(shared or {})
    if seed is not None:
        require_key(seed, "seed")
        shared["rng_key"] = lambda params: first_key(seed)
    if set(state._fields) - {counter} != {*slots, *shared}:
        raise Refusal(
            f"{state.__name__} has the fields {state._fields}, but `lift` was given "
            f"{(*slots, *shared)}. Give it one `Slot` for each field but `{counter}`, or an entry "
            "of `shared`."
        )
    whole = Rule(rule, state, _in_order_of(rule, slots), scalars, shared, counter, seed)
    require("key" not in whole.keywords or seed is not None, "a rule with `key` needs a `seed`.")
    counts = counter in state._fields
    require("t" not in whole.keywords or counts, f"a rule with `t` needs the field `{counter}`.")

    def init(params: Tree) -> Any:
        first = _first_state(whole, gradient_point(params))
        return with_rounding(first) if yields == "step" and has_narrow_leaves(params) else first

    def update(
        updates: Tree, state: Any, params: Tree = None, *, only_if: Any = None, **extra: Any
    ) -> tuple[Tree, Any]:
        return walk(whole, updates, state, params, extra, only_if)

    return Stage(
        init,
        update,
        yields=yields,
        rules=whole,
        takes_sparse_rows=True,  # The walk refuses them for a rule that is not elementwise.
        takes_gate=True,
        rereads=whole.measures and bool(slots),
    )


def _in_order_of(rule: Callable[..., Any], slots: dict[str, Slot]) -> dict[str, Slot]:
    """The slots as the rule takes them: by name if it uses their names, else as they were given."""
    if len(slots) < 2:
        return slots
    names = list(inspect.signature(rule).parameters)[1 : 1 + len(slots)]
    if set(names) == set(slots):
        return {name: slots[name] for name in names}
    for name, given in zip(names, slots, strict=False):
        require(
            name == given or name not in slots,
            f"the rule's argument `{name}` would get the slot `{given}`. Give `lift` the slots in "
            "the rule's order, or name all its arguments after them.",
        )
    return slots


def _first_state(rule: Rule, params: Tree) -> Any:
    dtype = real_dtype(working_dtype(*jax.tree.leaves(params))) if rule.shared else None
    others = {
        name: start(params) if callable(start) else jnp.array(start, dtype)
        for name, start in rule.shared.items()
    }
    if rule.counter in rule.state._fields:
        others[rule.counter] = zero_count()

    def state_for(params: Tree) -> Any:
        slots = {name: first_values(slot, params) for name, slot in rule.slots.items()}
        first = rule.state(**slots, **others)
        is_counted = rule.counter in others or not any_rounded(list(slots.values()))
        return first if is_counted else CountedState(zero_count(), first)

    first = state_for(params)
    if rule.slots and settings().packs and _packs(rule, first, params):
        return state_for(Packing(params).pack(params))
    return first


def _packs(rule: Rule, state: Any, params: Tree) -> bool:
    """Whether `flatten` should pack the slots, judging by a trial step."""
    extra = {name: jnp.zeros(()) for name, is_needed in rule.extra_names.items() if is_needed}
    # An extra argument may have to be more than a number. Unpacked slots are always right.
    with contextlib.suppress(Exception if extra else ()):  # type: ignore[arg-type]
        started, _ = begin_step(rule, state, params, params, extra, None)
        return suits_packing(started, Packing(params))
    return False
