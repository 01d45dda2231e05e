"""Running part of an update at some steps only."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.compiling import compiled, is_compiling
from gradxform.base.numerics import is_inexact
from gradxform.base.types import Tree
from gradxform.core.walk import gated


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

    if jax.__version_info__ >= (0, 12, 2):
        return straight()
    # Older XLA copies what the later branch passes through, and on CUDA that is the false one.
    return jax.lax.platform_dependent(cuda=crossed, default=straight)


def when(condition: Any, run: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`run()` if a condition holds that is mostly false, else `otherwise`.

    Under `vmap`, `lax.cond` would run it at every step. This runs it when some member is due.
    """
    if not isinstance(condition, jax.core.Tracer):
        return run() if condition else otherwise

    def where_due() -> Tree:
        with only_if(_for_each(condition)) as choose:
            return choose(run(), otherwise)

    return either(_for_any(condition), where_due, lambda: otherwise)


@contextlib.contextmanager
def only_if(condition: Any) -> Iterator[Callable[[Tree, Tree], Tree]]:
    """Inside, rules keep their slots unless `condition`. `choose(new, old)` does the rest so."""

    def choose_leaf(new: Any, old: Any) -> Any:
        return new if id(new) in obeyed or new is old else jnp.where(condition, new, old)

    def choose(new: Tree, old: Tree) -> Tree:
        if isinstance(condition, jax.core.Tracer):
            return jax.tree.map(choose_leaf, new, old)
        return new if condition else old

    with gated(condition if is_compiling() else None) as obeyed:
        yield choose


_for_any = jax.custom_batching.custom_vmap(lambda condition: condition)
_for_any.def_vmap(lambda size, is_mapped, condition: (_for_any(condition.any()), False))

# Inside the branch the condition is known to hold, unless `vmap` has given it several values.
_for_each = jax.custom_batching.custom_vmap(lambda condition: jnp.array(True))
_for_each.def_vmap(lambda size, is_mapped, condition: (condition, is_mapped[0]))


@compiled
def zero_unless(condition: Any, tree: Tree) -> Tree:
    """The real and complex leaves where `condition` holds, else zeros, even in place of NaN."""
    return _filled_unless(condition, tree, 0.0)


@compiled
def idle_unless(condition: Any, updates: Tree) -> Tree:
    """The same with negative zeros. Adding those changes no bit, so a CPU skips the whole loop."""
    return _filled_unless(condition, updates, -0.0)


def _filled_unless(condition: Any, tree: Tree, value: float) -> Tree:
    return jax.tree.map(lambda x: jnp.where(condition, x, value) if is_inexact(x) else x, tree)
