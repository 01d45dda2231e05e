"""Changing how state is laid out in memory, and nothing else."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import require
from gradxform.base.settings import settings, using, with_settings
from gradxform.base.types import AnyTransformation, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation


@transformation
def flatten(inner: AnyTransformation) -> GradientTransformation:
    """Keep the state of small leaves in one vector, which is quicker when there are hundreds.

    It packs unsharded leaves of up to 4,096 entries, for elementwise rules. Larger leaves, and
    stages that take a norm per leaf, go on as they are, so the numbers do not change.
    """
    inner = stage(inner)

    def init(params: Tree) -> Any:
        with using(packs=settings().packs is not False):
            return inner.init(params)

    update = with_settings(inner.update, packs=True)
    return inner.wrapped(init, update, takes_sparse_rows=True, takes_gate=True)


@transformation
def compress_state(inner: AnyTransformation, dtype: Any = jnp.int8) -> GradientTransformation:
    """Store the moments of `inner`'s rules in one byte (`jnp.int8`) or two (`jnp.bfloat16`).

    Rounding is stochastic, so slow averages neither stall nor drift. Leaves of fewer than 4,096
    entries stay in float32, and so does any state that is not a rule's slot.
    """
    is_known = dtype in (jnp.int8, jnp.bfloat16, "int8", "bfloat16")
    require(is_known, f"`dtype` must be jnp.int8 or jnp.bfloat16, but is {dtype!r}.")
    inner = stage(inner)
    # `update` may call `init` too, to reset a member.
    init, update = (with_settings(half, storage=np.dtype(dtype)) for half in inner)
    # The rules see from their state how it is stored, so can share a walk with their neighbours.
    claims = {"rules": inner.traits.rules, "rereads": inner.traits.rereads}
    return inner.wrapped(init, update, takes_sparse_rows=True, takes_gate=True, **claims)
