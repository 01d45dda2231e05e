"""Changing how state is laid out in memory, and nothing else."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import require
from gradxform.base.compiling import is_compiling
from gradxform.base.settings import using
from gradxform.base.trees import structure_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.pair import planner, stage, transformation
from gradxform.core.walk import Leafwise
from gradxform.storage.slots import convert, is_stored_array
from gradxform.storage.sparse import takes_sparse_rows
from gradxform.transforms.scaling import with_rounding_of


def _with_settings(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    @takes_sparse_rows
    def call(*args: Any, **kwargs: Any) -> Any:
        with using(**settings):
            return function(*args, **kwargs)

    return call


@transformation
def flatten(inner: GradientTransformation) -> GradientTransformation:
    """Keep the state of small leaves in one vector, which is quicker when there are hundreds.

    It packs unsharded leaves of up to 4,096 entries, for elementwise rules. Larger leaves, and
    stages that take a norm per leaf, go on as they are, so the numbers do not change.
    """
    return GradientTransformation(*(_with_settings(half, packs=True) for half in stage(inner)))


@transformation
def compress_state(inner: GradientTransformation, dtype: Any = jnp.int8) -> GradientTransformation:
    """Store the moments of `inner`'s rules in one byte (`jnp.int8`) or two (`jnp.bfloat16`).

    Rounding is stochastic, so slow averages neither stall nor drift. Leaves of fewer than 4,096
    entries stay in float32, and so does any state that is not a rule's slot.
    """
    is_known = dtype in (jnp.int8, jnp.bfloat16, "int8", "bfloat16")
    require(is_known, f"`dtype` must be jnp.int8 or jnp.bfloat16, but is {dtype!r}.")
    init, update = stage(inner)
    # The rules see from their state how it is stored, so can share a walk with their neighbours.
    plan = planner(inner) if is_compiling() else None
    init = _with_settings(init, storage=np.dtype(dtype))
    return GradientTransformation(init, Leafwise(plan) if plan else update)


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
