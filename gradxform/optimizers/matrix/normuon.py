"""NorMuon: Muon, with every output neuron given steps of one size."""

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
    Stage,
    Tree,
    denominator,
    mean,
    moving_average,
    norm,
    real_dtype,
    require_state,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.orthogonal import Coefficients, coefficient_table, orthogonalize
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed


class NorMuonState(NamedTuple):
    """The step count, the gradient's moving average, and each neuron's mean square step."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def first_neurons(count: int, inputs: int, outputs: int, dtype: Any) -> Array:
    """Each output neuron's mean square step, before the first."""
    return jnp.zeros((count, 1, outputs), real_dtype(dtype))


def fading(o: Array) -> Array:
    """One for each orthogonalised matrix, until its momentum falls below `eps` and `o` shrinks."""
    # Until then, even a matrix of rank one has a norm above a half.
    return jnp.minimum(2 * norm(o, (1, 2), keepdims=True), 1)


def with_rms(x: Array, size: Scalar, eps: Scalar) -> Array:
    """Each matrix, scaled to a root mean square of `size` unless its own is below `eps`."""
    return x * (size / denominator(mean(square(x), (1, 2), keepdims=True), eps))


def evened(o: Array, nu: Array, b2: Scalar, eps: Scalar, size: Scalar) -> tuple[Array, Array]:
    """Steps `o` with all neurons alike and a root mean square of `size`; and the new `nu`."""
    nu = moving_average(nu, mean(square(o), 1, keepdims=True), b2)
    return with_rms(o / denominator(nu, eps), size, eps), nu


@transformation
@resolving_axes
def scale_by_normuon(
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    ns_coeffs: Coefficients = "standard",
    ns_steps: Count = 5,
    nesterov: bool = True,
    consistent_rms: Positive = 0.2,
    axes: Mask = None,
) -> GradientTransformation:
    """Orthogonalise the momentum, then even out the output neurons.

        o = orthogonalize(m'),  with m' as in `scale_by_muon`
        v = b2 v + (1 - b2) (the mean of o² over each neuron's inputs)
        n = o / (sqrt(v) + eps)
        update = consistent_rms min(1, 2 |o|) n / rms(n)

    The minimum is one, except that steps fade as Muon's do after the gradient has stopped.

    Li et al., "NorMuon: making Muon more efficient and scalable", 2025. The paper's algorithm has
    `nesterov=False`, and the authors' code keeps Muon's norm in place of `consistent_rms`. The
    other arguments are those of `scale_by_muon`, whose `beta` is `b1`.
    """
    average, steps = momentum(b1, nesterov, mu_dtype), int(ns_steps)
    coefficient_table(ns_coeffs, steps)

    def rule(
        m: Array, nu: Array, *, table: Array, b2: Scalar, eps: Scalar, size: Scalar
    ) -> tuple[Array, Array]:
        o = orthogonalize(m, table, steps, eps)
        return evened(o, nu, b2, eps, size * fading(o))

    def init(params: Tree) -> NorMuonState:
        count, mu = average.init(params)
        return NorMuonState(count, mu, Matrices(params, None, axes).start(first_neurons))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, NorMuonState]:
        require_state(state, NorMuonState)
        updates, state = average.update(updates, state, params)
        updates, nu = Matrices(updates, params, axes, state=state).map(
            rule,
            held=state.nu,
            first=first_neurons,
            table=coefficient_table(ns_coeffs, steps),
            b2=b2,
            eps=eps,
            size=consistent_rms,
        )
        return updates, state._replace(nu=nu)

    return Stage(init, update, yields="direction")


@transformation
def normuon(
    learning_rate: Rate,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    ns_coeffs: Coefficients = "standard",
    ns_steps: Count = 5,
    nesterov: bool = True,
    consistent_rms: Positive = 0.2,
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_learning_rate: Rate | None = None,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_normuon` for a model's hidden matrices and AdamW for the rest, as in `muon`."""

    def directions(axes: Tree) -> list[GradientTransformation]:
        return [
            scale_by_normuon(
                b1,
                b2,
                eps,
                mu_dtype,
                ns_coeffs=ns_coeffs,
                ns_steps=ns_steps,
                nesterov=nesterov,
                consistent_rms=consistent_rms,
                axes=axes,
            )
        ]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(adam_b1, adam_b2, eps, mu_dtype=mu_dtype)
    return routed("normuon", directions, steps, adam, steps.at_rate(adam_learning_rate), routes)
