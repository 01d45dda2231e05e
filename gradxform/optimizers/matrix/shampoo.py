"""Shampoo, in blocks, with Adam's step length."""

from typing import Any, NamedTuple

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
    average_weight,
    transformation,
    when,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.factors import Factor, decomposing, factored
from gradxform.optimizers.matrix.grafting import GraftState, grafting, with_norm_of
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed
from gradxform.optimizers.matrix.views import adjoint, product


class ShampooFactors(NamedTuple):
    """The two sides of each block."""

    left: Factor
    right: Factor


def _rooted(side: Factor, weight: Array, damping: Scalar) -> Factor:
    """With the inverse fourth root of `gram / weight`."""
    gram, size = side.normalised()
    values, vectors = decomposing(jnp.linalg.eigh, gram)
    # A floor, since adding the damping would leave the rounding errors of zero eigenvalues in.
    values = jnp.maximum(values, damping * values[:, -1:])
    roots = values[:, None, :] ** -0.25 * size**-0.25 * weight**0.25
    return Factor(side.gram, product(vectors * roots.astype(size.dtype), adjoint(vectors)))


@transformation
@resolving_axes
def scale_by_shampoo(
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    damping: Positive = 1e-6,
    mu_dtype: Any = None,
    *,
    refresh_every: Count = 10,
    block_size: Count = 1024,
    axes: Mask = None,
) -> GradientTransformation:
    """Whiten the rows and the columns of each block of each matrix.

        m = b1 m + (1 - b1) g      L = b2 L + (1 - b2) g gᴴ      R = b2 R + (1 - b2) gᴴ g
        update = L'^(-1/4) m' R'^(-1/4),  with Adam's corrections

    The roots are the identity until their first refresh, and derivatives treat them as constants.
    The size of the result is erratic, so `shampoo` grafts it.

    Gupta et al., "Shampoo: preconditioned stochastic tensor optimization", 2018, with the moving
    averages of Shi et al., "A distributed data-parallel PyTorch implementation of the distributed
    Shampoo optimizer for training neural networks at-scale", 2023.

    Args:
        damping: A floor for a factor's eigenvalues, as a fraction of its largest.
        refresh_every: Steps between refreshes of the roots.
        block_size: A longer side is cut into equal blocks no longer than this.
        axes: As in `scale_by_muon`. The other arguments are those of `scale_by_adam`.
    """

    def first(count: int, inputs: int, outputs: int, dtype: Any) -> ShampooFactors:
        return ShampooFactors(*(Factor.first(count, size, dtype) for size in (inputs, outputs)))

    def rule(
        g: Array, m: Array, old: ShampooFactors, *, t: Array, b2: Scalar, damping: Scalar
    ) -> tuple[Array, ShampooFactors]:
        seen = old.left.observe(g, b2), old.right.observe(adjoint(g), b2)
        left, right = when(
            t % refresh_every == 0,
            lambda: tuple(_rooted(side, average_weight(b2, t), damping) for side in seen),
            seen,
        )
        return product(product(left.cached, m), right.cached), ShampooFactors(left, right)

    average = momentum(b1, False, mu_dtype)
    return factored(rule, first, average, axes, int(block_size), b2=b2, damping=damping)


@transformation
def _graft_blocks(
    adam: GradientTransformation,
    direction: GradientTransformation,
    refresh_every: Count,
    block_size: Count,
    axes: Mask,
) -> GradientTransformation:
    """`graft` for Shampoo. Each block's roots have a scale of their own, so each is grafted."""

    def rule(d: Array, m: Array, _: None, *, t: Array) -> tuple[Array, None]:
        return jnp.where(t >= refresh_every, with_norm_of(d, m, (1, 2)), m), None

    def combine(aimed: Tree, sized: Tree, params: Tree, state: GraftState) -> Tree:
        blocks = Matrices(aimed, params, axes, int(block_size))
        return blocks.map(rule, sized, t=state.direction.count)[0]

    return grafting(adam, direction, combine)


_graft_blocks.__name__ = "graft"  # What `describe` calls it.


@transformation
def shampoo(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    damping: Positive = 1e-6,
    refresh_every: Count = 10,
    block_size: Count = 1024,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_shampoo` for a model's hidden matrices and AdamW for the rest, as in `muon`.

    Each block takes a step as long as Adam's would be, with the same `b1`, `b2` and `eps`. Until
    the first refresh of the roots, it takes Adam's step itself, as in Shi et al.
    """
    adam = scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype)

    def directions(axes: Tree) -> list[GradientTransformation]:
        direction = scale_by_shampoo(
            b1, b2, damping, mu_dtype, refresh_every=refresh_every, block_size=block_size, axes=axes
        )
        return [_graft_blocks(adam, direction, refresh_every, block_size, axes)]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    return routed("shampoo", directions, steps, adam, steps.at_rate(adam_learning_rate), routes)
