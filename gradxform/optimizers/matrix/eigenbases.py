"""The eigenbases of a gradient's covariances, in which the SOAP methods keep a second moment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Scalar,
    either,
    mean,
    moving_average,
    real_dtype,
    square,
    summed,
    when,
)
from gradxform.optimizers.matrix.factors import Factor, decomposing
from gradxform.optimizers.matrix.views import adjoint, product

_KL_DAMPING = 0.02  # Added to a side's eigenvalues, as a fraction of their mean.


class SoapFactors(NamedTuple):
    """The two sides, each `None` if it is too large, and the second moment in their eigenbases."""

    left: Factor | None
    right: Factor | None
    nu: Array

    @classmethod
    def first(cls, longest: int, count: int, inputs: int, outputs: int, dtype: Any) -> Any:
        """Before any gradient. A side is kept if it has at most `longest` rows."""
        left, right = (
            Factor.first(count, size, dtype) if size <= longest else None
            for size in (inputs, outputs)
        )
        return cls(left, right, jnp.zeros((count, inputs, outputs), real_dtype(dtype)))

    def observe(self, g: Array, decay: Scalar) -> "SoapFactors":
        """With `g` in all the moving averages."""
        return SoapFactors(
            self.left and self.left.observe(g, decay),
            self.right and self.right.observe(adjoint(g), decay),
            moving_average(self.nu, square(rotated(self, g)), decay),
        )

    def refreshed(self, is_first: Array) -> "SoapFactors":
        """With new eigenvectors, and the second moment moved along with them."""
        left, (nu,) = _refreshed(self.left, [self.nu], is_first)
        right, (nu,) = _refreshed(self.right, [nu.mT], is_first)
        return SoapFactors(left, right, nu.mT)


class KLFactors(NamedTuple):
    """`SoapFactors`, and a column of eigenvalues for each side, by which it whitens the other."""

    left: Factor | None
    right: Factor | None
    nu: Array
    left_values: Array
    right_values: Array

    @classmethod
    def first(cls, longest: int, count: int, inputs: int, outputs: int, dtype: Any) -> Any:
        """Before any gradient. A side is kept if it has at most `longest` rows."""
        values = (jnp.zeros((count, size, 1), real_dtype(dtype)) for size in (inputs, outputs))
        return cls(*SoapFactors.first(longest, count, inputs, outputs, dtype), *values)

    def observe(self, g: Array, decay: Scalar) -> "KLFactors":
        """With `g` in all the moving averages."""
        squares = square(rotated(self, g))
        by_row, by_column = _inverted(self.left_values), _inverted(self.right_values).mT
        for_left = _turned(None, g, self.right) * jnp.sqrt(by_column).astype(g.dtype)
        for_right = _turned(self.left, g, None) * jnp.sqrt(by_row).astype(g.dtype)
        return KLFactors(
            self.left and self.left.observe(for_left, decay),
            self.right and self.right.observe(adjoint(for_right), decay),
            moving_average(self.nu, squares, decay),
            moving_average(self.left_values, mean(squares * by_column, 2, keepdims=True), decay),
            moving_average(self.right_values, mean(squares * by_row, 1, keepdims=True).mT, decay),
        )

    def refreshed(self, is_first: Array) -> "KLFactors":
        """With new eigenvectors, and the second moment and the eigenvalues moved along."""
        left, (nu, left_values) = _refreshed(self.left, [self.nu, self.left_values], is_first)
        right, (nu, right_values) = _refreshed(self.right, [nu.mT, self.right_values], is_first)
        return KLFactors(left, right, nu.mT, left_values, right_values)


Bases = SoapFactors | KLFactors


def rotated(bases: Bases, x: Array) -> Array:
    """`Qlᴴ x Qr`."""
    return _turned(bases.left, x, bases.right)


def rotated_back(bases: Bases, x: Array) -> Array:
    """`Ql x Qrᴴ`."""
    x = product(bases.left.cached, x) if bases.left else x
    return product(x, adjoint(bases.right.cached)) if bases.right else x


def refreshed_if_due(bases: Bases, t: Array, every: int) -> Bases:
    """With new eigenvectors, if `every` divides the step number."""
    return when(t % every == 0, lambda: bases.refreshed(t == every), bases)


def _turned(left: Factor | None, x: Array, right: Factor | None) -> Array:
    x = product(adjoint(left.cached), x) if left else x
    return product(x, right.cached) if right else x


def _inverted(values: Array) -> Array:
    """The damped inverses of eigenvalues, scaled to at most one so that no sum overflows."""
    values = jax.lax.stop_gradient(values) + float(jnp.finfo(values.dtype).tiny) * 2**10
    return _KL_DAMPING / (values / mean(values, 1, keepdims=True) + _KL_DAMPING)


def _refreshed(
    side: Factor | None, variances: list[Array], is_first: Array
) -> tuple[Factor | None, list[Array]]:
    """New eigenvectors; and `variances`, which have a row for each, moved along with them."""
    if side is None:
        return None, variances
    gram = side.normalised()[0]

    def decomposed() -> tuple[Array, list[Array]]:
        basis = decomposing(jnp.linalg.eigh, gram)[1][..., ::-1]
        # The variance of each new coordinate, if the old ones were uncorrelated.
        return basis, [product(square(basis).mT, x) for x in variances]

    def iterated() -> tuple[Array, list[Array]]:
        image = product(gram, side.cached)
        # QR favours the first columns, so those must have the largest eigenvalues.
        order = jnp.argsort(-summed((side.cached.conj() * image).real, 1))
        basis = decomposing(jnp.linalg.qr, jnp.take_along_axis(image, order[:, None, :], 2))[0]
        return basis, [jnp.take_along_axis(x, order[:, :, None], 1) for x in variances]

    basis, variances = either(is_first, decomposed, iterated)
    return Factor(side.gram, basis), variances
