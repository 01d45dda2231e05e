"""Adam with a second, slow momentum: AdEMAMix and its simplified form."""

from typing import Any, NamedTuple

from gradxform.base.checks import Decay, DecayOrSchedule, NonNegative, Rate, require_state
from gradxform.base.numerics import (
    bounded_sum,
    moving_average,
    safe_increment,
    square,
    value_at,
    zero_count,
)
from gradxform.base.types import Array, GradientTransformation, Mask, Tree
from gradxform.core.chain import chain
from gradxform.core.pair import transformation
from gradxform.core.rule import lift
from gradxform.core.walk import Leafwise, Plan
from gradxform.optimizers.adaptive.adam import Corrections
from gradxform.storage.slots import Slot
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights


class ScaleByAdemamixState(NamedTuple):
    """The step count, twice; the fast and slow averages of the gradient; that of its square."""

    count: Array  # type: ignore[assignment]
    count_m2: Array
    m1: Tree
    m2: Tree
    nu: Tree


class _Averages(NamedTuple):
    count: Array  # type: ignore[assignment]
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

    def scalars(t: Array) -> Any:
        corrections = Corrections.at(t, b1, b2, eps, eps_root)
        root = Corrections.at(t, 0.0, b2, eps, eps_root).mu
        return corrections, root * value_at(alpha, t - 1), value_at(b3, t - 1)

    def rule(g: Array, fast: Array, slow: Array, nu: Array, *, scalars: Any) -> tuple[Array, ...]:
        corrections, share, decay = scalars
        fast, slow = moving_average(fast, g, b1), slow + (1 - decay) * (g - slow)
        nu = moving_average(nu, square(g), b2)
        return (corrections.mean(g, fast) + share * slow) / corrections.spread(nu), fast, slow, nu

    mean = Slot(dtype=mu_dtype)
    inner = lift(rule, _Averages, scalars=scalars, m1=mean, m2=mean, nu=Slot(squares=True))

    def with_count(count: Array, averages: _Averages) -> ScaleByAdemamixState:
        return ScaleByAdemamixState(count_m2=count, **averages._asdict())

    def plan(state: Any) -> Plan:
        require_state(state, ScaleByAdemamixState)
        passes, averages = inner.update.plan(state)  # type: ignore[attr-defined]
        return Plan(passes, lambda: with_count(safe_increment(state.count_m2), averages()))

    return GradientTransformation(
        lambda params: with_count(zero_count(), inner.init(params)), Leafwise(plan)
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

    def scalars(t: Array) -> Corrections:
        corrections = Corrections.at(t, 0.0, b2, eps, eps_root)
        return corrections._replace(g=corrections.mu * value_at(alpha, t - 1))

    def rule(g: Array, m: Array, nu: Array, *, scalars: Corrections) -> tuple[Array, ...]:
        m, nu = bounded_sum(b1 * m, g), moving_average(nu, square(g), b2)
        return scalars.step(g, m, nu), m, nu

    return lift(
        rule,
        ScaleBySimplifiedAdEMAMixState,
        scalars=scalars,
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
