"""Eigenvalues and roots of matrices, from matrix products alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import gradxform.tree as tree
from gradxform.base.checks import Refusal, require
from gradxform.base.numerics import cast, real_dtype, widen, working_dtype
from gradxform.base.types import Array, Scalar, Tree
from gradxform.core.reductions import norm
from gradxform.projections import direction

_HIGHEST = jax.lax.Precision.HIGHEST


def _square_matrix(matrix: Any) -> Array:
    matrix = widen(jnp.asarray(matrix))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise Refusal(f"`matrix` must be square, but has shape {matrix.shape}. Batch with `vmap`.")
    return matrix


def power_iteration(
    matrix: ArrayLike | Callable[[Tree], Tree],
    *,
    v0: Tree = None,
    num_iters: int = 100,
    error_tolerance: Scalar = 1e-6,
    precision: jax.lax.Precision = _HIGHEST,
    key: Array | None = None,
) -> tuple[Array, Tree]:
    """The eigenvalue `λ` of largest magnitude, and a unit eigenvector `v`, in float32 or wider.

    Args:
        matrix: A square matrix `A`, or a function that multiplies a tree by one.
        v0: Where to start; by default, uniform in [-1, 1]. Required if `matrix` is a function.
        num_iters: The most iterations to make.
        error_tolerance: Stops once `|A v - λ v| <= error_tolerance |λ|`.
        precision: That of the matrix products.
        key: Draws the default `v0`.
    """
    if callable(matrix):
        require(v0 is not None, "`v0` is needed when `matrix` is a function, to give its shapes.")
    else:
        matrix = _square_matrix(matrix)
        if v0 is None:
            key = jax.random.key(0) if key is None else key
            v0 = jax.random.uniform(key, matrix.shape[:1], real_dtype(matrix.dtype), -1, 1)
        v0 = cast(v0, working_dtype(matrix, v0))

    def times(v: Tree) -> Tree:
        if callable(matrix):
            return tree.cast_like(matrix(tree.cast_like(v, v0)), v)
        return jnp.matmul(matrix, v, precision=precision)

    def advance(v: Tree, image: Tree) -> Tree:
        unit, length = direction(image)
        return tree.where(length == 0, v, unit)

    def is_unfinished(carry: Any) -> Array:
        count, v, image = carry
        value = tree.vdot(v, image)
        residual = tree.norm(tree.add_scale(image, -value, v))
        return (count < num_iters) & (residual > error_tolerance * jnp.abs(value))

    def step(carry: Any) -> Any:
        v = advance(*carry[1:])
        return carry[0] + 1, v, times(v)

    v, _ = direction(jax.tree.map(widen, v0))
    _, v, image = jax.lax.while_loop(is_unfinished, step, (0, v, times(v)))
    return tree.vdot(v, image), advance(v, image)


def matrix_inverse_pth_root(
    matrix: ArrayLike,
    p: int,
    num_iters: int = 100,
    ridge_epsilon: Scalar = 1e-6,
    error_tolerance: Scalar = 1e-6,
    precision: jax.lax.Precision = _HIGHEST,
) -> tuple[Array, Array]:
    """`(A + ridge_epsilon λ I)^(-1/p)` for positive semi-definite `A`, and the iteration's error.

    `λ` is the largest eigenvalue, or 1 for a zero matrix. The coupled Newton iteration

        T = ((p + 1) I - M) / p        X = X T        M = T^p M

    runs until the error `max |M - I|` is within the tolerance, or starts to grow.

    Guo and Higham, "A Schur-Newton method for the matrix pth root and its inverse", 2006.
    """
    require((p >= 1) & (p % 1 == 0), "`p` must be a whole number >= 1.")
    require(ridge_epsilon >= 0, "`ridge_epsilon` must be >= 0.")
    a = _square_matrix(matrix)
    eye, order = jnp.eye(len(a), dtype=a.dtype), cast(p, a.dtype)
    top = jnp.abs(power_iteration(a, precision=precision)[0]).astype(a.dtype)
    top = jnp.where(top == 0, 1, top)
    a = a / top + cast(ridge_epsilon, a.dtype) * eye

    def product(x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision=precision)

    def step(carry: Any) -> Any:
        count, root, m, error, _ = carry
        t = eye + (eye - m) / order
        m = jax.lax.fori_loop(0, jnp.asarray(p, int), lambda _, m: product(t, m), m)
        new_error = jnp.abs(m - eye).max()
        improves = new_error < 1.2 * error
        root, error = tree.where(improves, (product(root, t), new_error), (root, error))
        return count + 1, root, m, error, improves

    def is_unfinished(carry: Any) -> Array:
        count, _, _, error, improves = carry
        return (count < num_iters) & (error > error_tolerance) & improves

    # With the eigenvalues of M in (0, 1], they all rise to 1 without overshooting.
    size = norm(a).astype(a.dtype)
    start = (0, eye, a / size, jnp.abs(a / size - eye).max(), True)
    _, root, _, error, _ = jax.lax.while_loop(is_unfinished, step, start)
    return root * top ** (-1 / order) * size ** (-1 / order), error
