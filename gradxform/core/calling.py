"""How one stage calls another: all that the core does between a wrapper and its member."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, WrongObject
from gradxform.base.compiling import is_compiling
from gradxform.base.numerics import filled_like, is_inexact, is_narrow
from gradxform.base.settings import settings, using
from gradxform.base.stacks import layer_axes
from gradxform.base.trees import (
    Leaves,
    in_classes_of,
    paths_in_each_copy,
    structure_of,
)
from gradxform.base.types import Tree
from gradxform.core.branching import where_open
from gradxform.core.finishing import in_dtypes_of
from gradxform.core.rule import missing_argument
from gradxform.core.traits import Stage, Traits
from gradxform.jaxpr import has_large_leaves, in_passes, may_rewrite, recomputing
from gradxform.storage.slots import is_stored_array
from gradxform.storage.sparse import dense_only, is_sparse


def as_stage(pair: Any) -> Stage:
    """`pair`, which claims nothing unless it is a `Stage` already."""
    if isinstance(pair, Stage):
        return pair
    halves = (pair.init, pair.update) if hasattr(pair, "init") and hasattr(pair, "update") else pair
    if isinstance(halves, tuple) and len(halves) == 2 and all(map(callable, halves)):
        return Stage(*halves)
    hint = f" Call it: `{pair.__name__}(...)`." if inspect.isfunction(pair) else ""
    raise WrongObject(
        f"expected a transformation with `init` and `update`, but got {pair!r}.{hint}"
    )


def call(tx: Stage, updates: Tree, state: Any, params: Tree, extra: Any) -> tuple[Tree, Any]:
    """`tx.update`, with what its record does not claim either done for it or refused."""
    traits, extra = tx.traits, dict(extra)
    if not traits.takes_sparse_rows:
        Leaves(updates).map(_refuse_sparse_rows)
    if settings().stacks and traits == Traits() and any(layer_axes(updates)):
        raise Refusal(
            "this stage declares nothing, so it might treat a stack of layers as one array. Chain "
            "it before or after `stacked`, or write it with `lift`."
        )
    gate = extra.pop("only_if", None)
    extra = accepted(tx, extra)
    if traits.takes_gate and gate is not None:
        extra["only_if"], gate = gate, None

    def update() -> tuple[Tree, Any]:
        return tx.update(updates, state, params, **extra)

    result, new = without_temporaries(update, updates, state) if traits.rereads else update()
    if traits.frozen:  # A later member, such as weight decay, may have moved those leaves.
        result = _zeroed(result, traits.frozen(updates if params is None else params))
    return result, where_open(gate, in_classes_of(new, state), state)


def _zeroed(updates: Tree, paths: set[str]) -> Tree:
    """`updates`, with zeros at `paths`."""

    def zeros(update: Any, path: str) -> Any:
        if path not in paths:
            return update
        return jax.tree.map(lambda x: filled_like(x) if is_inexact(x) else x, update)

    leaves = Leaves(updates)
    return leaves.rebuild(leaves.map(zeros, paths_in_each_copy(updates)))


def _refuse_sparse_rows(leaf: Any) -> None:
    if is_sparse(leaf):
        raise dense_only()


def without_temporaries(update: Callable[[], tuple[Tree, Any]], updates: Tree, old: Any) -> Any:
    """`update()`, which returns updates and the successor of `old`, with its trace rewritten.

    Of several nested calls the outermost does the work, since it sees where the updates come from.
    """
    if settings().rereading or not (is_compiling() and has_large_leaves(updates) and may_rewrite()):
        return update()

    def marked() -> tuple[Tree, Any]:
        with using(rereading=True):
            return update()

    has_blocks = any(map(is_stored_array, jax.tree.leaves(old, is_stored_array)))
    return recomputing(functools.partial(in_passes, marked) if has_blocks else marked, old)


def accepted(tx: Stage, extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `tx` takes. Refuses if it needs another."""
    if tx.traits.rules is not None:
        names = {name for rule in jax.tree.leaves(tx.traits.rules) for name in rule.extra_names}
        return {name: extra[name] for name in extra.keys() & names}
    parameters = inspect.signature(tx.update).parameters.values()
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and each.default is each.empty and each.name not in extra:
            raise missing_argument(each.name)
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return extra
    return {each.name: extra[each.name] for each in parameters if each.name in extra}


def call_foreign(tx: Stage, updates: Tree, state: Any, params: Tree, extra: Any) -> Any:
    """`call`, for another library's pair, which sizes its state for the parameters' dtypes."""
    # Float16 is spared the cast, which could overflow or underflow.
    if not any(getattr(p, "dtype", None) == jnp.float16 for p in jax.tree.leaves(params)):
        updates = in_dtypes_of(updates, params)
    updates, new = call(tx, updates, state, params, extra)
    if structure_of(new) != structure_of(state):
        return updates, new

    def keep_narrow(new: Any, old: Any) -> Any:
        return new.astype(old.dtype) if hasattr(old, "dtype") and is_narrow(old.dtype) else new

    return updates, jax.tree.map(keep_narrow, new, state)
