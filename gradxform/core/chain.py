"""Transformations in sequence."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.checks import require, require_keys, require_parts
from gradxform.base.compiling import is_compiling
from gradxform.base.types import AnyTransformation, EmptyState, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.roles import Yields, followed_by
from gradxform.core.traits import Member, Stage
from gradxform.core.walk import walk


@transformation
def chain(*args: AnyTransformation) -> GradientTransformation:
    """Apply transformations in order, each to the result of the one before.

    Any `(init, update)` pair can be a member, and gets the extra arguments that it accepts.
    The state is the tuple of the members' states.
    """
    members = [stage(tx) for tx in args]

    def init(params: Tree) -> tuple[Any, ...]:
        return tuple(tx.init(params) for tx in members)

    def shares_a_walk(pair: tuple[Stage, Any]) -> bool:
        # Outside a compiled call, a shared walk would run op by op; each member compiles its own.
        return is_compiling() and pair[0].traits.rules is not None

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_parts(state, len(members))
        states: list[Any] = []
        for is_shared, run in itertools.groupby(zip(members, state, strict=True), shares_a_walk):
            if is_shared:
                rules, parts = zip(*((tx.traits.rules, part) for tx, part in run), strict=True)
                updates, parts = walk(rules, updates, parts, params, extra, extra.get("only_if"))
                states += parts
                continue
            for tx, part in run:
                updates, part = tx.update(updates, part, params, **extra)
                states.append(part)
        return updates, tuple(states)

    traits = [tx.traits for tx in members]
    yields: Yields = "gradient"
    for each in traits:
        yields = followed_by(yields, each.yields, each.rate is not None)
    rules = tuple(each.rules for each in traits)
    measures_late = any(rule.measures for rule in jax.tree.leaves(rules)[1:])
    return Stage(
        init,
        update,
        yields=yields,
        rules=None if any(x.rules is None or x.frozen for x in traits) else rules,
        takes_sparse_rows=True,
        takes_gate=True,
        rereads=measures_late or any(each.rereads for each in traits),
        frozen=_frozen(members),
        members=lambda state, params: list(map(Member, members, state)),
        in_sequence=True,
    )


def _frozen(members: list[Stage]) -> Callable[[Tree], set[str]] | None:
    """The function that gives the leaves that any of `members` freezes, if any may."""
    functions = [tx.traits.frozen for tx in members if tx.traits.frozen]
    if not functions:
        return None
    return lambda params: {path for frozen in functions for path in frozen(params)}


@transformation
def named_chain(*args: tuple[str, AnyTransformation]) -> GradientTransformation:
    """`chain` for `(name, transformation)` pairs. The state is a dictionary by name."""
    is_named = all(len(arg) == 2 and isinstance(arg[0], str) for arg in args)
    require(is_named, "pass each member as `(name, transformation)`.")
    names = [name for name, _ in args]
    require(len(set(names)) == len(names), f"the names must differ, but are {names}.")
    inner = stage(chain(*(tx for _, tx in args)))

    def init(params: Tree) -> dict[str, Any]:
        return dict(zip(names, inner.init(params), strict=True))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_keys(state, names)
        updates, states = inner.update(updates, [state[name] for name in names], params, **extra)
        return updates, type(state)(zip(names, states, strict=True))

    def members(state: Any, params: Tree) -> list[Member]:
        return [Member(stage(tx), state[name], name) for name, tx in args]

    claims: Any = {"takes_sparse_rows": True, "takes_gate": True, "in_sequence": True}
    return inner.wrapped(init, update, members=members, **claims)


def init_empty_state(params: Tree) -> EmptyState:
    """The `init` of a transformation that remembers nothing."""
    return EmptyState()


@transformation
def identity() -> GradientTransformation:
    """Leave the updates as they are."""
    claims = {"takes_sparse_rows": True, "takes_gate": True, "yields": "gradient"}
    return Stage(
        init_empty_state, lambda updates, state, *_, **__: (updates, state), rules=(), **claims
    )
