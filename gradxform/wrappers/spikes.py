"""Skipping the steps at which the gradient or the loss jumps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import Count, Positive, require, require_state
from gradxform.base.numerics import safe_increment, zero_count
from gradxform.base.trees import Leaves
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Scalar, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import global_norm, norm
from gradxform.sharding.dividing import mesh_of
from gradxform.wrappers.finite import update_if

_FEWEST = 10  # With fewer values than this, their spread says too little.
_LEAST_SPREAD = 0.01  # Of the mean, so that a slight rise after equal values is no spike.
_LARGEST = 1e36  # Differences of recorded values must not overflow.


class SpikeHistory(NamedTuple):
    """Recent values, newest first; which of them were spikes; and how many there are so far."""

    values: Array
    were_spikes: Array
    length: Array


class SkipSpikesState(NamedTuple):
    """Whether the last step was skipped, how many were in all, and recent norms and losses."""

    last_skipped: Array
    total_skipped: Array
    norms: SpikeHistory
    losses: SpikeHistory
    inner_state: Any


def _no_history(window: int, mesh: Any) -> SpikeHistory:
    arrays = jnp.zeros(window, jnp.float32), jnp.zeros(window, bool)
    if mesh is not None and mesh.explicit_axes:  # As a step returns them, or it compiles twice.
        arrays = jax.sharding.reshard(arrays, jax.NamedSharding(mesh, jax.P(None)))
    return SpikeHistory(*arrays, zero_count())


def _judged(history: SpikeHistory, value: Scalar, sigmas: Scalar) -> tuple[Array, SpikeHistory]:
    """Whether `value` is a spike or not finite, and the history with it in, if it is finite."""
    values, were_spikes, length = history
    value, window = jax.lax.stop_gradient(jnp.asarray(value, values.dtype)), len(values)
    # One large spike would hide the next, so they count only once they are too many to be spikes.
    is_lasting = were_spikes.sum() > window // 8
    counts = (jnp.arange(window) < length) & (is_lasting | ~were_spikes)
    size = jnp.maximum(counts.sum(), 2)
    mean = jnp.where(counts, values / jnp.maximum(counts.sum(), 1), 0).sum()
    spread = norm(jnp.where(counts, values - mean, 0)) / jnp.sqrt(size - 1)
    limit = mean + sigmas * jnp.maximum(spread, _LEAST_SPREAD * jnp.abs(mean))
    recorded, is_finite = jnp.clip(value, -_LARGEST, _LARGEST), jnp.isfinite(value)
    is_spike = (length >= min(_FEWEST, window)) & (recorded > limit)

    def pushed(newest: Array, old: Array) -> Array:
        return jnp.where(is_finite, jnp.concatenate([newest[None], old[:-1]]), old)

    length = jnp.minimum(length + is_finite, window)
    new = SpikeHistory(pushed(recorded, values), pushed(is_spike, were_spikes), length)
    return is_spike | ~is_finite, new


@transformation
def skip_spikes(
    inner: AnyTransformation, window: Count = 128, sigmas: Positive = 6.0
) -> GradientTransformation:
    """Skip a step whose gradient norm, or loss, lies far above the recent ones or is not finite.

    A skipped step returns zeros, leaves `inner`'s state alone, and adds one to
    `state.total_skipped`. To have the loss watched too, pass it to `update` as `value=`. The first
    ten finite values are always accepted. Put any clipping inside.

    Args:
        inner: The optimizer.
        window: How many recent values to compare with. Spikes are left out of those until they
            fill an eighth of the window, so that a lasting rise is accepted after that many steps.
        sigmas: How many standard deviations above their mean make a spike. The deviation counts as
            at least 1% of the mean.
    """
    is_size = isinstance(window, int) and window >= 2
    require(is_size, f"`window` must be an integer >= 2, but is {window!r}.")
    inner = stage(inner)

    def init(params: Tree) -> SkipSpikesState:
        norms, losses = (_no_history(window, mesh_of(params)) for _ in range(2))
        return SkipSpikesState(jnp.array(False), zero_count(), norms, losses, inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, SkipSpikesState)
        size, losses = global_norm(Leaves(updates).trained(params)), state.losses
        skips, norms = _judged(state.norms, size, sigmas)
        if (loss := extra.get("value")) is not None:
            require(not jnp.ndim(loss), f"`value` must be one loss, not {jnp.shape(loss)} of them.")
            is_spike, losses = _judged(losses, loss, sigmas)
            skips |= is_spike
        updates, inner_state = update_if(~skips, inner, updates, state.inner_state, params, extra)
        total = jnp.where(skips, safe_increment(state.total_skipped), state.total_skipped)
        return updates, SkipSpikesState(skips, total, norms, losses, inner_state)

    def stepped(old: Any, new: Any, extra: Any) -> Array:
        return ~new.last_skipped

    return inner.wrapped(init, update, "inner_state", stepped=stepped, takes_sparse_rows=True)
