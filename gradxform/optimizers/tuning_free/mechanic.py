"""Learning a factor on any optimizer's steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.extend import (
    AnyTransformation,
    Array,
    Count,
    GradientTransformation,
    Leaves,
    NonNegative,
    Positive,
    Slot,
    Tree,
    bounded_or_nan,
    global_norm,
    global_sum,
    gradient_point,
    is_zero,
    map_trained,
    map_updates,
    real_dtype,
    real_product,
    require_params,
    require_state,
    safe_increment,
    safe_sqrt,
    stage,
    successor,
    transformation,
    with_exact_params,
    working_dtype,
    zero_count,
)


class MechanicState(NamedTuple):
    """The base optimizer's state, the step count, `r`, `m`, `v` and `s` for each `β`, and `p₀`."""

    base_optimizer_state: Any
    count: Array  # type: ignore[assignment]
    r: Array
    m: Array
    v: Array
    s: Array
    x0: Tree


def _tuned(state: MechanicState, gain: Array, s_init: Any, eps: Any) -> MechanicState:
    """One round of betting on the factor."""
    betas = jnp.asarray(1 - 0.1 ** np.arange(1, len(state.s) + 1), state.s.dtype)
    limit = float(jnp.finfo(state.s.dtype).max) ** 0.5 / 2
    h = jnp.clip(jnp.asarray(gain, state.s.dtype), -limit, limit)
    r = successor(betas * state.r + jnp.clip(h, -state.m, state.m) * state.s, state.r)
    m = successor(jnp.maximum(betas * state.m, jnp.abs(h) + eps), state.m)
    v = successor(betas**2 * state.v + h**2, state.v)
    s = (s_init / len(betas) * m + jnp.maximum(r, 0)) / (safe_sqrt(v) + eps)
    return state._replace(r=r, m=m, v=v, s=successor(s, state.s))


@transformation
def mechanize(
    base_optimizer: AnyTransformation,
    weight_decay: NonNegative = 1e-2,
    eps: Positive = 1e-8,
    s_init: Positive = 1e-6,
    num_betas: Count = 6,
) -> GradientTransformation:
    """Mechanic: scale the sum `Δ` of the base optimizer's steps by a factor `S` that it learns.

        Δ = (p - p₀) / (S + eps)
        h = -⟨Δ, g + weight_decay S ‖g‖ p / (‖p‖ + eps)⟩
        r = β r + s clip(h, ±m)        m = max(β m, |h| + eps)        v = β² v + h²
        s = (s_init m / num_betas + max(r, 0)) / (sqrt(v) + eps)
        S = sum of s over β = 0.9, 0.99, ...
        p = p₀ + S (Δ + u)             u is the base optimizer's update

    Cutkosky, Defazio and Mehta, "Mechanic: a learning rate tuner", 2023, in the form of its
    authors' release for Optax, which clips `h`. Their PyTorch release differs.

    Args:
        base_optimizer: An optimizer whose learning rate is 1, or a schedule that peaks there.
        weight_decay: Steadies the factor. It is not the base optimizer's weight decay.
        eps: Added to the divisors.
        s_init: The first factor, which should be too small.
        num_betas: How many time scales to bet on.
    """
    inner = stage(base_optimizer)

    def init(params: Tree) -> MechanicState:
        params = gradient_point(params)
        dtype = real_dtype(working_dtype(*jax.tree.leaves(params)))
        r, m, v, s = (jnp.full(int(num_betas), x, dtype) for x in (0.0, 0.0, 0.0, s_init))
        origin = Slot("param").first_values(params)
        return MechanicState(inner.init(params), zero_count(), r, m, v, s, origin)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, MechanicState)
        params = gradient_point(require_params(params))
        steps, base_state = inner.update(updates, state.base_optimizer_state, params, **extra)
        updates, before, pull = map_updates(bounded_or_nan, updates, params), state.s.sum(), 0.0

        def terms(function: Callable[..., Array]) -> list[Array]:
            return Leaves(map_trained(function, updates, params, state.x0)).trained(params)

        if not is_zero(weight_decay):
            slope, size = (
                global_norm(terms(lambda g, p, _: g)),
                global_norm(terms(lambda g, p, _: p)),
            )
            pull = weight_decay * before * slope / (size + eps)
        gain = global_sum(terms(lambda g, p, origin: real_product(g + pull * p, origin - p)))
        state = _tuned(state, gain / (before + eps), s_init, eps)
        after = state.s.sum()
        growth = (after - before - eps) / (before + eps)
        steps = map_trained(
            lambda u, p, origin: growth * (p - origin) + after * u, steps, params, state.x0
        )
        count = safe_increment(state.count)
        return steps, state._replace(base_optimizer_state=base_state, count=count)

    tx = inner.wrapped(
        init, update, "base_optimizer_state", rereads=True, rate=lambda state: state.s.sum()
    )
    return with_exact_params(tx)
