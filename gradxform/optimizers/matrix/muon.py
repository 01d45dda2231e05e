"""Muon: momentum with its singular values set to one."""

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
    checked_updates,
    init_empty_state,
    require_state,
    summed,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.orthogonal import (
    Coefficients,
    Preconditioning,
    coefficient_table,
    orthogonalize,
)
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed
from gradxform.optimizers.matrix.views import View


class MuonState(NamedTuple):
    """The step count, the gradient's moving average, and the iteration's coefficients."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    ns_coeffs: Array


@transformation
@resolving_axes
def scale_by_muon(
    ns_coeffs: Coefficients = "standard",
    ns_steps: Count = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    axes: Mask = None,
) -> GradientTransformation:
    """Orthogonalise the gradient's moving average, matrix by matrix.

        m = beta m + (1 - beta) g
        update = orthogonalize(m'),  with m' corrected as in `scale_by_adam`

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024.

    Args:
        ns_coeffs: As in `orthogonalize`, like `ns_steps`, `eps` and `preconditioning`.
        beta: Decay of the moving average.
        mu_dtype: How to store it; by default, in at least float32.
        nesterov: Whether it looks one step ahead.
        adaptive: Multiply each matrix by its inner product with `m'`, which is the dual norm.
        axes: `MatrixAxes` in the parameters' structure or a prefix, or a function that makes them.
            Where there are none, the layout is read from the model, as by `matrix_routes`.
    """
    average, steps = momentum(beta, nesterov, mu_dtype), int(ns_steps)
    coefficient_table(ns_coeffs, steps)

    def rule(m: Array, _: None, *, table: Array, eps: Scalar) -> tuple[Array, None]:
        o = orthogonalize(m, table, steps, eps, preconditioning)
        return o * summed((m.conj() * o).real, (1, 2), keepdims=True) if adaptive else o, None

    def init(params: Tree) -> MuonState:
        Matrices(params, None, axes)  # Refuses axes that do not fit.
        count, mu = average.init(params)
        return MuonState(count, mu, jnp.asarray(coefficient_table(ns_coeffs, steps)))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, MuonState]:
        require_state(state, MuonState)
        means, state = average.update(updates, state, params)
        matrices = Matrices(means, params, axes, state=state)
        updates, _ = matrices.map(rule, table=state.ns_coeffs, eps=eps)
        return updates, state

    return Stage(init, update, yields="direction")


@transformation
def scale_by_matrix_shape(
    consistent_rms: Positive | None = 0.2, *, axes: Mask = None
) -> GradientTransformation:
    """Scale orthogonal matrices by `consistent_rms sqrt(max(inputs, outputs))`.

    Their entries then have that root mean square, and 0.2 is about that of AdamW's steps (Liu et
    al., "Muon is scalable for LLM training", 2025). With `None`, the factor is the original
    `sqrt(max(1, outputs / inputs))`. `axes` is as in `scale_by_muon`.
    """

    def rule(view: View, x: Array) -> Array:
        if consistent_rms is None:
            return x * max(1, view.outputs / view.inputs) ** 0.5
        return x * (consistent_rms * max(view.inputs, view.outputs) ** 0.5)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        updates = checked_updates(updates, params)
        return Matrices(updates, params, axes).each(rule), state

    return Stage(init_empty_state, update, yields="gradient")


@transformation
def muon(
    learning_rate: Rate,
    ns_coeffs: Coefficients = "standard",
    ns_steps: Count = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: Rate | None = None,
    adam_learning_rate: Rate | None = None,
    adam_nesterov: bool = False,
    routes: Mask = None,
    consistent_rms: Positive | None = 0.2,
) -> GradientTransformation:
    """Muon for a model's hidden matrices and AdamW for the rest, both at AdamW's learning rate.

    Arguments not listed are those of `scale_by_muon`, `scale_by_matrix_shape` and `adamw`.

    Args:
        weight_decay: Decoupled, as in `adamw`.
        weight_decay_mask: Which leaves decay. By default, all but biases, norms' scales and other
            vectors, stacked ones too. `True` means all.
        adam_weight_decay: For all AdamW's leaves, vectors included, in place of those two.
        adam_learning_rate: For AdamW's leaves, in place of `learning_rate`.
        routes: `MatrixAxes`, or `None` for AdamW, in the parameters' structure or a prefix; or a
            function that makes them from the whole model. By default, `matrix_routes(params)`.
    """

    def directions(axes: Tree) -> list[GradientTransformation]:
        return [
            scale_by_muon(
                ns_coeffs,
                ns_steps,
                beta,
                eps,
                mu_dtype,
                nesterov=nesterov,
                adaptive=adaptive,
                preconditioning=preconditioning,
                axes=axes,
            ),
            scale_by_matrix_shape(consistent_rms, axes=axes),
        ]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam_steps = steps.at_rate(adam_learning_rate)
    if adam_weight_decay is not None:
        adam_steps = Stepping(adam_steps.learning_rate, adam_weight_decay, True)
    adam = scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=adam_nesterov)
    return routed("muon", directions, steps, adam, adam_steps, routes)
