"""Adding one call's gradients to the totals of `MultiSteps`, before its branch or after it."""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.compiling import compiled, once_per_shape
from gradxform.base.numerics import (
    bounded,
    bounded_sum,
    cast,
    has_at_least,
    is_inexact,
    largest_float,
    widen,
)
from gradxform.base.rounding import Noise, narrowed
from gradxform.base.squares import LARGE_LEAF
from gradxform.base.trees import (
    Leaves,
    require_shape,
)
from gradxform.base.types import Array, Tree
from gradxform.core.finishing import Places
from gradxform.core.traits import Traits
from gradxform.storage.slots import is_rounded, is_stored_array
from gradxform.storage.sparse import is_sparse


def reads_twice(traits: Traits, state: Any) -> bool:
    """Whether an optimizer is likely to reduce its gradient first, and so needs it stored."""
    if traits.rules is None or traits.rereads:
        return True
    rules = jax.tree.leaves(traits.rules)
    return (
        any(rule.measures for rule in rules)
        or not all(slot.mirrors_param for rule in rules for slot in rule.slots.values())
        or any(map(is_stored_array, jax.tree.leaves(state, is_stored_array)))
    )


def late_leaves(updates: Tree) -> Places:
    """The leaves that an accelerator is to gather after the branch that steps, not before it.

    One kernel then both gathers and applies the update, but the gradient must be kept until then.
    So these are only the largest, stacked layers and embeddings: a backward pass keeps them anyway.
    """
    leaves = Leaves(updates).values
    sizes = [g.size if has_at_least(g, LARGE_LEAF) and not is_sparse(g) else 0 for g in leaves]
    least = max(sum(sizes) // 16, 1)
    return Places(k for k, size in enumerate(sizes) if size >= least)


def _gathered(
    is_late: bool,
    totals: Tree,
    updates: Tree,
    late: Places,
    shares: Any,
    is_skipped: Any,
    calls: Any,
) -> Tree:
    """`totals` with one more gradient in, by `shares` of the old and the new. A sum has `None`s."""
    kept, added = shares
    leaves, noise = Leaves(updates), Noise.fresh(calls)

    @once_per_shape
    def gather(g: Any, total: Array, index: Any) -> Array:
        require_shape(g, total, "`state.acc_grads`")
        old = widen(total)
        g = cast(g.summed().to_dense() if is_sparse(g) else g, old.dtype)
        if is_skipped is not None:
            g = jnp.where(is_skipped, 0 if kept is None else old, g)
        if kept is None:
            if added is not None:
                g = jnp.where(jnp.isinf(g), g, bounded(cast(added, g.dtype) * g, largest_float(g)))
            new = bounded_sum(old, jnp.where(jnp.isinf(g), g, bounded(g, largest_float(g) / 2)))
        else:
            new = cast(kept * old + added * g, old.dtype)
        return (
            narrowed(new, total.dtype, noise.bits(new.shape, index)) if is_rounded(total) else new
        )

    def treat(g: Any, total: Any, index: int) -> Any:
        if g is None or not is_inexact(total):
            return total
        if index not in late:
            return total if is_late else gather(g, total, index)
        turns = [lambda: gather(g, total, index), lambda: total]
        return jax.lax.platform_dependent(cpu=turns[is_late], default=turns[not is_late])

    columns = leaves.align(totals, "`state.acc_grads`"), range(len(leaves.values))
    return leaves.rebuild(leaves.map(treat, *columns))


gathered_early = compiled(lambda *args: _gathered(False, *args))
gathered_late = compiled(lambda *args: _gathered(True, *args))
