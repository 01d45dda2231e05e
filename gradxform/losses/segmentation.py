"""Dice losses: how little a predicted region overlaps its target."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import Refusal, require
from gradxform.base.types import Array, Scalar
from gradxform.losses.inputs import floats, like
from gradxform.losses.softmax import log_softmax


def _matched(predictions: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    """Both with a class axis, which either may have left out if there is one class."""
    x, y = floats(predictions, targets)
    if x.shape not in (y.shape, (*y.shape, 1)) and y.shape != (*x.shape, 1):
        raise Refusal(
            f"`targets` has shape {y.shape}, but `predictions` has {x.shape}. If it holds class "
            "indices, encode them with `jax.nn.one_hot`."
        )
    return x[..., None] if x.ndim < y.ndim else x, y[..., None] if y.ndim < x.ndim else y


def _require_probabilities(x: Array) -> None:
    fits = (x >= 0) & (x <= 1)
    if x.shape[-1] > 1:  # The slack is for probabilities that were rounded to half precision.
        fits &= jnp.abs(x.sum(-1, keepdims=True) - 1) < 0.01
    require(
        fits,
        "without the softmax or sigmoid, `predictions` must be probabilities, and sum to one "
        "over the last axis if there are several classes.",
    )


def dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    smooth: Scalar = 1.0,
    alpha: Scalar = 0.5,
    beta: Scalar = 0.5,
    apply_softmax: bool = True,
    reduction: str = "mean",
    ignore_background: bool = False,
    axis: int | Sequence[int] | None = None,
) -> Array:
    """`1 - (TP + smooth) / (TP + alpha FP + beta FN + smooth)` for each class, or 0 for 0 / 0.

    Milletari, Navab and Ahmadi, "V-Net", 2016. Unequal `alpha` and `beta` give the Tversky loss.

    Args:
        predictions: Logits or probabilities, with the classes last.
        targets: One-hot or soft labels of the same shape.
        class_weights: A factor for each class's loss.
        smooth: Added above and below.
        alpha: The weight of the soft count of false positives, `FP`.
        beta: The weight of that of false negatives, `FN`.
        apply_softmax: Whether `predictions` holds logits. One class gets a sigmoid.
        reduction: `"mean"` or `"sum"` over the classes, or `"none"`.
        ignore_background: Whether to drop class 0, if there are others.
        axis: The axes to count over; by default, all but the first and the last.
    """
    require(reduction in ("mean", "sum", "none"), "`reduction` must be 'mean', 'sum' or 'none'.")
    for name, value in {"smooth": smooth, "alpha": alpha, "beta": beta}.items():
        require(value >= 0, f"`{name}` must be >= 0.")
    x, y = _matched(predictions, targets)
    classes = x.shape[-1]
    if apply_softmax:
        x = jax.nn.sigmoid(x) if classes == 1 else jnp.exp(log_softmax(x))
    else:
        _require_probabilities(x)
    axis = tuple(range(1, x.ndim - 1)) if axis is None else axis
    hits, extra, missed = (v.sum(axis) for v in (x * y, x * (1 - y), (1 - x) * y))
    errors = like(alpha, hits) * extra + like(beta, hits) * missed
    total = hits + errors + like(smooth, hits)
    losses = errors / jnp.where(total == 0, 1, total)
    if class_weights is not None:
        require(
            jnp.shape(class_weights) in ((), (classes,)),
            f"`class_weights` has shape {jnp.shape(class_weights)}, for {classes} classes.",
        )
        losses *= like(class_weights, losses)
    if ignore_background and classes > 1:
        losses = losses[..., 1:]
    if reduction == "none":
        return losses
    return losses.mean(-1) if reduction == "mean" else losses.sum(-1)


def binary_dice_loss(
    predictions: ArrayLike, targets: ArrayLike, *, smooth: Scalar = 1.0, apply_sigmoid: bool = True
) -> Array:
    """`dice_loss` of one foreground class, for each example. A last axis of one is optional."""
    x, y = _matched(predictions, targets)
    if x.shape[-1:] != (1,):
        x, y = x[..., None], y[..., None]
    return dice_loss(x, y, smooth=smooth, apply_softmax=apply_sigmoid)


def multiclass_generalized_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: Scalar = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
) -> Array:
    """The mean `dice_loss`, with each class weighted by the inverse square of its volume.

    The weights average one. A class that the batch lacks is weighted like the rarest one in it.
    """
    x, y = _matched(predictions, targets)
    volumes = y.sum(tuple(range(y.ndim - 1)))
    rarest = jnp.where(volumes > 0, volumes, jnp.inf).min()
    rarest = jnp.where(jnp.isinf(rarest), 1, rarest)
    weights = (rarest / jnp.where(volumes > 0, volumes, rarest)) ** 2
    return dice_loss(
        x,
        y,
        class_weights=weights / weights.mean(),
        smooth=smooth,
        apply_softmax=apply_softmax,
        ignore_background=ignore_background,
    ).mean()
