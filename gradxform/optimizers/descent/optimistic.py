"""Optimistic methods, for games and other saddle-point problems."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    Finite,
    GradientTransformation,
    NonNegative,
    Rate,
    Refusal,
    Slot,
    Tree,
    chain,
    lift,
    stage,
    transformation,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByOptimisticGradientState(NamedTuple):
    """The last gradient, if there has been one."""

    is_initial_step: Array
    previous_gradient: Tree


@transformation
def scale_by_optimistic_gradient(alpha: Finite = 1.0, beta: Finite = 1.0) -> GradientTransformation:
    """Expect the gradient's last change `d` to repeat: `alpha g + beta d`, with `d = 0` at first.

    Mokhtari, Ozdaglar and Pattathil, "A unified analysis of extra-gradient and optimistic gradient
    methods for saddle point problems: proximal point approach", 2020.
    """

    def scalars(t: None, *, state: ScaleByOptimisticGradientState) -> tuple[Array, Any]:
        return jnp.where(state.is_initial_step, 0.0, beta), {"is_initial_step": jnp.array(False)}

    def rule(g: Array, last: Array, *, scalars: Array) -> tuple[Array, Array]:
        return alpha * g + scalars * (g - last), g

    return lift(
        rule,
        ScaleByOptimisticGradientState,
        scalars=scalars,
        shared={"is_initial_step": lambda params: jnp.array(True)},
        yields="average",
        previous_gradient=Slot(exact=True),
    )


@transformation
def optimistic_gradient_descent(
    learning_rate: Rate, alpha: Finite = 1.0, beta: Finite = 1.0
) -> GradientTransformation:
    """Optimistic gradient descent: `scale_by_optimistic_gradient`, then the learning rate."""
    return chain(scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate))


@transformation
def optimistic_adam_v2(
    learning_rate: Rate,
    *,
    alpha: Finite = 1.0,
    beta: Finite = 1.0,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam: `scale_by_adam`, `scale_by_optimistic_gradient`, then the learning rate.

    Daskalakis et al., "Training GANs with optimism", 2018.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        scale_by_learning_rate(learning_rate),
    )


@transformation
def optimistic_adam(
    learning_rate: Rate,
    optimism: Finite | None = None,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """Optimistic Adam with two constant rates: `p -= lr u + optimism (u - last u)`.

    Here `u` is Adam's step, and `optimism` is `learning_rate` by default.
    """
    if callable(learning_rate):
        raise Refusal("`learning_rate` must be a number. For a schedule, use `optimistic_adam_v2`.")
    tx = optimistic_adam_v2(
        1.0,
        alpha=learning_rate,
        beta=learning_rate if optimism is None else optimism,
        b1=b1,
        b2=b2,
        eps=eps,
        eps_root=eps_root,
        mu_dtype=mu_dtype,
        nesterov=nesterov,
    )
    return stage(tx).declaring(rate=lambda state: learning_rate)
