"""Fast weights that are pulled back toward slow ones."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import Count, Fraction, require, require_state
from gradxform.base.numerics import dtype_of, is_narrow, widen, zero_count
from gradxform.base.rounding import Noise, round_to
from gradxform.base.shards import split_like
from gradxform.base.trees import Leaves, gradient_point, is_trained
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.applying import apply_updates
from gradxform.core.calling import without_temporaries
from gradxform.core.counts import is_rounding, step_noise
from gradxform.core.pair import stage, transformation
from gradxform.core.walk import checked_updates


class LookaheadParams(NamedTuple):
    """Two copies of the parameters. Gradients are taken at `fast`; evaluate at `slow`."""

    fast: Tree
    slow: Tree

    @classmethod
    def init_synced(cls, params: Tree) -> "LookaheadParams":
        """Start both copies at `params`, in separate buffers."""
        return cls(params, jax.tree.map(jnp.array, params))

    @property
    def gradient_point(self) -> Tree:
        """The copy that every other stage is to see."""
        return self.fast


class LookaheadState(NamedTuple):
    """The fast optimizer's state, and its steps since the two copies last met."""

    fast_state: Any
    steps_since_sync: Array


def _meeting_point(slow: Array, change: Array, index: int, state: Any) -> Array:
    """`slow + change` for half-precision copies, rounded once so that both land on it."""
    # Not stratified: `change` depends on the last steps' noise, and this must not.
    noise = step_noise(state, is_stratified=False) or Noise.from_data([slow])
    return round_to(widen(slow) + change, slow.dtype, noise.bits_for(change, index))


def _reset(condition: Array, fresh: Any, state: Any) -> Any:
    # Rounding noise that started over at each reset would repeat, and so be biased.
    return jax.tree.map(
        lambda old, new: (
            old if is_rounding(old) else jnp.where(condition, split_like(new, old), old)
        ),
        state,
        fresh,
        is_leaf=is_rounding,
    )


@transformation
def lookahead(
    fast_optimizer: AnyTransformation,
    sync_period: Count,
    slow_step_size: Fraction,
    reset_state: bool = False,
) -> GradientTransformation:
    """Step the fast weights with `fast_optimizer`, and after every `sync_period` steps set

        slow = slow + slow_step_size (fast - slow)        fast = slow

    `params` and the updates are `LookaheadParams`; the gradients are those of `params.fast` alone.
    It must be the last stage, or the copies will not meet.

    Zhang et al., "Lookahead optimizer: k steps forward, 1 step back", 2019.

    Args:
        fast_optimizer: Any optimizer.
        sync_period: The number of fast steps for each slow one.
        slow_step_size: How far the slow weights move toward the fast.
        reset_state: Start `fast_optimizer` anew, schedules included, where the copies meet.
    """
    inner = stage(fast_optimizer)

    def init(params: Tree) -> LookaheadState:
        return LookaheadState(inner.init(gradient_point(params)), zero_count())

    def advance(updates: Tree, held: Any, params: Tree, *, syncs: Array, extra: Any) -> Any:
        """Both copies' updates. The slow one's is returned as state, since it is applied first."""
        steps, fast_state = inner.update(updates, held[0], params, **extra)

        def both(index: int, u: Any, fast: Any, slow: Any) -> tuple[Any, Any]:
            if not is_trained(u, fast):
                return u, u
            change = slow_step_size * jnp.where(syncs, widen(fast) - widen(slow) + u, -0.0)
            if is_narrow(dtype_of(slow)):
                target = _meeting_point(slow, change, index, fast_state)
                change = target - widen(slow)
            else:
                # XLA reads this from the new slow weights, so need not keep the old ones.
                target = slow + change
            return jnp.where(syncs, target - widen(fast), u), change

        leaves = Leaves(checked_updates(steps, params))
        copies = leaves.align(params, "`params.fast`"), leaves.align(held[1], "`params.slow`")
        rows = list(map(both, itertools.count(), leaves.values, *copies))
        fast, slow = (leaves.rebuild(row[k] for row in rows) for k in range(2))
        return fast, (fast_state, slow)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, LookaheadState)
        require(
            hasattr(params, "fast") and hasattr(params, "slow"),
            "`params` must hold both copies: start from `LookaheadParams.init_synced(params)`.",
        )
        count = state.steps_since_sync + 1
        syncs = count >= sync_period
        held = state.fast_state, params.slow
        # The step cannot be worked out twice from moments that are about to be reset.
        run = functools.partial(advance, updates, held, params.fast, syncs=syncs, extra=extra)
        fast, (fast_state, slow) = run() if reset_state else without_temporaries(run, updates, held)
        if reset_state:
            fast_state = _reset(syncs, inner.init(apply_updates(params.fast, fast)), fast_state)
        # Another library's pair of copies needs updates of its own class.
        pair: Any = type(params) if isinstance(params, tuple) else LookaheadParams
        return pair(fast, slow), LookaheadState(fast_state, jnp.where(syncs, 0, count))

    return inner.wrapped(init, update, "fast_state")
