"""Compensated (Kahan) summation into half-precision parameters."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.boxes import bare
from gradxform.base.checks import require, require_state
from gradxform.base.numerics import (
    dtype_of,
    is_inexact,
    is_narrow,
    safe_increment,
    widen,
    zero_count,
)
from gradxform.base.rounding import round_to
from gradxform.base.trees import Leaves, gradient_point, has_narrow_leaves, is_leaf, require_params
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.branching import where_open
from gradxform.core.finishing import in_dtypes_of
from gradxform.core.lift import lift
from gradxform.core.pair import stage, transformation
from gradxform.core.roles import replacing_steps
from gradxform.core.traits import Stage
from gradxform.storage.slots import Slot


class CompensationState(NamedTuple):
    """The step count, the residuals, and the inner state.

    `residual` is what each half-precision parameter has yet to receive, and `None` for the others.
    """

    count: Array  # type: ignore[assignment]
    residual: Tree
    inner_state: Any


class _Residual(NamedTuple):
    count: Array  # type: ignore[assignment]
    residual: Tree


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
    inner: AnyTransformation, residual_dtype: Any = None
) -> GradientTransformation:
    """Carry what rounding takes from each update of a half-precision parameter into the next.

        p' = round(p + u + r)
        r = (u + r) - (p' - p)

    This replaces the default stochastic rounding. A later stage that changes the updates brings
    that back. Parameters of float32 or wider are left alone, and keep no residual.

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
    return _compensating(stage(inner), Slot(dtype=residual_dtype), shows_residual=False)


def _compensating(inner: Stage, slot: Slot, shows_residual: bool) -> Stage:
    """With `shows_residual`, `inner` sees each parameter plus its residual."""

    def shown(params: Tree, residual: Tree) -> Tree:
        leaves = Leaves(params, "params")
        held = jax.tree.leaves(bare(residual), is_leaf)
        return leaves.rebuild(leaves.map(lambda p, r: p if r is None else widen(p) + r, held))

    def init(params: Tree) -> CompensationState:
        require(
            gradient_point(params) is params,
            "cannot follow two copies of the parameters. Put it inside `lookahead`.",
        )
        narrow = jax.tree.map(lambda p: None if _narrow_dtype(p) is None else p, params)
        return CompensationState(zero_count(), slot.first_values(narrow), inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, CompensationState)
        require_params(params)
        point = shown(params, state.residual) if shows_residual else params
        updates, inner_state = inner.update(updates, state.inner_state, point, **extra)
        residual, leaves, gate = state.residual, Leaves(updates), extra.get("only_if")
        dtypes = [_narrow_dtype(param) for param in leaves.align(params, "`params`")]
        values = leaves.values
        for dtype in dict.fromkeys(dtype for dtype in dtypes if dtype is not None):
            chosen = [u if its is dtype else None for u, its in zip(values, dtypes, strict=True)]
            carry = lift(functools.partial(_carry, dtype), _Residual, residual=slot)
            steps, (_, residual) = carry.update(
                leaves.rebuild(chosen), _Residual(state.count, residual), params, only_if=gate
            )
            steps = Leaves(in_dtypes_of(steps, params)).values
            values = [u if step is None else step for u, step in zip(values, steps, strict=True)]
        count = where_open(gate, safe_increment(state.count), state.count)
        return leaves.rebuild(values), CompensationState(count, residual, inner_state)

    claims = {"takes_sparse_rows": True, "takes_gate": True, "rereads": True}
    yields = replacing_steps(inner.traits.yields, "exact step")
    return inner.wrapped(init, update, "inner_state", yields=yields, **claims)


def with_exact_params(tx: Stage) -> Stage:
    """For a method that reads its past steps from the parameters, and so needs all their digits.

    Half-precision parameters get a residual, as in `compensate_rounding`, which `tx` sees too.
    """
    careful = stage(_compensating(tx, Slot(exact=True), shows_residual=True))

    def own(state: Any) -> Any:
        return state.inner_state if hasattr(state, "residual") else state

    def init(params: Tree) -> Any:
        return (careful if has_narrow_leaves(params) else tx).init(gradient_point(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        chosen = stage(tx) if own(state) is state else careful
        return chosen.update(updates, state, gradient_point(require_params(params)), **extra)

    members, rate = tx.traits.members, tx.traits.rate
    return Stage(init, update, **vars(tx.traits)).declaring(
        rules=None,
        members=members and (lambda state, params: members(own(state), params)),
        rate=rate and (lambda state: rate(own(state))),
    )
