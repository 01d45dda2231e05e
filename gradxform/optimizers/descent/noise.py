"""Gradient noise."""

from typing import Any, NamedTuple

import jax

from gradxform.base.checks import NonNegative, Rate, require_state
from gradxform.base.numerics import safe_increment, safe_sqrt, zero_count
from gradxform.base.shards import require_whole
from gradxform.base.trees import Leaves, is_trained
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import checked_updates
from gradxform.transforms.keys import first_key, require_key, split_key
from gradxform.transforms.scaling import scale_by_learning_rate


class AddNoiseState(NamedTuple):
    """The step count, and the next random key as `jax.random.key_data`, which any format saves."""

    count: Array  # type: ignore[assignment]
    rng_key: Array


@transformation
def add_noise(
    eta: NonNegative, gamma: NonNegative, key: Array | int | None = None
) -> GradientTransformation:
    """Add Gaussian noise of variance `eta / t^gamma`, where `t` is 1 at the first update.

    `key` is a random key or an integer seed; by default, 0.

    Neelakantan et al., "Adding gradient noise improves learning for very deep networks", 2015.
    """
    seed: Any = 0 if key is None else key
    require_key(seed, "key")

    def init(params: Tree) -> AddNoiseState:
        return AddNoiseState(zero_count(), first_key(seed))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, AddNoiseState]:
        require_state(state, AddNoiseState)
        t = safe_increment(state.count)
        stored, (drawn,) = split_key(state.rng_key, seed, 1)
        deviation = safe_sqrt(eta / t.astype(float) ** gamma)
        leaves = Leaves(checked_updates(updates, params))
        keys = iter(jax.random.split(drawn, len(jax.tree.leaves(updates))))

        def noisy(g: Any, param: Any) -> Any:
            own = None if g is None else next(keys)
            if own is None or not is_trained(g, param):
                return g
            require_whole(g)  # Or every shard would draw the same noise.
            return g + deviation.astype(g.dtype) * jax.random.normal(own, g.shape, g.dtype)

        updates = leaves.rebuild(map(noisy, leaves.values, leaves.align_params(params)))
        return updates, AddNoiseState(t, stored)

    return GradientTransformation(init, update)


@transformation
def noisy_sgd(
    learning_rate: Rate,
    eta: NonNegative = 0.01,
    gamma: NonNegative = 0.55,
    key: Array | int | None = None,
) -> GradientTransformation:
    """Gradient descent with annealed noise: `add_noise`, then the learning rate."""
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))
