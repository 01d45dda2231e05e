"""Running part of an update at some steps only."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.compiling import compiled
from gradxform.base.numerics import is_inexact
from gradxform.base.settings import using
from gradxform.base.types import Tree


def either(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, except on a known condition, where that would compile anew at each call.

    If one branch passes state through, make it `if_false`.
    """
    if not isinstance(condition, jax.core.Tracer):
        return if_true() if condition else if_false()

    def straight() -> Any:
        return jax.lax.cond(condition, if_true, if_false)

    def crossed() -> Any:
        return jax.lax.cond(jnp.logical_not(condition), if_false, if_true)

    with using(rereading=False):  # A rewrite of the trace outside does not reach into a branch.
        if jax.__version_info__ >= (0, 12, 2):
            return straight()
        # Older XLA copies what the later branch passes through, and on CUDA that is the false one.
        return jax.lax.platform_dependent(cuda=crossed, default=straight)


def when(condition: Any, run: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`run()` if a condition holds that is mostly false, else `otherwise`.

    Under `vmap`, `lax.cond` would run it at every step. This runs it when some member is due.
    """
    return when_gated(condition, lambda gate: where_open(gate, run(), otherwise), otherwise)


def when_gated(condition: Any, run: Callable[[Any], Tree], otherwise: Tree) -> Tree:
    """`when`, for a `run(gate)` that itself returns `otherwise` where its gate is false."""
    if not isinstance(condition, jax.core.Tracer):
        return run(None) if condition else otherwise
    return either(_for_any(condition), lambda: run(_for_each(condition)), lambda: otherwise)


_for_any = jax.custom_batching.custom_vmap(lambda condition: condition)
_for_any.def_vmap(lambda size, is_mapped, condition: (_for_any(condition.any()), False))

# Inside the branch the condition is known to hold, unless `vmap` has given it several values.
_for_each = jax.custom_batching.custom_vmap(lambda condition: jnp.array(True))
_for_each.def_vmap(lambda size, is_mapped, condition: (condition, is_mapped[0]))


def where_open(gate: Any, new: Tree, old: Tree) -> Tree:
    """`new` where `gate` is true or is `None`, else `old`."""
    if not isinstance(gate, jax.core.Tracer):
        return new if gate is None or gate else old
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(gate, a, b), new, old)


@compiled
def zero_unless(condition: Any, tree: Tree) -> Tree:
    """The real and complex leaves where `condition` holds, else zeros, even in place of NaN."""
    # The condition is the zero. XLA would share a constant one with the zeros that gradients start
    # from, and store an array of them.
    return _filled_unless(condition, tree, condition)


@compiled
def idle_unless(condition: Any, updates: Tree) -> Tree:
    """The same with negative zeros. Adding those changes no bit, so a CPU skips the whole loop."""
    return _filled_unless(condition, updates, -0.0)


def _filled_unless(condition: Any, tree: Tree, value: Any) -> Tree:
    return jax.tree.map(lambda x: jnp.where(condition, x, value) if is_inexact(x) else x, tree)
