"""Adam with a second, slow momentum: AdEMAMix and its simplified form."""

from typing import Any, NamedTuple

from gradxform.extend import (
    Array,
    Decay,
    DecayOrSchedule,
    GradientTransformation,
    Mask,
    NonNegative,
    Rate,
    Scalar,
    Slot,
    Tree,
    bounded_sum,
    chain,
    debiased,
    denominator,
    lift,
    moving_average,
    safe_increment,
    square,
    transformation,
    value_at,
    zero_count,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdemamixState(NamedTuple):
    """The step count, twice; the fast and slow averages of the gradient; that of its square."""

    count: Array  # type: ignore[assignment]
    count_m2: Array
    m1: Tree
    m2: Tree
    nu: Tree


class ScaleBySimplifiedAdEMAMixState(NamedTuple):
    """The step count, the decaying sum of the gradients, and the average of their squares."""

    t: Array
    m: Tree
    n: Tree


@transformation
def scale_by_ademamix(
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: DecayOrSchedule = 0.9999,
    alpha: Rate = 6.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
) -> GradientTransformation:
    """`scale_by_adam`, with a slow average of the gradient added to the fast one.

        s = b3 s + (1 - b3) g
        update = (m' + alpha s) / (sqrt(v' + eps_root) + eps)

    `b3` and `alpha` may be schedules, and long runs should warm both up. `mu_dtype` is how both
    averages are stored.

    Pagliardini, Ablin and Grangier, "The AdEMAMix optimizer: better, faster, older", 2024.
    """

    def scalars(t: Array, *, state: ScaleByAdemamixState) -> tuple[Any, dict[str, Array]]:
        schedules = value_at(alpha, t - 1), value_at(b3, t - 1)
        return schedules, {"count_m2": safe_increment(state.count_m2)}

    def rule(
        g: Array, m1: Array, m2: Array, nu: Array, *, t: Array, scalars: Any
    ) -> tuple[Array, ...]:
        alpha, b3 = scalars
        m1 = moving_average(m1, g, b1)
        m2 = m2 + (1 - b3) * (g - m2)
        nu = moving_average(nu, square(g), b2)
        mean = debiased(m1, b1, t) + alpha * m2
        return mean / denominator(debiased(nu, b2, t), eps, eps_root), m1, m2, nu

    return lift(
        rule,
        ScaleByAdemamixState,
        yields="direction",
        scalars=scalars,
        shared={"count_m2": lambda params: zero_count()},
        m1=Slot(dtype=mu_dtype),
        m2=Slot(dtype=mu_dtype),
        nu=Slot(squares=True),
    )


@transformation
def ademamix(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: DecayOrSchedule = 0.9999,
    alpha: Rate = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """AdEMAMix: `scale_by_ademamix`, decoupled weight decay, then the learning rate."""
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@transformation
def scale_by_simplified_ademamix(
    b1: Decay = 0.99,
    b2: Decay = 0.95,
    alpha: Rate = 0.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
) -> GradientTransformation:
    """AdEMAMix with one momentum: the gradient itself stands in for the fast average.

        m = b1 m + g
        update = (m + alpha g) / (sqrt(v' + eps_root) + eps)

    Morwani et al., "Connections between schedule-free optimizers, AdEMAMix, and accelerated SGD
    variants", 2025.
    """

    def rule(g: Array, m: Array, n: Array, *, t: Array, scalars: Scalar) -> tuple[Array, ...]:
        m = bounded_sum(b1 * m, g)
        n = moving_average(n, square(g), b2)
        return (m + scalars * g) / denominator(debiased(n, b2, t), eps, eps_root), m, n

    return lift(
        rule,
        ScaleBySimplifiedAdEMAMixState,
        yields="direction",
        scalars=lambda t: value_at(alpha, t - 1),
        counter="t",
        m=Slot(),
        n=Slot(squares=True),
    )


@transformation
def simplified_ademamix(
    learning_rate: Rate,
    b1: Decay = 0.99,
    b2: Decay = 0.95,
    alpha: Rate = 0.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
) -> GradientTransformation:
    """`scale_by_simplified_ademamix`, decoupled weight decay, then the learning rate."""
    return chain(
        scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
