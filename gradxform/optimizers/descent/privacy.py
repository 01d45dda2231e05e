"""Differentially private training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Leaves,
    NonNegative,
    Rate,
    Stage,
    Tree,
    chain,
    checked_updates,
    first_key,
    is_inexact,
    is_trained,
    is_zero,
    require,
    require_key,
    require_state,
    split_key,
    transformation,
    widen,
)
from gradxform.optimizers.descent.sgd import optional_trace
from gradxform.transforms.per_example import per_example_global_norm_clip
from gradxform.transforms.scaling import scale_by_learning_rate


class DifferentiallyPrivateAggregateState(NamedTuple):
    """The next random key, as `jax.random.key_data`. Whoever has it can remove the noise."""

    rng_key: Array


def _normal(key: Array, like: Array) -> Array:
    """Noise of unit variance in each real coordinate, of which a complex entry has two."""
    noise = jax.random.normal(key, like.shape, like.dtype)
    return 2**0.5 * noise if jnp.iscomplexobj(like) else noise


@transformation
def differentially_private_aggregate(
    l2_norm_clip: NonNegative, noise_multiplier: NonNegative, key: Array | int | None = None
) -> GradientTransformation:
    """Average clipped per-example gradients, with Gaussian noise. It comes first in a chain.

        update = (sum of g min(1, l2_norm_clip / ‖g‖) + noise) / batch size

    Every leaf has a leading batch axis, as from `jax.vmap(jax.grad(loss))`.

    Abadi et al., "Deep learning with differential privacy", 2016.

    Args:
        l2_norm_clip: The largest norm of one example's gradient.
        noise_multiplier: The noise's standard deviation, in units of `l2_norm_clip`.
        key: A random key or an integer seed, to be kept secret. Required if there is noise.
    """
    require(
        key is not None or is_zero(noise_multiplier),
        "noise from a default key gives no privacy. Pass a secret `key`.",
    )
    seed = 0 if key is None else key
    require_key(seed, "key")

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, DifferentiallyPrivateAggregateState)
        wide = jax.tree.map(lambda g: widen(g) if is_inexact(g) else g, updates)
        sums = Leaves(checked_updates(per_example_global_norm_clip(wide, l2_norm_clip)[0], params))
        batches = jax.tree.leaves(updates)
        following, keys = split_key(state.rng_key, seed, len(batches))
        draws = zip(keys, batches, strict=True)

        def average(total: Any, param: Any) -> Any:
            if total is None:
                return None
            own, batch = next(draws)
            if not is_trained(total, param):
                return total
            if not is_zero(noise_multiplier):
                deviation = jnp.asarray(l2_norm_clip * noise_multiplier, total.real.dtype)
                total = total + deviation * _normal(own, total)
            return total / max(len(batch), 1)

        means = sums.rebuild(map(average, sums.values, sums.align_params(params)))
        return means, DifferentiallyPrivateAggregateState(following)

    return Stage(
        lambda params: DifferentiallyPrivateAggregateState(first_key(seed)),
        update,
        yields="gradient",
    )


@transformation
def dpsgd(
    learning_rate: Rate,
    l2_norm_clip: NonNegative,
    noise_multiplier: NonNegative,
    key: Array | int | None = None,
    momentum: Decay | None = None,
    nesterov: bool = False,
) -> GradientTransformation:
    """DP-SGD: `differentially_private_aggregate`, any momentum, then the learning rate."""
    return chain(
        differentially_private_aggregate(l2_norm_clip, noise_multiplier, key),
        optional_trace(momentum, nesterov),
        scale_by_learning_rate(learning_rate),
    )
