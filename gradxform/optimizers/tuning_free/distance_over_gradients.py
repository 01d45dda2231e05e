"""Distance over gradients, leaf by leaf."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Finite,
    GradientTransformation,
    NonNegative,
    Positive,
    Slot,
    Tree,
    bounded_sum,
    denominator,
    filled_like,
    lift,
    norm,
    summed,
    transformation,
    with_squared_norm,
)


class ScaleByDistanceOverGradientsState(NamedTuple):
    """For each leaf: the farthest it has moved, its sum of squared norms, and where it began."""

    max_dist: Tree
    grad_sum_of_squares: Tree
    init_params: Tree


@transformation
def scale_by_distance_over_gradients(
    reps_rel: Positive = 1e-6,
    eps: NonNegative = 1e-8,
    param_dtype: Any = jnp.float32,
    global_scale: Finite = 1.0,
) -> GradientTransformation:
    """Set each leaf's step size from how far it has moved (L-DoG). Follow it with `scale(-1)`.

        r = max(r, ‖p - p₀‖)
        G += ‖g‖²
        update = global_scale r g / sqrt(G + eps)

    Ivgi, Hinder and Carmon, "DoG is SGD's best friend: a parameter-free dynamic step size
    schedule", 2023.

    Args:
        reps_rel: `r` starts at `reps_rel (1 + ‖p₀‖)`.
        eps: Added under the root.
        param_dtype: How to store `p₀`. Float32 widens to suit wider parameters.
        global_scale: Multiplies the update.
    """

    def rule(
        g: Array, reach: Array, total: Array, origin: Array, *, param: Array
    ) -> tuple[Array, ...]:
        g, power = with_squared_norm(g)
        reach, total = jnp.maximum(reach, norm(param - origin)), bounded_sum(total, power)
        step_size = global_scale * reach / denominator(total[0], eps_root=eps)
        return step_size * g, reach, total, origin

    return lift(
        rule,
        ScaleByDistanceOverGradientsState,
        yields="direction",
        max_dist=Slot(lambda param: reps_rel * (1 + norm(param)), squares=True),
        grad_sum_of_squares=Slot(lambda param: summed(filled_like(param.real))[None], squares=True),
        init_params=Slot(jnp.copy, dtype=None if param_dtype == jnp.float32 else param_dtype),
    )
