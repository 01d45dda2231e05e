"""Carrying a saved state over to the form that a transformation keeps it in."""

from typing import Any

import jax

from gradxform.base.checks import require
from gradxform.base.trees import structure_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.counts import with_rounding_of
from gradxform.storage.slots import convert, is_stored_array


def convert_state(state: Any, tx: GradientTransformation, params: Tree) -> Any:
    """`state` in the form that `tx` keeps it in, to carry on with a run.

    It moves state into and out of `compress_state`. It also takes the state that Optax keeps for
    half-precision parameters, whose moments are narrow and which has no count for rounding.
    """
    target = jax.eval_shape(tx.init, params)
    state = with_rounding_of(target, state, 0)
    held, wanted = (jax.tree.leaves_with_path(x, is_stored_array) for x in (state, target))
    require(
        [path for path, _ in held] == [path for path, _ in wanted],
        "convert_state: `state` must come from the same optimizer as `tx`, compressed or not.",
    )
    arrays = (convert(old, like) for (_, old), (_, like) in zip(held, wanted, strict=True))
    return structure_of(target, is_stored_array).unflatten(arrays)
