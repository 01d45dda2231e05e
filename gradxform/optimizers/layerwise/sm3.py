"""SM3."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    Fraction,
    GradientTransformation,
    NonNegative,
    Rate,
    Slot,
    Tree,
    bounded_sum,
    chain,
    denominator,
    filled_like,
    largest,
    lift,
    moving_average,
    square,
    summed,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleBySM3State(NamedTuple):
    """For each leaf, a list `mu` with one accumulator per axis, and the momentum `nu`."""

    mu: Tree
    nu: Tree


def _other_axes(x: Array) -> list[tuple[int, ...]]:
    """For each accumulator, the axes that it spans. A scalar has one accumulator too."""
    return [tuple(a for a in range(x.ndim) if a != kept) for kept in range(max(x.ndim, 1))]


def _accumulators(param: Array) -> list[Array]:
    return [summed(filled_like(param.real), axes) for axes in _other_axes(param)]


@transformation
def scale_by_sm3(
    b1: Decay = 0.9, b2: Fraction = 1.0, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """AdaGrad with one accumulator per row, column and so on, then momentum (SM3-II).

        G[i, j] = min(row[i], col[j]) + g[i, j]²
        row[i] = max of G[i, :]        col[j] = max of G[:, j]
        update = m = b1 m + (1 - b1) g / sqrt(G + eps)

    With `b2 < 1`, the two terms of `G` are weighted by `b2` and `1 - b2`.

    Anil et al., "Memory-efficient adaptive optimization", 2019.
    """

    def rule(g: Array, momentum: Array, sums: list[Array], *, scalars: Array) -> tuple[Any, ...]:
        spans = _other_axes(g)
        bound = functools.reduce(jnp.minimum, map(jnp.expand_dims, sums, spans))
        total = bounded_sum(b2 * bound, scalars * square(g))
        momentum = moving_average(momentum, g / denominator(total, eps_root=eps), b1)
        # The maximum over an empty axis is minus infinity.
        sums = [jnp.maximum(largest(total, axes), 0) if axes else total for axes in spans]
        return momentum, momentum, sums

    return lift(
        rule,
        ScaleBySM3State,
        yields="direction",
        scalars=lambda _: jnp.where(b2 == 1, 1.0, 1 - b2),
        nu=Slot(),
        mu=Slot(_accumulators, squares=True),
    )


@transformation
def sm3(
    learning_rate: Rate, momentum: Decay = 0.9, eps: NonNegative = 1e-8
) -> GradientTransformation:
    """SM3: `scale_by_sm3`, then the learning rate."""
    return chain(scale_by_sm3(momentum, eps=eps), scale_by_learning_rate(learning_rate))
