"""SOAP-Muon: orthogonalised momentum, preconditioned in the eigenbases of KL-SOAP."""

from typing import Any

from gradxform.extend import (
    Array,
    Count,
    Decay,
    Fraction,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    Tree,
    denominator,
    mean,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.optimizers.matrix.eigenbases import (
    Bases,
    KLFactors,
    refreshed_if_due,
    rotated,
    rotated_back,
)
from gradxform.optimizers.matrix.factors import factored, most_inputs
from gradxform.optimizers.matrix.momentum import momentum
from gradxform.optimizers.matrix.normuon import fading, with_rms
from gradxform.optimizers.matrix.orthogonal import orthogonalize
from gradxform.optimizers.matrix.roles import Role
from gradxform.optimizers.matrix.routed import Stepping, resolving_axes, routed

_FLOOR = 0.02  # Without it, rounding errors would be whitened where the gradient has no variance.


@transformation
@resolving_axes
def scale_by_soap_muon(
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: Any = None,
    *,
    look_ahead: Fraction = 0.3,
    damping: Positive = 2.0,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    consistent_rms: Positive = 0.2,
    axes: Mask = None,
) -> GradientTransformation:
    """Orthogonalise the momentum in coordinates where the gradient's noise is nearly even.

        n = Qlᴴ (m' + look_ahead (g - m')) Qr,  with m', v, Ql and Qr as in `scale_by_kl_soap`
        o = orthogonalize(n / sqrt(v / mean(v) + 0.02))
        d = Ql (o / sqrt(v / mean(v) + damping)) Qrᴴ
        update = consistent_rms d / rms(d),  which fades as in `scale_by_normuon`

    After Vyas, Zhao, Morwani, Kwun and Kakade, "Improving SOAP using iterative whitening and Muon",
    2025. This variant is ours: it has KL-SOAP's bases, and the second division, which shortens
    the step along the few directions of highest variance.

    Inputs that outnumber the outputs more than eightfold are not rotated.

    Args:
        look_ahead: The newest gradient's extra share. Nesterov's momentum has `1 - b1`.
        damping: With less, transformers gain a little, and small image models lose.
        consistent_rms: As in `scale_by_matrix_shape`. The rest are those of `scale_by_soap`.
    """

    def first(count: int, inputs: int, outputs: int, dtype: Any) -> KLFactors:
        longest = most_inputs(outputs, max_dimension)
        return KLFactors.first(longest, count, inputs, outputs, dtype)

    def rule(
        g: Array,
        m: Array,
        old: KLFactors,
        *,
        t: Array,
        b2: Scalar,
        eps: Scalar,
        look_ahead: Scalar,
        damping: Scalar,
        size: Scalar,
    ) -> tuple[Array, Bases]:
        new = old.observe(g, b2)
        typical = mean(new.nu, (1, 2), keepdims=True)

        def spread(floor: Scalar) -> Array:
            relative = denominator(new.nu + floor * typical, eps) / denominator(typical, eps)
            return relative.astype(g.dtype)

        o = orthogonalize(rotated(new, m + look_ahead * (g - m)) / spread(_FLOOR), eps=eps)
        update = rotated_back(new, with_rms(o / spread(damping), size * fading(o), eps))
        return update, refreshed_if_due(new, t, refresh_every)

    shared = {"b2": b2, "eps": eps, "look_ahead": look_ahead, "damping": damping}
    average = momentum(b1, False, mu_dtype)
    return factored(rule, first, average, axes, None, size=consistent_rms, **shared)


@transformation
def soap_muon(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: Rate = 0.1,
    weight_decay_mask: Mask = None,
    mu_dtype: Any = None,
    *,
    look_ahead: Fraction = 0.3,
    damping: Positive = 2.0,
    refresh_every: Count = 10,
    max_dimension: Count = 4096,
    adam_b1: Decay = 0.8,
    adam_b2: Decay = 0.99,
    adam_learning_rate: Rate | None = None,
    embedding_scale: NonNegative = 3.0,
    vector_scale: NonNegative = 0.3,
    routes: Mask = None,
) -> GradientTransformation:
    """`scale_by_soap_muon` for a model's hidden matrices and AdamW for the rest, as in `muon`.

    Unlike `muon`, it decays weights by default.

    Args:
        embedding_scale: Multiplies Adam's steps for the embeddings that `param_roles` finds.
        vector_scale: The same for biases, norms' scales and other vectors.
    """

    def directions(axes: Tree) -> list[GradientTransformation]:
        direction = scale_by_soap_muon(
            b1,
            b2,
            eps,
            mu_dtype,
            look_ahead=look_ahead,
            damping=damping,
            refresh_every=refresh_every,
            max_dimension=max_dimension,
            axes=axes,
        )
        return [direction]

    steps = Stepping(learning_rate, weight_decay, weight_decay_mask)
    adam = scale_by_adam(adam_b1, adam_b2, eps, mu_dtype=mu_dtype)
    adam_steps = steps.at_rate(adam_learning_rate)
    scales: dict[Role, Scalar] = {"embedding": embedding_scale, "vector": vector_scale}
    return routed("soap_muon", directions, steps, adam, adam_steps, routes, scales)
