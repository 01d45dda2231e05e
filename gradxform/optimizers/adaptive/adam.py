"""Adam and AdamW, plain and with Nesterov momentum."""

from typing import Any, NamedTuple

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    Tree,
    average_weight,
    cast,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    square,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdamState(NamedTuple):
    """The step count, and the moving averages of the gradient and of its square."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def nesterov_mean(g: Array, mu: Array, b1: Scalar, t: Array) -> Array:
    """The debiased first moment one step ahead, as if `g` were to come again (Dozat, 2016)."""
    share = cast((1 - b1) / average_weight(b1, t), g.real.dtype)
    return debiased(b1 * mu, b1, t + 1.0) + share * g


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

    def rule(g: Array, mu: Array, nu: Array, *, t: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        nu = moving_average(nu, square(g), b2)
        if bias_correction:
            mu_hat = nesterov_mean(g, mu, b1, t) if nesterov else debiased(mu, b1, t)
            nu_hat = debiased(nu, b2, t)
        else:
            mu_hat, nu_hat = moving_average(mu, g, b1) if nesterov else mu, nu
        return mu_hat / denominator(nu_hat, eps, eps_root), mu, nu

    return lift(
        rule, ScaleByAdamState, yields="direction", mu=Slot(dtype=mu_dtype), nu=Slot(squares=True)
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
