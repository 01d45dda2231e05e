"""A table of a transformation's stages."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.boxes import unboxed
from gradxform.base.labels import showing_part_of
from gradxform.base.trees import gradient_point, numeric_part
from gradxform.base.types import AnyTransformation, Tree
from gradxform.base.variables import Variables
from gradxform.core.pair import stage, transformations_in
from gradxform.core.roles import trained_paths
from gradxform.core.schedule import RecordedSchedule
from gradxform.core.traits import Member, Stage
from gradxform.inspection.opening import inputs_of, members_of
from gradxform.inspection.table import Table


def describe(tx: AnyTransformation, params: Tree, *, max_leaves: int = 3) -> Table:
    """The stages of `tx`, their hyperparameters, the leaves each touches, and their state's size.

    Nothing is allocated, and `params` may be abstract. The result shows as text in a terminal and
    as a table in a notebook. A stage that touches only some leaves names up to `max_leaves`.
    """
    boxed = jax.eval_shape(lambda tree: tree, numeric_part(params))
    params = unboxed(boxed)
    total = len(trained_paths(params))
    with Variables().note(boxed).shown(), showing_part_of(gradient_point(params)):
        state = _first_state(stage(tx), params)
        rows = [
            [name, settings, _leaves(paths, total, max_leaves), f"{size:,}"]
            for name, settings, paths, size in _rows(Member(stage(tx), state), params, 0)
        ]
    return Table(["stage", "hyperparameters", "leaves", "state bytes"], rows, text_columns=3)


def _rows(member: Member, params: Tree, depth: int) -> Iterator[tuple[str, str, list[str], int]]:
    """A row for a stage, then those of the stages inside it."""
    tx, point = member.tx, _abstract_params(member, params)
    members = _abstract_members(tx, member.state, point)
    name = tx.name if member.label is None else f"{member.label}: {tx.name}"
    is_masked = len(members) == 1 and members[0].mask is not None
    paths = trained_paths(_abstract_params(members[0], point) if is_masked else point)
    arrays = [leaf for leaf in jax.tree.leaves(member.state) if hasattr(leaf, "dtype")]
    size = sum(array.size * array.dtype.itemsize for array in arrays)
    # An optimizer's arguments are shown once, at the stages that they go to.
    is_opened = len(members) > 1 or bool(transformations_in(tx.arguments)) or not is_masked
    is_passed_on = len(members) > 1 and not (transformations_in(tx.arguments))
    yield "  " * depth + name, "" if is_passed_on else _hyperparameters(tx), paths, size
    for each in members if is_opened else ():
        yield from _rows(each, point, depth + 1)


def _first_state(tx: Stage, params: Tree) -> Any:
    """Abstract, but for the scalars, which a wrapper may read to make its members."""

    def first_scalars() -> list[Any]:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), params)  # XLA drops these.
        return [None if x.shape else x for x in jax.tree.leaves(tx.init(zeros))]

    abstract, structure = jax.tree.flatten(jax.eval_shape(tx.init, params))
    pairs = zip(abstract, jax.jit(first_scalars)(), strict=True)
    return jax.tree.unflatten(structure, [x if value is None else value for x, value in pairs])


def _abstract_params(member: Member, params: Tree) -> Tree:
    return jax.eval_shape(lambda tree: inputs_of(member, tree, tree)[1], params)


def _abstract_members(tx: Stage, state: Any, params: Tree) -> list[Member]:
    """`members_of` for abstract state. A wrapper that declares none shows its arguments."""
    if tx.traits.members is None:
        inside = map(stage, transformations_in(tx.arguments))
        return [Member(each, _first_state(each, params)) for each in inside]
    return members_of(tx, state, params)


def _hyperparameters(tx: Stage) -> str:
    def shown(value: Any) -> str | None:
        if isinstance(value, RecordedSchedule):
            return f"{value.name}(...)"
        if isinstance(value, float):
            return f"{value:.7g}"
        if value is True or type(value) in (int, str):
            return repr(value)
        return getattr(value, "__name__", None)

    texts = {name: shown(value) for name, value in (tx.arguments or {}).items()}
    return ", ".join(f"{name}={text}" for name, text in texts.items() if text)


def _leaves(paths: list[str], total: int, limit: int) -> str:
    if len(paths) == total:
        return f"all {total}"
    names = [*paths[:limit], "..."] if len(paths) > limit else paths
    return f"{len(paths)} of {total}" + (f": {', '.join(names)}" if names else "")
