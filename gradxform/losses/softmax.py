"""Cross entropies over mutually exclusive classes.

A class with a logit of minus infinity, or left out by `where`, has probability zero. It adds
nothing to the loss or the gradient, unless it has both an infinite logit and a positive label.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import Refusal, WrongType, require_within
from gradxform.base.types import Array
from gradxform.losses.inputs import (
    Axis,
    axes_of,
    elementwise,
    floats,
    if_labelled,
    included,
    integers,
    like,
    vectors,
    weighted,
    with_labels,
)


def below_largest(x: Array, axis: Axis = -1) -> Array:
    """`x - max(x)`. Infinite entries that tie for the maximum count as equal."""
    top = jax.lax.stop_gradient(x).max(axis, keepdims=True, initial=-jnp.inf)
    is_certain = x == jnp.inf
    shifted = jnp.where(is_certain, 0, x) - jnp.where(top == -jnp.inf, 0, top)
    return jnp.where(is_certain, 0, shifted)


def log_softmax(logits: Array, axis: Axis = -1, where: Any = None) -> Array:
    """Log-probabilities; all minus infinity, with no NaN in the gradient, if no class is left."""
    shifted = below_largest(included(where, logits, -jnp.inf), axis)
    total = jnp.exp(shifted).sum(axis, keepdims=True)
    return shifted - jnp.log(jnp.where(total == 0, 1, total))


def _per_class(where: Any, logits: Array, axis: Axis) -> Any:
    """`where`, which may have one entry per example, with the class axes put in."""
    axes = axes_of(axis, logits.ndim)
    if where is not None and jnp.ndim(where) == logits.ndim - len(axes):
        return jnp.expand_dims(jnp.asarray(where), axes)
    return where


def _distributions(logits: Any, labels: Any, axis: Axis) -> tuple[Array, Array]:
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    axes = axes_of(axis, max(logits.ndim, labels.ndim))
    examples = tuple(n for k, n in enumerate(logits.shape) if k not in axes)
    is_one_each = labels.shape == examples and labels.ndim < logits.ndim
    if is_one_each and jnp.issubdtype(labels.dtype, jnp.integer):
        raise Refusal(
            "`labels` has one integer per example, not one probability per class. Use "
            "`softmax_cross_entropy_with_integer_labels`."
        )
    return vectors(logits, labels, "labels", axis, pairwise=False)


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`-Σ labels log softmax(logits)` over `axis`, with `0 log 0 = 0`.

    Args:
        logits: Unnormalised log-probabilities.
        labels: A probability for each class, such as a one-hot encoding.
        axis: The axis or axes of the classes.
        where: What to include: a flag per logit, or one per example.
    """
    x, y = _distributions(logits, labels, axis)
    if where is not None and jnp.ndim(where) < jnp.ndim(logits):
        where = _per_class(where, x, axis)
    return weighted(included(where, y), -log_softmax(x, axis, where)).sum(axis)


def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`softmax_cross_entropy` over the last axis, which is just as safe at infinite logits."""
    return softmax_cross_entropy(logits, labels)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`-log softmax(logits)[label]`.

    A negative label, such as -1 or -100, is padding and gives 0. One beyond the classes gives NaN.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Class indices, in the shape of `logits` without `axis`.
        axis: The axis of the classes. With several, a label indexes them flattened, in order.
        where: What to include: a flag per logit, or one per example.
    """
    (x,) = floats(logits)
    axes = axes_of(axis, x.ndim)
    rank = x.ndim - len(axes)
    if jnp.ndim(labels) not in (0, rank):
        raise WrongType(
            f"`labels` has shape {jnp.shape(labels)}, but needs that of `logits`, {x.shape}, "
            f"without axis {axis}. For one-hot labels, use `softmax_cross_entropy`."
        )

    def classes_last(v: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(v, axes, range(rank, v.ndim)), rank)

    keep = classes_last(included(_per_class(where, x, axis), jnp.ones_like(x)) > 0)
    x, is_label = with_labels(classes_last(x), integers(labels))
    loss = jnp.where(is_label & keep, -log_softmax(x, -1, keep), 0).sum(-1)
    return if_labelled(labels, is_label | ~keep.any(-1, keepdims=True), loss)


def poly_loss_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float = 2.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`Σ labels (-log p + epsilon (1 - p))`, where `p = softmax(logits)`.

    `where` broadcasts against `logits`.

    Leng et al., "PolyLoss: a polynomial expansion perspective of classification loss functions",
    2022.
    """
    x, y = _distributions(logits, labels, axis)
    log_p = log_softmax(x, axis, where)
    return weighted(included(where, y), -log_p - like(epsilon, x) * jnp.expm1(log_p)).sum(axis)


def ranking_softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce_fn: Callable[..., Array] | None = jnp.mean,
) -> Array:
    """`-Σ weights labels log softmax(logits)` over each list of items, along the last axis.

    `reduce_fn(losses, where=...)` combines the lists in which `where` leaves an item. With no such
    list, the mean is zero. `None` returns a loss per list.
    """
    x, y = vectors(logits, labels, "labels", -1, pairwise=False)
    if weights is not None:
        y = jnp.multiply(*elementwise(y, weights, "weights"))
    losses = weighted(included(where, y), -log_softmax(x, -1, where)).sum(-1)
    if reduce_fn is None:
        return losses
    if where is None:
        return reduce_fn(losses, where=None)
    has_items = included(where, jnp.ones_like(x)).any(-1)
    return reduce_fn(losses, where=has_items | ~has_items.any())


def smooth_labels(
    labels: ArrayLike, alpha: ArrayLike, *, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`(1 - alpha) labels + alpha / classes`. Classes that `where` leaves out get no share.

    Szegedy et al., "Rethinking the Inception architecture for computer vision", 2016.
    """
    require_within(alpha, 0, 1, "`alpha` must be in [0, 1].")
    y, alpha = elementwise(labels, alpha, "alpha")
    share = included(where, jnp.ones_like(y))
    return (1 - alpha) * y + alpha * share / jnp.maximum(share.sum(axis, keepdims=True), 1)
