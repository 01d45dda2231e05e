"""Hinge, perceptron, sparsemax and other Fenchel-Young losses.

The multiclass ones take the classes on the last axis. A negative label gives 0, and one beyond
the classes gives NaN.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.types import Array
from gradxform.losses.inputs import elementwise, if_labelled, vectors, weighted, with_labels
from gradxform.losses.softmax import below_largest
from gradxform.projections import simplex_threshold


def hinge_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, 1 - target output)`, for targets of -1 or 1."""
    x, y = elementwise(predictor_outputs, targets, "targets")
    return jnp.maximum(0, 1 - x * y)


def perceptron_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, -target output)`, for targets of -1 or 1."""
    x, y = elementwise(predictor_outputs, targets, "targets")
    return jnp.maximum(0, -x * y)


def _worst_violation(scores: ArrayLike, labels: ArrayLike, margin: float) -> Array:
    x, is_label = with_labels(scores, labels)
    own = jnp.where(is_label, x, 0).sum(-1, keepdims=True)
    # Subtracting first keeps the margin from being rounded away beside large scores.
    gaps = jnp.where(is_label, 0, x) - own + margin
    return if_labelled(labels, is_label, jnp.where(is_label, 0, gaps).max(-1))


def multiclass_hinge_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`max(0, 1 + best other score - the label's score)`.

    Crammer and Singer, "On the algorithmic implementation of multiclass kernel-based vector
    machines", 2001.
    """
    return _worst_violation(scores, labels, 1.0)


def multiclass_perceptron_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`best score - the label's score`."""
    return _worst_violation(scores, labels, 0.0)


def sparsemax_loss(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Zero for `z <= -1`, `(z + 1)² / 4` up to `z = 1`, and `z` beyond.

    `z` is the logit for label 0, and minus the logit for label 1.
    """
    x, y = elementwise(logits, labels, "labels")
    z = jnp.where(y == 0, x, -x)
    return jnp.where(z >= 1, z, (jnp.clip(z, -1, 1) + 1) ** 2 / 4)


def multiclass_sparsemax_loss(scores: ArrayLike, labels: ArrayLike) -> Array:
    """`|p - y|² / 2 + max(0, τ - the label's score)`, whose gradient is `p - y`.

    `p = max(0, scores - τ)` sums to one, and `y` is the label's one-hot encoding.

    Martins and Astudillo, "From softmax to sparsemax", 2016.
    """
    x, is_label = with_labels(scores, labels)
    x = below_largest(x)
    excess = x - simplex_threshold(x, 1.0, lambda v: v.sum(-1, keepdims=True))
    error = jnp.where(excess > 0, excess, 0) - is_label.astype(x.dtype)
    shortfall = jnp.where(is_label & ~(excess > 0), -excess, 0)
    return if_labelled(labels, is_label, (0.5 * error**2 + shortfall).sum(-1))


def make_fenchel_young_loss(max_fun: Callable[..., Array]) -> Callable[..., Array]:
    """The loss `max_fun(scores) - <targets, scores>`, over the last axis.

    `max_fun` takes one vector, and any further arguments that the loss is called with.

    Blondel, Martins and Niculae, "Learning with Fenchel-Young losses", 2020.
    """

    def loss(scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        x, y = vectors(scores, targets, "targets", -1, pairwise=False)
        largest = jnp.vectorize(lambda row: max_fun(row, *args, **kwargs), signature="(n)->()")
        return largest(x) - weighted(y, x).sum(-1)

    return loss
