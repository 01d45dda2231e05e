"""Setting a matrix's singular values near one, with matrix products alone."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.extend import (
    Array,
    Refusal,
    Scalar,
    denominator,
    norm,
    real_dtype,
    require,
    scaled_norm,
    summed,
    widen,
)
from gradxform.optimizers.matrix.views import adjoint, rough_product

Coefficients: TypeAlias = str | Sequence[Any]
Preconditioning: TypeAlias = Literal["frobenius", "spectral", "aol", "schatten"]

# Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024.
STANDARD = (3.4445, -4.775, 2.0315)
# Ahn et al., "Dion: distributed orthonormalized updates", 2025.
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express", 2025, algorithm 1. Later steps are `_CONVERGED`.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CONVERGED = (1.875, -1.25, 0.375)
_SAFETY = 1.01

_GRAM_ASPECT = 1.5  # From here on, iterating on the Gram matrix takes fewer operations.


def coefficient_table(coefficients: Coefficients, steps: int) -> Any:
    """One `(a, b, c)` for all steps, or a row for each."""
    if isinstance(coefficients, str):
        # The paper also enlarges the norm by the margin, so the first step has it twice.
        margins = zip([_SAFETY**2] + [_SAFETY] * 6, _POLAR_EXPRESS, strict=True)
        safe = [(a / k, b / k**3, c / k**5) for k, (a, b, c) in margins]
        express = (safe + [_CONVERGED] * steps)[:steps]
        named: dict[str, Any] = {"standard": STANDARD, "polar_express": express, "dion": _DION}
        require(coefficients in named, f"`ns_coeffs` is {coefficients!r}, not one of {[*named]}.")
        coefficients = named[coefficients]
    # Factories call this, and may do so where there is no device to put an array on.
    is_traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(coefficients))
    try:
        table = (jnp if is_traced else np).array(coefficients, float)
    except (TypeError, ValueError):
        table = np.zeros(())
    if table.ndim > 2 or table.shape[-1:] != (3,):
        raise Refusal(f"`ns_coeffs` must be `(a, b, c)` or one for each step, not {coefficients}.")
    return table


def _gram(x: Array) -> Array:
    return rough_product(x, adjoint(x))


def _run(x: Array, rows: Sequence[Array], is_rough: bool) -> Array:
    """Several steps on a wide `x`, which is touched only at the start and at the end."""
    gram, total = _gram(x), None
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
    for k, (a, b, c) in enumerate(rows, 1):
        step = a * identity + b * gram + c * rough_product(gram, gram)
        # All these are polynomials in one matrix, so they commute.
        total = step if total is None else rough_product(step, total)
        if k < len(rows):
            gram = rough_product(rough_product(step, gram), step)
    assert total is not None
    if not is_rough:
        return rough_product(total, x)
    # Rounding `x` adds noise where it is zero, which the linear term would then enlarge.
    gain = math.prod(row[0] for row in rows)
    return gain * x + rough_product(total - gain * identity, x)


def _iterated(x: Array, rows: Sequence[Array], is_rough: bool) -> Array:
    """All steps on a wide `x`. If products keep only three digits, the runs have to be shorter."""
    is_oblong = x.shape[-1] > _GRAM_ASPECT * x.shape[-2]
    restarts = range(2, len(rows), 2 if is_rough else 3) if is_oblong else range(1, len(rows))
    for start, stop in itertools.pairwise([0, *restarts, len(rows)]):
        x = _run(x, rows[start:stop], is_rough)
    return x


def _contracted(x: Array, eps: Scalar, preconditioning: Preconditioning) -> Array:
    """A wide `x`, scaled so that no singular value exceeds one."""
    value, scale = scaled_norm(x, (-2, -1), keepdims=True)
    x, floor = x * scale, eps * scale + float(jnp.finfo(x.dtype).tiny) ** 0.5
    if preconditioning == "spectral":
        value = jnp.linalg.matrix_norm(x, ord=2, keepdims=True)
    x = x / (value + floor)
    if preconditioning == "schatten":
        return x / denominator(norm(_gram(x), (-2, -1), keepdims=True), eps)
    if preconditioning == "aol":
        return x / denominator(summed(jnp.abs(_gram(x)), -1, keepdims=True), eps)
    return x


def orthogonalize(
    x: Array,
    ns_coeffs: Coefficients | Array = "standard",
    ns_steps: int = 5,
    eps: Scalar = 1e-8,
    preconditioning: Preconditioning = "frobenius",
) -> Array:
    """Approximate `U Vᴴ` for each `x = U S Vᴴ` in the last two axes. Zeros of `S` stay zero.

        x = x / (|x| + eps)
        x = a x + b (x xᴴ) x + c (x xᴴ)² x,  at each step

    An oblong matrix is iterated through its small Gram matrix `x xᴴ`. That is formed anew after
    two or three steps, before its rounding errors can grow. On accelerators the products keep
    about three digits, unless `jax.default_matmul_precision` is set.

    Args:
        x: A matrix, or a batch of them.
        ns_coeffs: `"standard"`, `"polar_express"`, `"dion"`, one `(a, b, c)`, or one for each step.
            Only `"polar_express"` converges with more steps; the others settle near one.
        ns_steps: The number of steps, unless `ns_coeffs` lists them.
        eps: Added to the norm.
        preconditioning: The norm `|x|`; `"schatten"` is the Schatten 4-norm. `"aol"` divides each
            row by the root of its absolute sum in `x xᴴ`, which also changes the direction.
    """
    x = widen(x)
    require(x.ndim >= 2, f"orthogonalize: needs matrices, but the shape is {x.shape}.")
    table = jnp.asarray(coefficient_table(ns_coeffs, ns_steps), real_dtype(x.dtype))  # type: ignore[arg-type]
    rows = [table] * ns_steps if table.ndim == 1 else list(table)
    is_tall = x.shape[-2] > x.shape[-1]
    x = _contracted(x.mT if is_tall else x, eps, preconditioning)
    x = jax.lax.platform_dependent(
        cpu=lambda: _iterated(x, rows, False), default=lambda: _iterated(x, rows, True)
    )
    return x.mT if is_tall else x
