"""NorMuon in coordinates that decorrelate each layer's inputs."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Count,
    Decay,
    Domain,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    Tree,
    summed,
    transformation,
    when,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.factors import Factor, decomposing, factored, most_inputs
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.normuon import evened, fading, first_neurons
from gradxform.optimizers.matrix.orthogonal import Coefficients, coefficient_table, orthogonalize
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed
from gradxform.optimizers.matrix.views import adjoint, product, rough_product

# With less, float32's rounding errors can make a wide layer's factor indefinite.
Damping: TypeAlias = Annotated[Scalar, Domain("a number >= 0.01", lambda x: 0.01 <= x < jnp.inf)]

_BLOCK = 16  # LAPACK factors this many rows without waking its threads.


class WhitenedFactors(NamedTuple):
    """The input side, or `None` if it is too large, and each neuron's mean square step."""

    inputs: Factor | None
    nu: Array


def _identity_like(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _inverse_cholesky(x: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(x), _identity_like(x), lower=True)


def _inverse_cholesky_in_blocks(x: Array) -> Array:
    """`cholesky(x)⁻¹` without LAPACK's threads, which would go on spinning and slow XLA's."""
    size, spare = x.shape[1], -x.shape[1] % _BLOCK
    index = jnp.arange(size + spare)
    x = jnp.pad(x, [(0, 0), (0, spare), (0, spare)]) + jnp.diag(index >= size).astype(x.dtype)[None]

    def eliminated(k: Array, x: Array) -> Array:
        # Columns that are done hold the result, and the others what is left to factor.
        start, block_of = k * _BLOCK, (index // _BLOCK)[None, None]
        rows = jax.lax.dynamic_slice_in_dim(x, start, _BLOCK, 1)
        pivot = decomposing(_inverse_cholesky, jax.lax.dynamic_slice_in_dim(rows, start, _BLOCK, 2))
        rows = jax.lax.dynamic_update_slice_in_dim(product(pivot, rows), pivot, start, 2)
        below = adjoint(jnp.where(block_of > k, rows, 0))
        x = jnp.where(block_of == k, 0, x) - product(below, rows)
        return jax.lax.dynamic_update_slice_in_dim(x, jnp.where(block_of > k, 0, rows), start, 1)

    return jax.lax.fori_loop(0, len(index) // _BLOCK, eliminated, x)[:, :size, :size]


def _inverted(side: Factor, damping: Scalar) -> Factor:
    gram, identity = side.normalised()[0], _identity_like(side.gram)
    # `squares / trace` is a typical large eigenvalue. Rare inputs would pull a plain mean down.
    squares, trace = (summed(gram.conj() * x, (1, 2), keepdims=True) for x in (gram, identity))
    damped = gram * (trace / squares) + jax.lax.stop_gradient(damping) * identity
    inverse = jax.lax.platform_dependent(
        damped, cpu=_inverse_cholesky_in_blocks, default=_inverse_cholesky
    )
    return Factor(side.gram, inverse)


@transformation
@resolving_axes
def scale_by_whitened_muon(
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    damping: Damping = 0.05,
    refresh_every: Count = 5,
    max_dimension: Count = 4096,
    ns_coeffs: Coefficients = "standard",
    ns_steps: Count = 5,
    nesterov: bool = True,
    consistent_rms: Positive = 0.2,
    axes: Mask = None,
) -> GradientTransformation:
    """Orthogonalise the momentum in coordinates where a layer's inputs are uncorrelated.

        L = b2 L + (1 - b2) g gᴴ,  which has a row for each input
        W = cholesky(L trace(L) / trace(L²) + damping I)⁻¹
        o = Wᴴ orthogonalize(W m'),  whose neurons are evened out as in `scale_by_normuon`

    Muon takes equal steps in all directions, but the loss is more sensitive along inputs that are
    large or common. `W` is the identity until its first refresh, and derivatives treat it as a
    constant.

    The idea is that of Xu et al., "FISMO: Fisher-structured momentum-orthogonalized optimizer",
    2026, and Zhang et al., "Mousse: rectifying the geometry of Muon with curvature-aware
    preconditioning", 2026. This variant is ours: it whitens one side, and needs no eigenvectors.

    Args:
        damping: Added to the eigenvalues of `L`, as a fraction of a typical large one. With too
            little, the noise of rare inputs takes over the step, such as an image's border pixels.
        refresh_every: Steps between refreshes of `W`.
        max_dimension: A matrix with more inputs is not whitened, and stores no factor; nor is one
            with more than eight for each output. The rest are those of `scale_by_normuon`.
    """
    steps = int(ns_steps)
    table = coefficient_table(ns_coeffs, steps)

    def first(count: int, inputs: int, outputs: int, dtype: Any) -> WhitenedFactors:
        is_whitened = inputs <= most_inputs(outputs, max_dimension)
        side = Factor.first(count, inputs, dtype) if is_whitened else None
        return WhitenedFactors(side, first_neurons(count, inputs, outputs, dtype))

    def rule(
        g: Array,
        m: Array,
        old: WhitenedFactors,
        *,
        t: Array,
        table: Array,
        damping: Scalar,
        b2: Scalar,
        eps: Scalar,
        size: Scalar,
    ) -> tuple[Array, WhitenedFactors]:
        if old.inputs is None:
            side, o = None, orthogonalize(m, table, steps, eps)
            direction = o
        else:
            seen = old.inputs.observe(g, b2, rough_product)
            side = when(t % refresh_every == 0, lambda: _inverted(seen, damping), seen)
            o = orthogonalize(rough_product(side.cached, m), table, steps, eps)
            direction = rough_product(adjoint(side.cached), o)
        update, nu = evened(direction, old.nu, b2, eps, size * fading(o))
        return update, WhitenedFactors(side, nu)

    shared = {"table": table, "damping": damping, "b2": b2, "eps": eps, "size": consistent_rms}
    return factored(rule, first, momentum(b1, nesterov, mu_dtype), axes, None, **shared)


@transformation
def whitened_muon(
    learning_rate: Rate,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    damping: Damping = 0.05,
    refresh_every: Count = 5,
    max_dimension: Count = 4096,
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_whitened_muon` for a model's hidden matrices and AdamW for the rest, as `muon`."""

    def directions(axes: Tree) -> list[GradientTransformation]:
        direction = scale_by_whitened_muon(
            b1,
            b2,
            eps,
            mu_dtype,
            damping=damping,
            refresh_every=refresh_every,
            max_dimension=max_dimension,
            axes=axes,
        )
        return [direction]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(adam_b1, adam_b2, eps, mu_dtype=mu_dtype)
    return routed(
        "whitened_muon", directions, steps, adam, steps.at_rate(adam_learning_rate), routes
    )
