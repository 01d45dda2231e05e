"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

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
    Rate,
    Scalar,
    Tree,
    average_weight,
    denominator,
    either,
    moving_average,
    real_dtype,
    square,
    summed,
    transformation,
    when,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.factors import Factor, factored
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed
from gradxform.optimizers.matrix.views import adjoint, product

_LEEWAY = 5  # How many times Adam's largest step an entry may take. A refresh often needs three.


class SoapFactors(NamedTuple):
    """The two sides, each `None` if it is too large, and the second moment in their eigenbases."""

    left: Factor | None
    right: Factor | None
    nu: Array

    def rotated(self, x: Array, back: bool = False) -> Array:
        """`Qlᴴ x Qr`, or the inverse."""
        if self.left:
            x = product(self.left.cached if back else adjoint(self.left.cached), x)
        if self.right:
            x = product(x, adjoint(self.right.cached) if back else self.right.cached)
        return x

    def refreshed(self, is_first: Array) -> "SoapFactors":
        """With new eigenvectors, and the second moment moved along with them."""
        left, nu = _refreshed(self.left, self.nu, is_first)
        right, nu = _refreshed(self.right, nu.mT, is_first)
        return SoapFactors(left, right, nu.mT)


def _refreshed(side: Factor | None, nu: Array, is_first: Array) -> tuple[Factor | None, Array]:
    if side is None:
        return None, nu
    gram = side.normalised()[0]

    def decomposed() -> tuple[Array, Array]:
        basis = jnp.linalg.eigh(gram)[1][..., ::-1]
        # The variance of each new coordinate, if the old ones were uncorrelated.
        return basis, product(square(basis).mT, nu)

    def iterated() -> tuple[Array, Array]:
        image = product(gram, side.cached)
        # QR favours the first columns, so those must have the largest eigenvalues.
        order = jnp.argsort(-summed((side.cached.conj() * image).real, 1))
        basis = jnp.linalg.qr(jnp.take_along_axis(image, order[:, None, :], 2))[0]
        return basis, jnp.take_along_axis(nu, order[:, :, None], 1)

    basis, nu = either(is_first, decomposed, iterated)
    return Factor(side.gram, basis), nu


def _least_spread(b1: Scalar, b2: Scalar) -> Array:
    """The least `sqrt(v') / |m'|` that Adam can reach, by the Cauchy-Schwarz inequality."""
    b1, b2 = (jax.lax.stop_gradient(jnp.asarray(b, float)) for b in (b1, b2))
    least = jnp.sqrt((1 - b2) * (1 - b1**2 / b2)) / (1 - b1)
    return jnp.where(b1**2 < b2, least, 0)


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

    def first(count: int, inputs: int, outputs: int, dtype: Any) -> SoapFactors:
        left, right = (
            Factor.first(count, size, dtype) if size <= max_dimension else None
            for size in (inputs, outputs)
        )
        return SoapFactors(left, right, jnp.zeros((count, inputs, outputs), real_dtype(dtype)))

    def rule(
        g: Array, m: Array, old: SoapFactors, *, t: Array, b1: Scalar, b2: Scalar, eps: Scalar
    ) -> tuple[Array, SoapFactors]:
        nu = moving_average(old.nu, square(old.rotated(g)), b2)
        spread = denominator(nu / average_weight(b2, t).astype(nu.dtype), eps)
        m, floor = old.rotated(m), _least_spread(b1, b2) / _LEEWAY
        update = old.rotated(
            m / jnp.maximum(spread, floor.astype(nu.dtype) * jnp.abs(m)), back=True
        )
        new = SoapFactors(
            old.left and old.left.observe(g, b2),
            old.right and old.right.observe(adjoint(g), b2),
            nu,
        )
        is_due = t % refresh_every == 0
        return update, when(is_due, lambda: new.refreshed(t == refresh_every), new)

    return factored(rule, first, momentum(b1, False, mu_dtype), axes, b1=b1, b2=b2, eps=eps)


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
