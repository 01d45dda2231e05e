"""Muon with the signatures and defaults of `optax.contrib`."""

from typing import Any

import jax

from gradxform.base.checks import Count, Decay, NonNegative, Positive, Rate
from gradxform.base.trees import is_leaf, shape_of
from gradxform.base.types import GradientTransformation, Mask, Tree
from gradxform.core.pair import transformation
from gradxform.optimizers.matrix import muon as native
from gradxform.optimizers.matrix.muon import MuonState
from gradxform.optimizers.matrix.orthogonal import STANDARD, Coefficients, Preconditioning
from gradxform.optimizers.matrix.views import MatrixAxes

__all__ = ["MuonDimensionNumbers", "MuonState", "muon", "scale_by_muon"]

MuonDimensionNumbers = MatrixAxes


def _every_matrix(params: Tree) -> Tree:
    return jax.tree.map(
        lambda x: MatrixAxes() if len(shape_of(x)) == 2 else None, params, is_leaf=is_leaf
    )


@transformation
def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Count = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Mask = None,
) -> GradientTransformation:
    """`gradxform.scale_by_muon`, reading every 2D leaf as (inputs, outputs) by default."""
    axes = _every_matrix if weight_dimension_numbers is None else weight_dimension_numbers
    return native.scale_by_muon(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        axes=axes,
    )


@transformation
def muon(
    learning_rate: Rate,
    ns_coeffs: Coefficients = STANDARD,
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
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate | None = None,
    muon_weight_dimension_numbers: Mask = None,
    consistent_rms: Positive | None = None,
) -> GradientTransformation:
    """`gradxform.muon` with Optax's defaults.

    Every 2D leaf gets Muon, embeddings included, and its steps are not scaled to AdamW's. The
    other leaves follow `nesterov`, and do not follow `weight_decay`.
    """
    routes = muon_weight_dimension_numbers
    return native.muon(
        learning_rate,
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        weight_decay,
        weight_decay_mask,
        mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        adam_b1=adam_b1,
        adam_b2=adam_b2,
        adam_eps_root=adam_eps_root,
        adam_weight_decay=adam_weight_decay,
        adam_learning_rate=adam_learning_rate,
        adam_nesterov=nesterov,
        routes=_every_matrix if routes is None else routes,
        consistent_rms=consistent_rms,
    )
