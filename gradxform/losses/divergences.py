"""Kullback-Leibler divergences of predictions `q` from targets `p`, with `0 log 0 = 0`.

Each sums over `axis`, and over the entries that `where` includes.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike

from gradxform.base.types import Array
from gradxform.losses.inputs import Axis, included, vectors, weighted


def kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`Σ p (log p - log q)`, given `log q` and `p`."""
    log_q, p = vectors(log_predictions, targets, "targets", axis, pairwise=True)
    log_q, p = included(where, log_q), included(where, p)
    return weighted(p, jnp.log(jnp.where(p == 0, 1, p)) - log_q).sum(axis)


def kl_divergence_with_log_targets(
    log_predictions: ArrayLike,
    log_targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`Σ p (log p - log q)`, given `log q` and `log p`."""
    log_q, log_p = vectors(log_predictions, log_targets, "log_targets", axis, pairwise=True)
    log_q, log_p = included(where, log_q), included(where, log_p, -jnp.inf)
    return weighted(jnp.exp(log_p), jnp.where(log_p == -jnp.inf, 0, log_p) - log_q).sum(axis)


def generalized_kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`Σ p (log p - log q) - p + q`, for `p` and `q` that need not sum to one."""
    log_q, p = vectors(log_predictions, targets, "targets", axis, pairwise=True)
    excess = jnp.exp(included(where, log_q, -jnp.inf)) - included(where, p)
    return kl_divergence(log_q, p, axis, where) + excess.sum(axis)
