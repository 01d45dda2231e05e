"""Compensated (Kahan) summation into half-precision parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import require, require_state
from gradxform.base.numerics import dtype_of, is_inexact, is_narrow, safe_increment, zero_count
from gradxform.base.rounding import round_to
from gradxform.base.settings import using
from gradxform.base.trees import Leaves, require_params
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.applying import CompensationState, in_dtypes_of
from gradxform.core.pair import stage, transformation
from gradxform.core.passes import Pass
from gradxform.core.walk import in_place, walk
from gradxform.storage.slots import Slot
from gradxform.storage.sparse import takes_sparse_rows


def _carry(dtype: Any, update: Array, residual: Array, *, param: Array) -> tuple[Array, Array]:
    nearest = functools.partial(round_to, dtype=dtype, noise=None)
    owed = update + residual
    # A small step leads exactly to a value of `dtype`, which leaves the adder nothing to round.
    step = nearest(nearest(param + owed) - param)
    return step, owed - (nearest(param + step) - param)


def _narrow_dtype(param: Any) -> Any:
    return dtype_of(param) if is_inexact(param) and is_narrow(dtype_of(param)) else None


@transformation
def compensate_rounding(
    inner: GradientTransformation, residual_dtype: Any = None
) -> GradientTransformation:
    """Carry what rounding takes from each update of a half-precision parameter into the next.

        p' = round(p + u + r)
        r = (u + r) - (p' - p)

    This replaces the default stochastic rounding. Nothing that changes the updates may follow it.
    Parameters of float32 or wider are left alone, and keep no residual.

    Kahan, "Further remarks on reducing truncation errors", 1965. Zamirai et al., "Revisiting
    BFloat16 training", 2020.

    Args:
        inner: An optimizer, learning rate included.
        residual_dtype: How to store `r`; by default, in float32. `jnp.bfloat16` halves that.
    """
    require(
        residual_dtype in (None, jnp.float32, jnp.bfloat16, "float32", "bfloat16"),
        f"`residual_dtype` must be jnp.float32 or jnp.bfloat16, but is {residual_dtype!r}.",
    )
    inner, slot = stage(inner), Slot(dtype=residual_dtype)

    def init(params: Tree) -> CompensationState:
        def first(param: Any) -> Any:
            return (
                None if _narrow_dtype(param) is None else slot.compressed(slot.first_value(param))
            )

        return CompensationState(zero_count(), jax.tree.map(first, params), inner.init(params))

    @takes_sparse_rows
    @in_place
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, CompensationState)
        require_params(params)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        count, residual, leaves = safe_increment(state.count), state.residual, Leaves(updates)
        dtypes = [_narrow_dtype(param) for param in leaves.align(params, "`params`")]
        values = leaves.values
        for dtype in dict.fromkeys(dtype for dtype in dtypes if dtype is not None):
            chosen = [u if its is dtype else None for u, its in zip(values, dtypes, strict=True)]
            rule = functools.partial(_carry, dtype)
            one = Pass(rule, {"residual": slot}, {"residual": residual}, count=count)
            with using(packs=False):
                steps = Leaves(in_dtypes_of(walk([one], leaves.rebuild(chosen), params), params))
            values = [u if s is None else s for u, s in zip(values, steps.values, strict=True)]
            residual = one.values["residual"]
        return leaves.rebuild(values), CompensationState(count, residual, inner_state)

    return GradientTransformation(init, update)
