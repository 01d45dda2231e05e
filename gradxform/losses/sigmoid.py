"""Cross entropies for independent yes-or-no predictions."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import require_within
from gradxform.base.types import Array, Scalar
from gradxform.losses.inputs import elementwise, like, weighted


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-y log p - (1 - y) log(1 - p)` for each entry, where `p = sigmoid(logits)`.

    The labels `y` are booleans or probabilities.
    """
    x, y = elementwise(logits, labels, "labels")
    return weighted(y, jax.nn.softplus(-x)) + weighted(1 - y, jax.nn.softplus(x))


def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: Scalar | None = None, gamma: Scalar = 2.0
) -> Array:
    """The sigmoid cross entropy times `(1 - p)^gamma`, where `p` is the label's probability.

    If `alpha` is given, positives are weighted by it and negatives by `1 - alpha`.

    Lin et al., "Focal loss for dense object detection", 2017.
    """
    require_within(gamma, 0, jnp.inf, "`gamma` must be >= 0.")
    x, y = elementwise(logits, labels, "labels")
    entropy, gamma = sigmoid_binary_cross_entropy(x, y), like(gamma, x)
    miss = y * jax.nn.sigmoid(-x) + (1 - y) * jax.nn.sigmoid(x)
    # The power has an infinite derivative at zero if `gamma < 1`.
    focus = jnp.where(miss == 0, 0, jnp.where(miss == 0, 1, miss) ** gamma)
    loss = jnp.where(jnp.isinf(entropy), 1, focus) * entropy
    if alpha is None:
        return loss
    require_within(alpha, 0, 1, "`alpha` must be in [0, 1], or None for no weighting.")
    alpha = like(alpha, x)
    return weighted(alpha * y + (1 - alpha) * (1 - y), loss)
