"""Learning a factor on any optimizer's steps."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Count, NonNegative, Positive, require_state
from gradxform.base.numerics import is_zero, safe_increment, safe_sqrt, zero_count
from gradxform.base.trees import Leaves, gradient_point, require_params
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import global_norm, global_sum
from gradxform.core.walk import in_place
from gradxform.optimizers import joint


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
    r = joint.kept(betas * state.r + jnp.clip(h, -state.m, state.m) * state.s, state.r)
    m = joint.kept(jnp.maximum(betas * state.m, jnp.abs(h) + eps), state.m)
    v = joint.kept(betas**2 * state.v + h**2, state.v)
    s = (s_init / len(betas) * m + jnp.maximum(r, 0)) / (safe_sqrt(v) + eps)
    return state._replace(r=r, m=m, v=v, s=joint.kept(s, state.s))


@transformation
def mechanize(
    base_optimizer: GradientTransformation,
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
        params, shape = gradient_point(params), (int(num_betas),)
        r, m, v, s = (joint.first_scalar(params, x, shape) for x in (0.0, 0.0, 0.0, s_init))
        origin = joint.first_values({"x0": joint.ORIGIN}, params)
        return MechanicState(inner.init(params), zero_count(), r, m, v, s, **origin)

    @in_place
    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, MechanicState)
        params = gradient_point(require_params(params))
        steps, base_state = inner.update(updates, state.base_optimizer_state, params, **extra)
        updates, before, pull = joint.capped(updates, params), state.s.sum(), 0.0
        if not is_zero(weight_decay):
            size = global_norm(joint.terms(lambda g, p: p, updates, params))
            pull = weight_decay * before * global_norm(Leaves(updates).trained(params))
            pull = pull / (size + eps)

        def gain(g: Array, p: Array, origin: Array) -> Array:
            return joint.inner_product(g + pull * p, origin - p)

        total = global_sum(joint.terms(gain, updates, params, state.x0))
        state = _tuned(state, total / (before + eps), s_init, eps)
        after = state.s.sum()
        growth = (after - before - eps) / (before + eps)
        steps = joint.combined(
            lambda u, p, origin: growth * (p - origin) + after * u, steps, params, state.x0
        )
        count = safe_increment(state.count)
        return steps, state._replace(base_optimizer_state=base_state, count=count)

    return GradientTransformation(init, update)
