"""Moving averages of trees, for transformations written by hand.

Arithmetic is float32 or wider. A result has the dtype that its gradient and moment promote to. If
that is a half-precision one it is rounded stochastically, but a float32 moment is more accurate.
A `SparseRows` counts as its whole table, so every row of its moment decays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base import numerics
from gradxform.base.numerics import cast, dtype_of, is_inexact, is_narrow, widen
from gradxform.base.rounding import Noise, narrowed
from gradxform.base.trees import is_leaf, require_shape, shape_of
from gradxform.base.types import Array, Scalar, Tree
from gradxform.storage.sparse import densified


def _capped(x: Array, limit: float) -> Array:
    return jnp.where(jnp.isfinite(x), numerics.bounded(x, limit), x)


def in_dtype(new: Array, old: Any, dtype: Any, noise: Noise | None = None) -> Array:
    """`new` as `dtype`. A narrow float is rounded without bias, with noise from the data."""
    if not is_narrow(dtype):
        return new.astype(dtype)
    noise = noise or Noise.from_data([jnp.asarray(old)])
    return narrowed(new, dtype, noise.bits_for(new, 0))


def _update(
    rule: Callable[[Array, Array], Array], updates: Tree, moments: Tree, real: bool
) -> Tree:
    def one(g: Any, moment: Any) -> Any:
        if g is None:
            return None
        if dtype_of(g) == jax.dtypes.float0 or not (is_inexact(g) or is_inexact(moment)):
            return moment
        if shape_of(g) and shape_of(moment):
            require_shape(g, moment, "`moments`")
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(jnp.real(g) if real else g, moment)
            wide = numerics.working_dtype(g, moment)
            g = cast(g, wide if jnp.iscomplexobj(g) else numerics.real_dtype(wide))
            new = rule(g, widen(moment))
        return in_dtype(new, moment, dtype)

    return jax.tree.map(one, densified(updates), densified(moments), is_leaf=is_leaf)


def _in_range(g: Array, order: Any) -> Array:
    """A finite gradient capped where its power would overflow."""
    if isinstance(order, int | float) and order > 1:
        return _capped(g, (float(jnp.finfo(g.dtype).max) / 2) ** (1 / order))
    return g


def _average(moment: Array, value: Array, decay: Scalar) -> Array:
    # A half-precision decay would round `1 - decay` again.
    return numerics.moving_average(
        moment, value, decay if isinstance(decay, float) else widen(decay)
    )


def update_moment(updates: Tree, moments: Tree, decay: Scalar, order: Scalar) -> Tree:
    """`decay m + (1 - decay) g^order`."""

    def rule(g: Array, moment: Array) -> Array:
        return _average(moment, _in_range(g, order) ** order, decay)

    return _update(rule, updates, moments, real=False)


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: Scalar) -> Tree:
    """`decay m + (1 - decay) |g|^order`."""

    def rule(g: Array, moment: Array) -> Array:
        g = _in_range(g, order)
        is_square = isinstance(order, int | float) and order == 2
        return _average(moment, numerics.square(g) if is_square else jnp.abs(g) ** order, decay)

    return _update(rule, updates, moments, real=True)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """`max(decay m, |g| + eps)`."""
    return _update(lambda g, m: jnp.maximum(decay * m, jnp.abs(g) + eps), updates, moments, True)


def bias_correction(moment: Tree, decay: Scalar, count: Any) -> Tree:
    """`m / (1 - decay^count)`, in each leaf's dtype, and accurate for a decay close to one."""
    weight = numerics.average_weight(decay, jnp.asarray(count, float))

    def correct(leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        return (widen(leaf) / weight.astype(numerics.working_dtype(leaf))).astype(dtype_of(leaf))

    return jax.tree.map(correct, moment)
