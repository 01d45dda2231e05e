"""Losses on the angles and distances between vectors."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import Refusal, require
from gradxform.base.numerics import safe_sqrt
from gradxform.base.types import Array, Scalar
from gradxform.losses.inputs import Axis, floats, included, like, vectors


def _peak(x: Array, axis: Axis, floor: Array) -> Array:
    """A divisor that brings `x` into [-1, 1], so that its powers stay in range."""
    peak = jnp.maximum(jnp.abs(x).max(axis, keepdims=True, initial=0), floor)
    return jax.lax.stop_gradient(jnp.where(peak == 0, 1, peak))


def _direction(x: Array, axis: Axis, epsilon: Scalar) -> Array:
    """`x / sqrt(max(|x|², epsilon))`. Zero, with no gradient, where that divisor is zero."""
    floor = safe_sqrt(like(epsilon, x))
    peak = _peak(x, axis, floor)
    # For a constant `x`, XLA would square the two factors apart, and get zero times infinity.
    x = jax.lax.optimization_barrier(x / peak)
    squares = jnp.maximum((x * x).sum(axis, keepdims=True), (floor / peak) ** 2)
    return jnp.where(squares == 0, 0, x / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`<x, y> / (|x| |y|)` over `axis`, and zero if either vector is zero.

    Squared norms count as at least `epsilon`. Only the entries that `where` includes take part.
    """
    require(epsilon >= 0, "`epsilon` must be >= 0.")
    pair = vectors(predictions, targets, "targets", axis, pairwise=True)
    x, y = (_direction(included(where, v), axis, epsilon) for v in pair)
    return (x * y).sum(axis)


def cosine_distance(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`1 - cosine_similarity`."""
    return 1 - cosine_similarity(predictions, targets, epsilon=epsilon, axis=axis, where=where)


def triplet_margin_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: int = -1,
    norm_degree: Scalar = 2,
    margin: Scalar = 1.0,
    eps: Scalar = 1e-6,
) -> Array:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`.

    The distance is `d(x, y) = (Σ |x - y|^p + eps)^(1 / p)`, where `p` is `norm_degree`.
    """
    require((norm_degree > 0) & (norm_degree < jnp.inf), "`norm_degree` must be finite and > 0.")
    require(eps >= 0, "`eps` must be >= 0.")

    def distance(other: ArrayLike, name: str) -> Array:
        gap = jnp.subtract(*vectors(anchors, other, name, axis, pairwise=True))
        p = like(norm_degree, gap)
        floor = like(eps, gap) ** (1 / p)
        peak = _peak(gap, axis, floor)
        total = _power(jnp.abs(gap) / peak, p).sum(axis, keepdims=True) + _power(floor / peak, p)
        return (peak * _power(total, 1 / p)).squeeze(axis)

    near, far = jnp.broadcast_arrays(
        distance(positives, "positives"), distance(negatives, "negatives")
    )
    return jnp.maximum(near - far + like(margin, near), 0)


def _power(x: Array, p: Array) -> Array:
    """`x^p`, with a derivative of zero at zero."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** p)


def ntxent(embeddings: ArrayLike, labels: ArrayLike, temperature: Scalar = 0.07) -> Array:
    """The mean of `-log(e^s_ij / (e^s_ij + Σ_k e^s_ik))` over pairs `i, j` with the same label.

    `s` is the cosine similarity over `temperature`, and `k` runs over the rows of `embeddings`
    with another label. With no such pair the loss is zero.

    Chen et al., "A simple framework for contrastive learning of visual representations", 2020.
    """
    require(temperature > 0, "`temperature` must be > 0.")
    (x,), labels = floats(embeddings), jnp.asarray(labels)
    if x.ndim != 2 or labels.shape not in ((len(x),), (len(x), 1)):
        raise Refusal(
            "`embeddings` and `labels` need the shapes (batch, features) and (batch,), but have "
            f"{x.shape} and {labels.shape}."
        )
    x = _direction(x, -1, 0.0)
    scores = jnp.matmul(x, x.T, precision="highest") / like(temperature, x)
    is_same = labels.reshape(-1, 1) == labels.reshape(1, -1)
    is_alone = is_same.all(-1, keepdims=True)
    rivals = jax.nn.logsumexp(jnp.where(is_same & ~is_alone, -jnp.inf, scores), -1, keepdims=True)
    is_pair = is_same & ~jnp.eye(len(x), dtype=bool)
    losses = jnp.where(is_pair & ~is_alone, jax.nn.softplus(rivals - scores), 0)
    return losses.sum() / jnp.maximum(is_pair.sum(dtype=x.dtype), 1)
