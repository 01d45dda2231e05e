"""Transformations made from the caller's own functions."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.checks import require
from gradxform.base.numerics import is_inexact, widen
from gradxform.base.trees import Leaves, is_trained
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.chain import init_empty_state
from gradxform.core.pair import stage, transformation


def widened(tree: Tree) -> Tree:
    """`tree` with its real and complex leaves in working precision."""
    return jax.tree.map(lambda leaf: widen(leaf) if is_inexact(leaf) else leaf, tree)


@transformation
def stateless(f: Callable[[Tree, Tree], Tree]) -> GradientTransformation:
    """Replace the updates by `f(updates, params)`.

    The updates arrive in at least float32, and `params` is `None` if it was left out.
    """
    require(callable(f), f"`f` must be a function of the updates and parameters, but is {f!r}.")

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        return f(widened(updates), params), state

    return GradientTransformation(init_empty_state, update)


@transformation
def stateless_with_tree_map(f: Callable[[Array, Any], Array]) -> GradientTransformation:
    """As `stateless`, with `f(update, param)` called on each leaf that is trained."""
    require(callable(f), f"`f` must be a function of an update and a parameter, but is {f!r}.")

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        leaves = Leaves(updates)
        pairs = zip(leaves.values, leaves.align_params(params), strict=True)
        return leaves.rebuild(f(widened(g), p) if is_trained(g, p) else g for g, p in pairs), state

    return GradientTransformation(init_empty_state, update)


@transformation
def with_extra_args_support(tx: AnyTransformation) -> GradientTransformation:
    """Let any pair be called with extra arguments. It gets those it has a parameter for."""
    return stage(tx)
