"""SOAP and KL-SOAP: Adam in the eigenbases of the gradient's covariances."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Count,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Scalar,
    Tree,
    average_weight,
    denominator,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.eigenbases import (
    Bases,
    KLFactors,
    SoapFactors,
    refreshed_if_due,
    rotated,
    rotated_back,
)
from gradxform.optimizers.matrix.factors import factored
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed

_LEEWAY = 5  # How many times Adam's largest step an entry may take. A refresh often needs three.


def _least_spread(b1: Scalar, b2: Scalar) -> Array:
    """The least `sqrt(v') / |m'|` that Adam can reach, by the Cauchy-Schwarz inequality."""
    b1, b2 = (jax.lax.stop_gradient(jnp.asarray(b, float)) for b in (b1, b2))
    least = jnp.sqrt((1 - b2) * (1 - b1**2 / b2)) / (1 - b1)
    return jnp.where(b1**2 < b2, least, 0)


def _adam_in_bases(
    kind: type[Bases],
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    mu_dtype: Any,
    refresh_every: int,
    max_dimension: int,
    axes: Mask,
) -> GradientTransformation:
    def rule(
        g: Array, m: Array, old: Bases, *, t: Array, b1: Scalar, b2: Scalar, eps: Scalar
    ) -> tuple[Array, Bases]:
        new, m = old.observe(g, b2), rotated(old, m)
        spread = denominator(new.nu / average_weight(b2, t).astype(new.nu.dtype), eps)
        floor = (_least_spread(b1, b2) / _LEEWAY).astype(spread.dtype) * jnp.abs(m)
        update = rotated_back(old, m / jnp.maximum(spread, floor))
        return update, refreshed_if_due(new, t, refresh_every)

    first = functools.partial(kind.first, max_dimension)
    return factored(rule, first, momentum(b1, False, mu_dtype), axes, b1=b1, b2=b2, eps=eps)


@transformation
@resolving_axes
def scale_by_soap(
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    axes: Mask = None,
) -> GradientTransformation:
    """Run Adam on each matrix in the eigenbases `Ql` and `Qr` of its gradient's covariances.

        m = b1 m + (1 - b1) g          v = b2 v + (1 - b2) (Qlᴴ g Qr)²
        update = Ql (Qlᴴ m' Qr / (sqrt(v') + eps)) Qrᴴ,  with Adam's corrections
        L = b2 L + (1 - b2) g gᴴ       R = b2 R + (1 - b2) gᴴ g

    The first refresh is an eigendecomposition, and each later one is a step of power iteration,
    `Ql = qr(L Ql)`. Derivatives treat the bases as constants. Two things differ from the authors'
    code:

    - The bases start as the identity, so the first steps are Adam's. The authors skip a step and
      decompose its gradient, which leaves most eigenvectors of an oblong matrix to rounding errors.
      Later bases descend from the first, so the two runs part. From one state, they agree.
    - In the bases, no entry exceeds five times the largest step that Adam could take. A refresh
      turns `m` but only reorders `v`, so after a spike their ratio would have no bound.

    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam", 2024.

    Args:
        refresh_every: Steps between refreshes of the bases.
        max_dimension: A longer side keeps the identity as its basis, and stores no factor.
        axes: As in `scale_by_muon`. The other arguments are those of `scale_by_adam`.
    """
    return _adam_in_bases(SoapFactors, b1, b2, eps, mu_dtype, refresh_every, max_dimension, axes)


@transformation
@resolving_axes
def scale_by_kl_soap(
    b1: Decay = 0.9,
    b2: Decay = 0.9,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    refresh_every: Count = 5,
    max_dimension: Count = 4096,
    axes: Mask = None,
) -> GradientTransformation:
    """`scale_by_soap`, with each side's covariance measured after the other side is whitened.

        L = b2 L + (1 - b2) g Qr diag(r)⁻¹ Qrᴴ gᴴ       l = b2 l + (1 - b2) mean((Qlᴴ g Qr)² / r)
        R = b2 R + (1 - b2) gᴴ Ql diag(l)⁻¹ Qlᴴ g       r = b2 r + (1 - b2) mean((Qlᴴ g Qr)² / l)

    `L ⊗ R` then tends to the Kronecker product nearest to the gradient's covariance, in KL
    divergence. Where the eigenvalues `l` and `r` divide, they count as `l / mean(l) + 0.02`. The
    authors' code has a first value and a floor instead, which depend on the scale of the loss.

    Lin et al., "Understanding and improving Shampoo and SOAP via Kullback-Leibler minimization",
    2025.
    """
    return _adam_in_bases(KLFactors, b1, b2, eps, mu_dtype, refresh_every, max_dimension, axes)


@transformation
def soap(
    learning_rate: Rate,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_soap` for a model's hidden matrices and AdamW for the rest, as in `muon`."""

    def directions(axes: Tree) -> list[GradientTransformation]:
        return [
            scale_by_soap(
                b1,
                b2,
                eps,
                mu_dtype,
                refresh_every=refresh_every,
                max_dimension=max_dimension,
                axes=axes,
            )
        ]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype)
    return routed("soap", directions, steps, adam, steps.at_rate(adam_learning_rate), routes)


@transformation
def kl_soap(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.9,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    refresh_every: Count = 5,
    max_dimension: Count = 4096,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_kl_soap` for a model's hidden matrices and AdamW for the rest, as in `muon`."""

    def directions(axes: Tree) -> list[GradientTransformation]:
        direction = scale_by_kl_soap(
            b1,
            b2,
            eps,
            mu_dtype,
            refresh_every=refresh_every,
            max_dimension=max_dimension,
            axes=axes,
        )
        return [direction]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype)
    return routed("kl_soap", directions, steps, adam, steps.at_rate(adam_learning_rate), routes)
