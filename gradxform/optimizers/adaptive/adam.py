"""Adam and AdamW, plain and with Nesterov momentum."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.checks import Decay, NonNegative, Rate
from gradxform.base.numerics import (
    average_weight,
    bounded,
    denominator,
    is_zero,
    moving_average,
    square,
)
from gradxform.base.types import Array, GradientTransformation, Mask, Scalar, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.storage.slots import Slot
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdamState(NamedTuple):
    """The step count, and the moving averages of the gradient and of its square."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


class Corrections(NamedTuple):
    """Adam's bias corrections and epsilons at one step, folded together to save work per leaf."""

    mu: Scalar
    g: Scalar | None
    eps: Scalar
    eps_root: Scalar

    @classmethod
    def at(
        cls, t: Any, b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar, nesterov: bool = False
    ) -> "Corrections":
        """The factors at step `t`; with `None`, nothing is corrected. See `scale_by_adam`."""
        if t is None:
            return cls(b1, 1 - b1, eps, eps_root) if nesterov else cls(1.0, None, eps, eps_root)
        weight = average_weight(b2, t)
        root = weight / jnp.sqrt(weight)  # NaN, not a silent zero, if a traced `b2` is 1.
        eps, eps_root = eps * root, eps_root if is_zero(eps_root) else eps_root * weight
        if nesterov:
            mu = root * b1 / average_weight(b1, t + 1.0)
            return cls(mu, root * (1 - b1) / average_weight(b1, t), eps, eps_root)
        return cls(root / average_weight(b1, t), None, eps, eps_root)

    def mean(self, g: Array, mu: Array) -> Array:
        """`m'`, times `sqrt(1 - b2^t)`."""
        return self.mu * mu if self.g is None else self.mu * mu + self.g * g

    def spread(self, nu: Array) -> Array:
        """`sqrt(v' + eps_root) + eps`, times `sqrt(1 - b2^t)`."""
        return denominator(nu, self.eps, self.eps_root)

    def step(self, g: Array, mu: Array, nu: Array) -> Array:
        """`m' / (sqrt(v' + eps_root) + eps)`."""
        return self.mean(g, mu) / self.spread(nu)


def bounded_square(x: Array) -> Array:
    """`|x|²` for a sum of several gradients, which may exceed the lifter's cap on each."""
    return square(bounded(x, 0.99 * float(jnp.finfo(x.dtype).max) ** 0.5))


@transformation
def scale_by_adam(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> GradientTransformation:
    """Divide the gradient's moving average by its moving root mean square.

        m = b1 m + (1 - b1) g        m' = m / (1 - b1^t)
        v = b2 v + (1 - b2) g²       v' = v / (1 - b2^t)
        update = m' / (sqrt(v' + eps_root) + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.

    Args:
        b1: Decay of the first moment.
        b2: Decay of the second moment.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: How to store the first moment; by default, in at least float32.
        nesterov: Use `m' = b1 m / (1 - b1^(t+1)) + (1 - b1) g / (1 - b1^t)` (Dozat, 2016).
        bias_correction: Whether to divide by `1 - b^t`.
    """

    def rule(g: Array, mu: Array, nu: Array, *, scalars: Corrections) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(g), b2)
        return scalars.step(g, mu, nu), mu, nu

    return lift(
        rule,
        ScaleByAdamState,
        scalars=lambda t: Corrections.at(
            t if bias_correction else None, b1, b2, eps, eps_root, nesterov
        ),
        mu=Slot(dtype=mu_dtype),
        nu=Slot(squares=True),
    )


@transformation
def adam(
    learning_rate: Rate = 1e-3,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> GradientTransformation:
    """Adam: `scale_by_adam`, then the learning rate."""
    return chain(
        scale_by_adam(
            b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, bias_correction=bias_correction
        ),
        scale_by_learning_rate(learning_rate),
    )


@transformation
def adamw(
    learning_rate: Rate = 1e-3,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
) -> GradientTransformation:
    """Adam with decoupled weight decay: `p -= lr (m' / (sqrt(v') + eps) + weight_decay p)`.

    `mask` selects the leaves that decay. The other arguments are those of `scale_by_adam`.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """
    return chain(
        scale_by_adam(
            b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, bias_correction=bias_correction
        ),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@transformation
def nadam(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adam` with Nesterov momentum, at a constant `b1`.

    Dozat, "Incorporating Nesterov momentum into Adam", 2016.
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@transformation
def nadamw(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = True,
) -> GradientTransformation:
    """`adamw` with Nesterov momentum, as in `nadam`."""
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )
