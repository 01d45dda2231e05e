"""Slowly following copies of the parameters, such as target networks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import WrongType, require, require_within
from gradxform.base.compiling import compiled
from gradxform.base.numerics import cast, dtype_of, is_inexact, real_dtype, working_dtype
from gradxform.base.rounding import Noise, data_noises
from gradxform.base.trees import Leaves, has_narrow_leaves, is_numeric
from gradxform.base.types import Array, Scalar, Tree
from gradxform.storage.sparse import densified
from gradxform.tree.moments import in_dtype


def _follow(rule: Callable[[Any, Any], Any], new_tensors: Tree, old_tensors: Tree) -> Tree:
    def checked(new: Any, old: Any) -> Any:
        if not is_numeric(new):
            return new
        if jnp.shape(new) != jnp.shape(old):
            raise WrongType(
                f"the shape is {jnp.shape(new)}, but `old_tensors` has {jnp.shape(old)}."
            )
        return rule(new, old)

    leaves, old_tensors = Leaves(densified(new_tensors), "new_tensors"), densified(old_tensors)
    return leaves.rebuild(leaves.map(checked, leaves.align(old_tensors, "`old_tensors`")))


@compiled
def _blend(new: Array, old: Array, step_size: Scalar, noise: Noise | None) -> Array:
    dtype = working_dtype(new, old)
    a, b, step = cast(new, dtype), cast(old, dtype), cast(step_size, real_dtype(dtype))
    # Starting from the nearer end makes steps of 0 and 1 exact, and leaves equal values alone.
    blend = jnp.where(step < 0.5, b + step * (a - b), a - (1 - step) * (a - b))
    blend = jnp.where(jnp.isfinite(a - b), blend, step * a + (1 - step) * b)
    return in_dtype(blend, old, dtype_of(old) if is_inexact(old) else dtype, noise)


_data_noises = compiled(data_noises)


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: Scalar) -> Tree:
    """`step_size new + (1 - step_size) old`, in the dtypes of `old_tensors`.

    Integer leaves cannot be averaged, and are taken from `new_tensors`. Half-precision results
    are rounded stochastically, with noise drawn from the values, so that small steps count on
    average. A tree of only a few entries stops short if `new_tensors` never changes, since equal
    inputs must give equal results: float32 `old_tensors` avoid that.
    """
    require_within(step_size, 0, 1, "`step_size` must be in [0, 1].")
    narrow = [old for old in jax.tree.leaves(old_tensors) if has_narrow_leaves(old)]
    noises = dict(zip(map(id, narrow), _data_noises(narrow) if narrow else (), strict=True))
    return _follow(
        lambda new, old: (
            _blend(new, old, step_size, noises.get(id(old))) if is_inexact(new) else new
        ),
        new_tensors,
        old_tensors,
    )


def periodic_update(new_tensors: Tree, old_tensors: Tree, steps: Any, update_period: Any) -> Tree:
    """`new_tensors` if `steps` is a multiple of `update_period`, else `old_tensors`."""
    require(update_period >= 1, "`update_period` must be at least 1.")
    is_due = steps % update_period == 0

    def pick(new: Any, old: Any) -> Array:
        return jnp.where(is_due, cast(new, dtype_of(old)) if is_inexact(old) else new, old)

    return _follow(pick, new_tensors, old_tensors)
