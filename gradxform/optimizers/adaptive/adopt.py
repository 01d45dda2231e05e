"""ADOPT."""

from typing import Any

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    GradientTransformation,
    Positive,
    Rate,
    Schedule,
    Slot,
    bounded,
    chain,
    denominator,
    lift,
    magnitude,
    quotient,
    require,
    schedule,
    square,
    transformation,
)
from gradxform.optimizers.adaptive.adam import ScaleByAdamState
from gradxform.transforms.scaling import scale_by_learning_rate


@schedule
def _fourth_root() -> Schedule:
    return lambda count: jnp.asarray(count, float) ** 0.25


_FOURTH_ROOT = _fourth_root()


def _clipped(x: Array, limit: Any) -> Array:
    if jnp.iscomplexobj(x):
        return x * jnp.minimum(quotient(limit, magnitude(x)), 1)
    return jnp.clip(x, -limit, limit)


@transformation
def scale_by_adopt(
    b1: Decay = 0.9,
    b2: Decay = 0.9999,
    eps: Positive = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _FOURTH_ROOT,
) -> GradientTransformation:
    """Normalise the gradient by earlier ones only, and then average it.

        n = clip(g / max(sqrt(v), eps), ±clip_value_fn(count))
        m = b1 m + (1 - b1) n
        v = b2 v + (1 - b2) g²
        update = m

    The first step only sets `v = g²`, and its update is zero.

    Taniguchi et al., "ADOPT: modified Adam can converge with any β2 with the optimal rate", 2024.

    Args:
        b1: Decay of the first moment.
        b2: Decay of the second moment.
        eps: The least that the gradient is divided by.
        mu_dtype: How to store the first moment; by default, in at least float32.
        nesterov: Return `b1 m + (1 - b1) n`.
        use_clipping: Whether to clip `n`.
        clip_value_fn: The limit, from the number of earlier updates; by default, its fourth root.
    """
    require(callable(clip_value_fn), "`clip_value_fn` must be a function of the step count.")

    def scalars(t: Array) -> Any:
        limit = clip_value_fn(t - 1) if use_clipping else None
        return jnp.where(t == 1, 0.0, 1 - b1), jnp.where(t == 1, 1.0, 1 - b2), limit

    def rule(g: Array, mu: Array, nu: Array, *, scalars: Any) -> tuple[Array, ...]:
        mu_share, nu_share, limit = scalars
        normed = bounded(g / jnp.maximum(denominator(nu), eps))
        if limit is not None:
            normed = _clipped(normed, limit)
        mu, nu = mu + mu_share * (normed - mu), nu + nu_share * (square(g) - nu)
        return mu + mu_share * (normed - mu) if nesterov else mu, mu, nu

    return lift(
        rule,
        ScaleByAdamState,
        yields="direction",
        scalars=scalars,
        mu=Slot(dtype=mu_dtype),
        nu=Slot(squares=True),
    )


@transformation
def adopt(
    learning_rate: Rate,
    b1: Decay = 0.9,
    b2: Decay = 0.9999,
    eps: Positive = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Schedule = _FOURTH_ROOT,
) -> GradientTransformation:
    """ADOPT: `scale_by_adopt`, then the learning rate."""
    options: Any = {"use_clipping": use_clipping, "clip_value_fn": clip_value_fn}
    return chain(
        scale_by_adopt(b1, b2, eps, mu_dtype, nesterov=nesterov, **options),
        scale_by_learning_rate(learning_rate),
    )
