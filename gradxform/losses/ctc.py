"""Connectionist temporal classification.

Graves, Fernández, Gomez and Schmidhuber, "Connectionist temporal classification", 2006.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.checks import require
from gradxform.base.compiling import compiled
from gradxform.base.types import Array, Scalar
from gradxform.losses.inputs import floats, integers, nan_unless
from gradxform.losses.softmax import log_softmax


def _either(a: Array, b: Array) -> Array:
    """`logaddexp`, with a gradient of zero where both are impossible."""
    is_never = (a == -jnp.inf) & (b == -jnp.inf)
    a, b = jnp.where(is_never, 0, a), jnp.where(is_never, 0, b)
    # Unlike that of `logaddexp`, this form's two derivatives sum to one at any magnitude.
    top = jax.lax.stop_gradient(jnp.maximum(a, b))
    return jnp.where(is_never, -jnp.inf, top + jnp.log(jnp.exp(a - top) + jnp.exp(b - top)))


def _advanced(on_label: Array) -> Array:
    """Entry `n` holds label `n - 1`."""
    return jnp.pad(on_label, ((0, 0), (1, 0)), constant_values=-jnp.inf)


@compiled
def _forward(
    logits: Array, skips: Array, labels: Array, pads: Array, blank_id: int, log_epsilon: Scalar
) -> tuple[Array, Array, Array]:
    log_p = log_softmax(jnp.where(skips[..., None], 0, logits))
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    labels = jnp.where(is_class, labels, 0)
    emissions = jnp.take_along_axis(log_p, labels[:, None, :], axis=-1)
    repeats = labels == jnp.roll(labels, 1, axis=-1)

    def step(old: tuple[Array, Array], frame: tuple[Array, ...]) -> tuple[Any, Any]:
        (on_blank, on_label), (blank, emission, skip) = old, frame
        previous = _advanced(on_label)
        # Two equal labels in a row need a blank between them.
        entering = _either(on_blank[:, :-1], jnp.where(repeats, -jnp.inf, previous[:, :-1]))
        new = (
            jnp.where(skip, on_blank, _either(on_blank, previous) + blank),
            jnp.where(skip, on_label, _either(on_label, entering) + emission),
        )
        return new, new

    # Made from the inputs, so that the carry is sharded as they are.
    never = jnp.where(False, emissions.sum(1), -jnp.inf)
    start = (jnp.pad(never, ((0, 0), (1, 0))), never)
    frames = (log_p[..., blank_id, None], emissions, skips[..., None])
    (on_blank, on_label), (blanks, emitted) = jax.lax.scan(
        step, start, tuple(x.swapaxes(0, 1) for x in frames)
    )
    finished = _either(on_blank, _advanced(on_label))
    is_length = jnp.arange(finished.shape[-1]) == (~pads).sum(-1, keepdims=True)
    likelihood = jnp.where(is_length, finished, 0).sum(-1)
    blanks = jnp.concatenate([blanks[:-1], finished[None]])
    likelihood, blanks, emitted = (
        jnp.where(x == -jnp.inf, jnp.asarray(log_epsilon, x.dtype), x)
        for x in (likelihood, blanks, emitted)
    )
    is_valid = (is_class | pads).all(-1) & (pads[:, :-1] <= pads[:, 1:]).all(-1)
    return nan_unless(is_valid, -likelihood), blanks, emitted


def ctc_loss_with_forward_probs(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: Scalar = -1e5,
) -> tuple[Array, Array, Array]:
    """`ctc_loss`, and the log forward probabilities of ending frame `t` on a blank or a label.

    They have shapes `(T, B, N + 1)` and `(T, B, N)`, indexed by how many labels came before.
    The last frame of the first also counts the paths that end on the preceding label.
    """
    (x,), y = floats(logits), integers(labels)
    skips, pads = jnp.asarray(logit_paddings, bool), jnp.asarray(label_paddings, bool)
    require(
        (x.ndim, y.ndim) == (3, 2)
        and (skips.shape, pads.shape, len(y)) == (x.shape[:2], y.shape, len(x)),
        "the logits, the labels and their paddings need the shapes (B, T, K), (B, T), (B, N) and "
        f"(B, N), but have {x.shape}, {skips.shape}, {y.shape} and {pads.shape}.",
    )
    classes = x.shape[-1]
    require((blank_id >= 0) & (blank_id < classes), f"`blank_id` must be in [0, {classes}).")
    return _forward(x, skips, y, pads, blank_id, log_epsilon)


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: Scalar = -1e5,
) -> Array:
    """Minus the log of the total probability of all alignments, for each sequence.

    A label out of range, or padding before a label, gives NaN.

    Args:
        logits: Shape `(B, T, K)`: sequences, frames, and classes including the blank.
        logit_paddings: Shape `(B, T)`; 1 for frames to skip.
        labels: Class indices of shape `(B, N)`.
        label_paddings: Shape `(B, N)`; 1 for the unused places at the end.
        blank_id: The class of the blank.
        log_epsilon: What to report in place of `log 0`. A sequence that has no alignment gets
            the loss `-log_epsilon`, and no gradient.
    """
    return ctc_loss_with_forward_probs(
        logits, logit_paddings, labels, label_paddings, blank_id=blank_id, log_epsilon=log_epsilon
    )[0]
