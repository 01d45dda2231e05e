"""Sophia, and the estimate of the Hessian's diagonal that it divides by."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import Count, Decay, Domain, Positive, Rate, require, require_state
from gradxform.base.numerics import (
    filled_like,
    is_inexact,
    moving_average,
    safe_increment,
    widen,
    zero_count,
)
from gradxform.base.shards import require_whole
from gradxform.base.trees import Leaves, gradient_point, require_params
from gradxform.base.types import Array, GradientTransformation, Mask, Tree
from gradxform.core.branching import either
from gradxform.core.chain import chain
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import global_sum
from gradxform.core.rule import checked_updates
from gradxform.optimizers import joint
from gradxform.storage.slots import Slot
from gradxform.transforms.keys import first_key, require_key, split_key
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

Period: TypeAlias = Annotated[int, Domain("a whole number >= 0", lambda x: (x >= 0) & (x % 1 == 0))]


class HutchinsonState(NamedTuple):
    """The next random key, as `jax.random.key_data`."""

    key: Array


class SophiaState(NamedTuple):
    """The step count, the averages of gradient and curvature, and the estimator's state."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree
    hessian_fn_state: Any


def _require_real(tree: Tree) -> None:
    require(
        not any(is_inexact(x) and jnp.iscomplexobj(x) for x in jax.tree.leaves(tree)),
        "takes real parameters only. Store the real and imaginary parts as two arrays.",
    )


@transformation
def hutchinson_estimator_diag_hessian(
    random_seed: Array | int | None = None,
) -> GradientTransformation:
    """Replace the updates by `z H z`, entry by entry: an unbiased estimate of `diag(H)`.

    `z` is random signs. `H` is the Hessian of the loss, a function of the parameters that is
    passed as `update(grads, state, params, obj_fn=loss)`. `random_seed` is a random key or an
    integer; by default, 0.

    Bekas, Kokiopoulou and Saad, "An estimator for the diagonal of a matrix", 2007.
    """
    seed = 0 if random_seed is None else random_seed
    require_key(seed, "random_seed")

    def update(updates: Tree, state: Any, params: Tree = None, *, obj_fn: Any) -> tuple[Tree, Any]:
        require_state(state, HutchinsonState)
        params = gradient_point(require_params(params))
        _require_real(params)
        updates, leaves = checked_updates(updates, params), Leaves(params)
        point = {k: jnp.asarray(p) for k, p in enumerate(leaves.values) if is_inexact(p)}

        def placed(values: dict[int, Array]) -> Tree:
            return leaves.rebuild(values.get(k, p) for k, p in enumerate(leaves.values))

        require_whole(*point.values())
        following, drawn = split_key(state.key, seed, 1)
        signs = {
            k: filled_like(p) + jax.random.rademacher(key, p.shape, p.dtype)
            for (k, p), key in zip(
                point.items(), jax.random.split(drawn[0], len(point)), strict=True
            )
        }
        product = jax.jvp(jax.grad(lambda x: obj_fn(placed(x))), (point,), (signs,))[1]
        diagonal = placed({k: widen(signs[k] * product[k]) for k in point})
        updates = joint.combined(lambda g, p, h: h, updates, params, diagonal)
        return updates, HutchinsonState(following)

    return GradientTransformation(lambda params: HutchinsonState(first_key(seed)), update)


_HUTCHINSON = hutchinson_estimator_diag_hessian()


@transformation
def scale_by_sophia(
    b1: Decay = 0.965,
    b2: Decay = 0.99,
    eps: Positive = 1e-8,
    gamma: Positive = 0.01,
    clip_threshold: Positive | None = 1.0,
    update_interval: Count = 10,
    hessian_diagonal_fn: GradientTransformation = _HUTCHINSON,
    mu_dtype: Any = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: Period = 0,
) -> GradientTransformation:
    """Divide the gradient's average by that of the Hessian's diagonal, and clip the result.

        m = b1 m + (1 - b1) g
        h = b2 h + (1 - b2) estimate        at the first step, and every update_interval after
        update = clip(m / max(gamma h, eps), ±clip_threshold)

    Liu et al., "Sophia: a scalable stochastic second-order optimizer for language model
    pre-training", 2024, algorithm 3.

    Args:
        b1: Decay of the gradient's average.
        b2: Decay of the curvature's average, per estimate.
        eps: The least that `m` is divided by.
        gamma: The larger it is, the fewer entries are clipped.
        clip_threshold: The largest entry, or `None` for no limit.
        update_interval: The number of steps from one estimate to the next.
        hessian_diagonal_fn: A transformation that returns the estimate. It gets the extra
            arguments of `update`; the default needs `obj_fn`.
        mu_dtype: How to store `m`; by default, in at least float32.
        verbose: Whether to print the share of entries that are not clipped.
        print_win_rate_every_n_steps: How often to print it.
    """
    estimator = stage(hessian_diagonal_fn)
    slots = {"mu": Slot(filled_like, dtype=mu_dtype), "nu": joint.ZEROS}

    def init(params: Tree) -> SophiaState:
        _require_real(params)
        values = joint.first_values(slots, params)
        return SophiaState(zero_count(), **values, hessian_fn_state=estimator.init(params))

    def rule(g: Array, mu: Array, nu: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        step = mu / jnp.maximum(gamma * nu, eps)
        if clip_threshold is not None:
            step = jnp.clip(step, -clip_threshold, clip_threshold)
        return step, mu, nu

    def absorb(h: Array, nu: Array) -> tuple[Array, Array]:
        return h, moving_average(nu, h, b2)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, SophiaState)
        updates, old = checked_updates(updates, require_params(params)), state

        def refresh() -> tuple[Tree, Any]:
            estimate, fn_state = estimator.update(updates, old.hessian_fn_state, params, **extra)
            new = joint.advance(absorb, {"nu": slots["nu"]}, old, estimate, params, None)[1]
            return new["nu"], fn_state

        is_due = old.count % int(update_interval) == 0
        nu, fn_state = either(is_due, refresh, lambda: (old.nu, old.hessian_fn_state))
        state = old._replace(count=safe_increment(old.count), nu=nu, hessian_fn_state=fn_state)
        steps, new = joint.advance(rule, slots, state, updates, params, None)
        if verbose and print_win_rate_every_n_steps and clip_threshold is not None:
            is_due = state.count % int(print_win_rate_every_n_steps) == 0
            either(is_due, lambda: _print_win_rate(steps, params, clip_threshold), lambda: None)
        return steps, state._replace(**new)

    return GradientTransformation(init, update)


def _print_win_rate(steps: Tree, params: Tree, limit: Any) -> None:
    wins = joint.terms(lambda u, p: (jnp.abs(u) < limit).astype(u.dtype), steps, params)
    entries = joint.terms(lambda u, p: filled_like(u, 1.0), steps, params)
    jax.debug.print("Sophia's win rate: {}", joint.quotient(global_sum(wins), global_sum(entries)))


@transformation
def sophia(
    learning_rate: Rate,
    b1: Decay = 0.965,
    b2: Decay = 0.99,
    eps: Positive = 1e-8,
    weight_decay: Rate = 1e-4,
    weight_decay_mask: Mask = None,
    gamma: Positive = 0.01,
    clip_threshold: Positive | None = 1.0,
    update_interval: Count = 10,
    hessian_diagonal_fn: GradientTransformation = _HUTCHINSON,
    mu_dtype: Any = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: Period = 0,
) -> GradientTransformation:
    """Sophia-H: `scale_by_sophia`, decoupled weight decay, then the learning rate.

    Pass the loss, as a function of the parameters, in `update(grads, state, params, obj_fn=loss)`.
    """
    estimate = update_interval, hessian_diagonal_fn
    printing = verbose, print_win_rate_every_n_steps
    return chain(
        scale_by_sophia(b1, b2, eps, gamma, clip_threshold, *estimate, mu_dtype, *printing),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
