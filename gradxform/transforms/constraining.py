"""Stages that hold the updates, or the parameters they lead to, to a constraint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.boxes import bare
from gradxform.base.checks import require, require_state
from gradxform.base.numerics import is_inexact, square
from gradxform.base.trees import Leaves, gradient_point
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.lift import lift
from gradxform.core.pair import transformation
from gradxform.core.reductions import mean, summed
from gradxform.core.traits import Stage
from gradxform.core.walk import map_updates


class ZeroNansState(NamedTuple):
    """For each leaf, whether its last update held a NaN."""

    found_nan: Tree


@transformation
def centralize() -> GradientTransformation:
    """Subtract from each slice along the first axis its own mean. Vectors are left alone.

    Yong et al., "Gradient centralization: a new optimization technique for deep neural
    networks", 2020.
    """

    def rule(g: Array) -> Array:
        return g - mean(g, tuple(range(1, g.ndim)), keepdims=True) if g.ndim > 1 else g

    return lift(rule, yields="gradient")


@transformation
def keep_params_nonnegative() -> GradientTransformation:
    """Stop each parameter at zero: `update = max(update, -p)`. It goes last in a chain."""

    def rule(g: Array, *, param: Array) -> Array:
        require(not jnp.iscomplexobj(g), "a complex number has no sign. Use `masked`.")
        # The parameter's dtype holds `-p` and 0 exactly, so no later rounding passes either.
        return jnp.where(g < -param, -param, g)

    return lift(rule, yields="gradient")


def _has_nan(g: Array) -> Array:
    # Squares cannot cancel into a NaN, and XLA sums them without storing them, unlike flags.
    return jnp.isnan(summed(square(g)))


def _without_nans(g: Array) -> Array:
    return jnp.where(jnp.isnan(g), 0, g)


@transformation
def zero_nans() -> GradientTransformation:
    """Replace NaN entries by zero, and note in the state which leaves had any. Infinity stays."""

    def init(params: Tree) -> ZeroNansState:
        # A flag must not inherit its parameter's box, which describes the sharding of an array.
        params = bare(gradient_point(params))
        return ZeroNansState(jax.tree.map(lambda _: jnp.zeros((), bool), params))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, ZeroNansState)
        leaves = Leaves(bare(updates))
        flags = leaves.align(state.found_nan, "`state.found_nan`")
        found = leaves.rebuild(
            _has_nan(g) if is_inexact(g) else jax.tree.map(jnp.zeros_like, flag)
            for g, flag in zip(leaves.values, flags, strict=True)
        )
        return map_updates(_without_nans, updates, params), ZeroNansState(found)

    return Stage(init, update, yields="gradient")
