"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Count, Domain, require, require_state
from gradxform.base.numerics import safe_increment, widen, zero_count
from gradxform.base.trees import states_in
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Scalar, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Member
from gradxform.core.walk import map_updates, multiply
from gradxform.wrappers.finite import are_finite, update_if

Scale = Annotated[Scalar, Domain("a number in [1, 2**100]", lambda x: (x >= 1) & (x <= 2.0**100))]


class LossScalingState(NamedTuple):
    """The scale for the next loss, the good steps since it changed, and all steps skipped."""

    loss_scale: Array
    good_steps: Array
    skipped_steps: Array
    inner_state: Any


@transformation
def with_loss_scaling(
    inner: AnyTransformation,
    initial_scale: Scale = 2.0**15,
    growth_interval: Count = 2000,
    factor: Scale = 2.0,
    max_scale: Scale = 2.0**24,
) -> GradientTransformation:
    """Take the gradients of `scale_loss(loss, state)`, and unscale them in float32 for `inner`.

    A step whose gradients are not finite is skipped, and lowers the scale.

    Micikevicius et al., "Mixed precision training", 2018.

    Args:
        inner: The whole optimizer, clipping included.
        initial_scale: The first scale. A power of two changes no digits.
        growth_interval: How many good steps in a row raise the scale.
        factor: What the scale is multiplied or divided by; 1 keeps it fixed.
        max_scale: The largest scale. The smallest is 1.
    """
    require(initial_scale <= max_scale, "`initial_scale` must be at most `max_scale`.")
    inner = stage(inner)

    def init(params: Tree) -> LossScalingState:
        scale = jnp.array(initial_scale, jnp.float32)
        return LossScalingState(scale, zero_count(), zero_count(), inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, LossScalingState)
        is_finite, scale = are_finite(updates, params), state.loss_scale
        updates = _unscaled(updates, params, state)
        updates, inner_state = update_if(
            is_finite, inner, updates, state.inner_state, params, extra
        )
        good = jnp.where(is_finite, safe_increment(state.good_steps), 0)
        grows = good >= growth_interval
        scale = jnp.where(is_finite, jnp.where(grows, scale * factor, scale), scale / factor)
        return updates, LossScalingState(
            jnp.clip(scale, 1, max_scale).astype(jnp.float32),
            jnp.where(grows, 0, good),
            jnp.where(is_finite, state.skipped_steps, safe_increment(state.skipped_steps)),
            inner_state,
        )

    def members(state: Any, params: Tree) -> list[Member]:
        def feed(updates: Tree, params: Tree) -> tuple[Tree, Tree]:
            return _unscaled(updates, params, state), params

        return [Member(inner, state.inner_state, feed=feed)]

    def stepped(old: Any, new: Any, extra: Any) -> Array:
        return new.skipped_steps == old.skipped_steps

    return inner.wrapped(init, update, members=members, stepped=stepped, takes_sparse_rows=True)


def _unscaled(updates: Tree, params: Tree, state: LossScalingState) -> Tree:
    # XLA would store a quotient, but works a product out where it is read.
    return map_updates(multiply, updates, params, 1 / state.loss_scale)


def scale_loss(loss: Scalar, state: Any) -> Array:
    """`loss`, in at least float32, times the scale of the `with_loss_scaling` within `state`."""
    found = states_in(state, LossScalingState)
    require(
        len(found) == 1,
        f"scale_loss: `state` must come from one `with_loss_scaling`, but holds {len(found)}. "
        "Wrap the whole optimizer in it.",
    )
    wide = widen(loss)
    return wide * jnp.asarray(found[0].loss_scale[...], wide.dtype)
