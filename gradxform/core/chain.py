"""Transformations in sequence."""

import itertools
from typing import Any

from gradxform.base.checks import Refusal, require, require_keys
from gradxform.base.compiling import is_compiling
from gradxform.base.types import EmptyState, GradientTransformation, Tree
from gradxform.core.pair import is_in_place, planner, stage, transformation
from gradxform.core.walk import Leafwise, Plan, in_place, walk
from gradxform.storage.sparse import takes_sparse_rows


@transformation
def chain(*args: GradientTransformation) -> GradientTransformation:
    """Apply transformations in order, each to the result of the one before.

    Any `(init, update)` pair can be a member, and gets the extra arguments that it accepts.
    The state is the tuple of the members' states.
    """
    stages = [stage(tx) for tx in args]
    # Outside a compiled call, a shared walk would run op by op; each member compiles its own.
    planners = [planner(tx) if is_compiling() else None for tx in args]

    def init(params: Tree) -> tuple[Any, ...]:
        return tuple(tx.init(params) for tx in stages)

    def plan(state: Any) -> Plan:
        _require_parts(state, len(stages))
        return Plan.joined([make(part) for make, part in zip(planners, state, strict=True) if make])

    @takes_sparse_rows
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        _require_parts(state, len(stages))
        states: list[Any] = []
        members = zip(planners, stages, state, strict=True)
        for is_leafwise, run in itertools.groupby(members, lambda member: bool(member[0])):
            if is_leafwise:
                shared = Plan.joined([make(part) for make, _, part in run if make])
                updates = walk(shared.passes, updates, params)
                states += shared.next_state()
                continue
            for _, tx, part in run:
                updates, part = tx.update(updates, part, params, **extra)
                states.append(part)
        return updates, tuple(states)

    if all(planners):
        return GradientTransformation(init, Leafwise(plan))
    others = (tx for tx, make in zip(args, planners, strict=True) if is_compiling() and not make)
    return GradientTransformation(
        init, in_place(update) if any(map(is_in_place, others)) else update
    )


@transformation
def named_chain(*args: tuple[str, GradientTransformation]) -> GradientTransformation:
    """`chain` for `(name, transformation)` pairs. The state is a dictionary by name."""
    is_named = all(len(arg) == 2 and isinstance(arg[0], str) for arg in args)
    require(is_named, "pass each member as `(name, transformation)`.")
    names = [name for name, _ in args]
    require(len(set(names)) == len(names), f"the names must differ, but are {names}.")
    inner = stage(chain(*(tx for _, tx in args)))

    def init(params: Tree) -> dict[str, Any]:
        return dict(zip(names, inner.init(params), strict=True))

    @takes_sparse_rows
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_keys(state, names)
        updates, states = inner.update(updates, [state[name] for name in names], params, **extra)
        return updates, type(state)(zip(names, states, strict=True))

    return GradientTransformation(init, update)


def _require_parts(state: Any, count: int) -> None:
    is_sequence = isinstance(state, tuple | list)
    if not is_sequence or len(state) != count:
        found = f"{len(state)} parts" if is_sequence else f"type {type(state).__name__}"
        raise Refusal(
            f"has {count} stages, but `state` has {found}. Call `update(grads, state, params)` "
            "with the state from this chain's `init`."
        )


def init_empty_state(params: Tree) -> EmptyState:
    """The `init` of a transformation that remembers nothing."""
    return EmptyState()


@transformation
def identity() -> GradientTransformation:
    """Leave the updates as they are."""
    return GradientTransformation(init_empty_state, Leafwise(lambda state: Plan([], lambda: state)))
