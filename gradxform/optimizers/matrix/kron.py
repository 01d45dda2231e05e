"""PSGD with a Kronecker product of triangular factors, fitted so that they whiten the momentum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Count,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    Tree,
    denominator,
    largest,
    mean,
    norm,
    square,
    summed,
    transformation,
    when,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.factors import decomposing, factored
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.normuon import with_rms
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed
from gradxform.optimizers.matrix.views import adjoint, product

_LARGEST_RMS = 1.1  # A whitened step has a root mean square of one.
_SLOWING = 100  # Each time this many steps pass, the gap between fits grows by one.


class KronFactors(NamedTuple):
    """Each side's upper triangular `Q`. A side too large keeps its diagonal, as a column."""

    left: Array
    right: Array


def _is_diagonal(q: Array) -> bool:
    return q.shape[2] == 1


def _times(q: Array, x: Array) -> Array:
    """`Q x`."""
    return q * x if _is_diagonal(q) else product(q, x)


def _adjoint_times(q: Array, x: Array) -> Array:
    """`Qᴴ x`."""
    return q.conj() * x if _is_diagonal(q) else product(adjoint(q), x)


def _adjoint_solve(q: Array, x: Array) -> Array:
    """`Q⁻ᴴ x`."""
    if _is_diagonal(q):
        return x / q.conj()
    return decomposing(lambda q, x: jax.scipy.linalg.solve_triangular(q, x, trans="C"), q, x)


def _on_both_sides(apply: Any, factors: KronFactors, x: Array) -> Array:
    """`L x Rᴴ`, where `apply` multiplies by `L` for the left factor, and by `R` for the right."""
    return adjoint(apply(factors.right, adjoint(apply(factors.left, x))))


def _spectral_norm(x: Array) -> Array:
    """A lower bound for positive definite `x`, by power iteration from its longest column."""
    longest = jnp.argmax(summed(square(x), 1, keepdims=True), 2, keepdims=True)
    v = jnp.take_along_axis(x, longest, 2)
    for _ in range(2):
        v = product(x, v / norm(v, 1, keepdims=True).astype(v.dtype))
    return norm(v, 1, keepdims=True)


def _descended(q: Array, a: Array, b: Array, rate: Scalar) -> Array:
    """One relative gradient step on `|a|² + |b|²`."""
    if _is_diagonal(q):
        aa, bb = (summed(square(x), 2, keepdims=True) for x in (a, b))
        return q * (1 - rate * (aa - bb) / largest(aa + bb, 1, keepdims=True)).astype(q.dtype)
    aa, bb = (product(x, adjoint(x)) for x in (a, b))
    return q - (rate / _spectral_norm(aa + bb)).astype(q.dtype) * product(jnp.triu(aa - bb), q)


def _fitted(factors: KronFactors, m: Array, t: Array, rate: Scalar, damping: Scalar) -> KronFactors:
    factors, m, rate, damping = jax.lax.stop_gradient((factors, m, rate, damping))
    # With one probe for all, a matrix's steps do not depend on what it is batched with.
    probe = jax.random.normal(jax.random.fold_in(jax.random.key(0), t), m.shape[1:], m.dtype)
    probe = jnp.broadcast_to(probe, m.shape)
    a = _on_both_sides(_times, factors, m + damping * probe)
    b = _on_both_sides(_adjoint_solve, factors, probe)
    left = _descended(factors.left, a, b, rate)
    right = _descended(factors.right, adjoint(a), adjoint(b), rate)
    # Only their product matters. Unless they are kept alike, one may drift until it overflows.
    sizes = [largest(jnp.abs(q), (1, 2), keepdims=True) for q in (left, right)]
    balance = jnp.sqrt(sizes[1] / sizes[0]).astype(m.dtype)
    return KronFactors(left * balance, right / balance)


@transformation
@resolving_axes
def scale_by_kron(
    b1: Decay = 0.9,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    preconditioner_rate: Decay = 0.9,
    damping: Positive = 1e-3,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    consistent_rms: Positive = 0.2,
    axes: Mask = None,
) -> GradientTransformation:
    """Whiten the momentum with a triangular factor on each side, which is itself learned.

        n = m' / (rms(m') + eps),  with m' as in `scale_by_adam`
        A = Ql (n + damping V) Qrᴴ       B = Ql⁻ᴴ V Qr⁻¹,  for a standard normal V
        Ql = Ql - preconditioner_rate triu(A Aᴴ - B Bᴴ) Ql / ‖A Aᴴ + B Bᴴ‖₂,  and likewise Qr
        update = consistent_rms Qlᴴ Ql n Qrᴴ Qr,  capped at a root mean square of 1.1 consistent_rms

    The factors start as the identity, and derivatives treat them as constants. `V` depends only on
    the step number. Since `n` has no unit, neither do the factors, and they need no initial scale.

    Li, "Preconditioned stochastic gradient descent", 2018, and "Black box Lie group
    preconditioners for SGD", 2022.

    Args:
        preconditioner_rate: The step size of the fit.
        damping: Bounds the factors along directions that the gradient never takes.
        refresh_every: The factors are fitted at every step at first. The gap grows by one in each
            hundred steps, up to this.
        max_dimension: A longer side has a diagonal factor.
        consistent_rms: With 0.2, AdamW's learning rate carries over; with 1, that of other PSGDs.
        axes: As in `scale_by_muon`. The other arguments are those of `scale_by_adam`.
    """

    def first(count: int, inputs: int, outputs: int, dtype: Any) -> KronFactors:
        def identity(size: int) -> Array:
            q = jnp.eye(size, dtype=dtype) if size <= max_dimension else jnp.ones((size, 1), dtype)
            return jnp.broadcast_to(q, (count, *q.shape))

        return KronFactors(identity(inputs), identity(outputs))

    def rule(
        g: Array,
        m: Array,
        old: KronFactors,
        *,
        t: Array,
        eps: Scalar,
        rate: Scalar,
        damping: Scalar,
        size: Scalar,
    ) -> tuple[Array, KronFactors]:
        n, gap = with_rms(m, 1.0, eps), jnp.minimum(1 + t // _SLOWING, refresh_every)
        new = when(t % gap == 0, lambda: _fitted(old, n, t, rate, damping), old)
        white = _on_both_sides(_adjoint_times, new, _on_both_sides(_times, new, n))
        excess = denominator(mean(square(white), (1, 2), keepdims=True)) / _LARGEST_RMS
        return white * (size / jnp.maximum(excess, 1)).astype(m.dtype), new

    shared = {"eps": eps, "rate": preconditioner_rate, "damping": damping, "size": consistent_rms}
    return factored(rule, first, momentum(b1, False, mu_dtype), axes, None, **shared)


@transformation
def kron(
    learning_rate: Rate,
    b1: Decay = 0.9,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    preconditioner_rate: Decay = 0.9,
    damping: Positive = 1e-3,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    adam_b2: Decay = 0.99,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_kron` for a model's hidden matrices and AdamW for the rest, as in `muon`."""

    def directions(axes: Tree) -> list[GradientTransformation]:
        direction = scale_by_kron(
            b1,
            eps,
            mu_dtype,
            preconditioner_rate=preconditioner_rate,
            damping=damping,
            refresh_every=refresh_every,
            max_dimension=max_dimension,
            axes=axes,
        )
        return [direction]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(b1, adam_b2, eps, mu_dtype=mu_dtype)
    return routed("kron", directions, steps, adam, steps.at_rate(adam_learning_rate), routes)
