"""The weights to evaluate, where an optimizer keeps others than those that it trains."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from gradxform.base.boxes import bare
from gradxform.base.checks import blaming, require
from gradxform.base.numerics import cast, dtype_of, is_inexact, widen
from gradxform.base.trees import Leaves, gradient_point, shape_of, slash_paths
from gradxform.base.types import Tree
from gradxform.optimizers.tuning_free.schedule_free import ScheduleFreeState
from gradxform.wrappers.averaging import AverageParamsState
from gradxform.wrappers.complex_parts import merged_parts

# Each kind of state holds other weights `z`, and a share `s`: evaluate at `z + s (params - z)`.
_READERS: dict[Any, Any] = {
    AverageParamsState: lambda state: (state["earlier_average"], state["newest_share"]),
    ScheduleFreeState: lambda state: (state["z"], 1 / state["b1"]),
}


def eval_params(state: Any, params: Tree) -> Tree:
    """The weights to evaluate or to export, in the structure and dtypes of the model.

    Those are the average of `average_params` or of a schedule-free optimizer, whichever is
    outermost, or else the slow weights of `lookahead`. Other leaves are returned as they are.

    Args:
        state: The optimizer's state, under any wrappers; or what holds it, such as `nnx.Optimizer`.
        params: The parameters after the update that returned `state`. Under NNX, their `State` or
            the model itself.
    """
    with blaming("eval_params"):
        return _evaluated(list(_averages(state, list(_READERS))), params)


def schedule_free_eval_params(state: Any, params: Tree) -> Tree:
    """`eval_params` for `schedule_free` alone: `x = (y - (1 - b1) z) / b1`, with `y` = `params`."""
    with blaming("schedule_free_eval_params"):
        found = list(_averages(state, [ScheduleFreeState]))
        require(bool(found), "`state` must hold a `schedule_free` state, but holds 0.")
        return _evaluated(found, params)


def _fields(node: Any) -> Mapping[Any, Any]:
    """A state's fields by name. `nnx.state` and checkpoints hand named tuples back as mappings."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    return node if isinstance(node, Mapping) else {}


def _averages(state: Any, kinds: list[Any]) -> Iterator[tuple[Tree, Any]]:
    """The weights and the share in each outermost state of these kinds."""

    def kind_of(node: Any) -> Any:
        # A mapping lacks the field of an inner state that holds no array.
        names = set(_fields(node)) | {"inner_state", "base_optimizer_state"}
        return next((kind for kind in kinds if set(kind._fields) <= names), None)

    for node in jax.tree.leaves(bare(state), lambda node: kind_of(node) is not None):
        if kind := kind_of(node):
            yield _READERS[kind](_fields(node))


def _evaluated(averages: list[tuple[Tree, Any]], params: Tree) -> Tree:
    trained = gradient_point(params)
    leaves, paths = Leaves(params if trained is params else params.slow), slash_paths(trained)
    current, weights = dict(zip(paths, Leaves(trained).values, strict=True)), {}
    for others, share in averages:
        require(not shape_of(share), "`state` is that of several runs. Call this under `jax.vmap`.")
        others = merged_parts(others)
        for path, z in zip(slash_paths(others), Leaves(others).values, strict=True):
            if is_inexact(z):
                y = current.get(path)
                require(
                    y is not None and shape_of(y) == z.shape,
                    f"`state` has a leaf {path!r} of shape {z.shape}, but `params` has not.",
                )
                with jax.numpy_dtype_promotion("standard"):
                    weights[path] = cast(widen(z) + share * (widen(y) - widen(z)), dtype_of(y))
    return leaves.rebuild(map(weights.get, paths, leaves.values))
