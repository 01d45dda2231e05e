"""Sophia, and the estimate of the Hessian's diagonal that it divides by."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.extend import (
    AnyTransformation,
    Array,
    Count,
    Decay,
    Domain,
    GradientTransformation,
    Leaves,
    Mask,
    Positive,
    Rate,
    Slot,
    Stage,
    Tree,
    chain,
    checked_updates,
    either,
    filled_like,
    first_key,
    global_sum,
    gradient_point,
    is_inexact,
    lift,
    map_trained,
    moving_average,
    require,
    require_key,
    require_params,
    require_state,
    require_whole,
    split_key,
    stage,
    transformation,
    widen,
)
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


class _Curvature(NamedTuple):
    count: Array  # type: ignore[assignment]
    nu: Tree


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

        def with_values(values: dict[int, Array]) -> Tree:
            return leaves.rebuild(values.get(k, p) for k, p in enumerate(leaves.values))

        require_whole(*point.values())
        following, drawn = split_key(state.key, seed, 1)
        signs = {
            k: filled_like(p) + jax.random.rademacher(key, p.shape, p.dtype)
            for (k, p), key in zip(
                point.items(), jax.random.split(drawn[0], len(point)), strict=True
            )
        }
        product = jax.jvp(jax.grad(lambda x: obj_fn(with_values(x))), (point,), (signs,))[1]
        diagonal = with_values({k: widen(signs[k] * product[k]) for k in point})
        updates = map_trained(lambda g, p, h: h, updates, params, diagonal)
        return updates, HutchinsonState(following)

    return Stage(lambda params: HutchinsonState(first_key(seed)), update, yields="direction")


_HUTCHINSON = hutchinson_estimator_diag_hessian()


@transformation
def scale_by_sophia(
    b1: Decay = 0.965,
    b2: Decay = 0.99,
    eps: Positive = 1e-8,
    gamma: Positive = 0.01,
    clip_threshold: Positive | None = 1.0,
    update_interval: Count = 10,
    hessian_diagonal_fn: AnyTransformation = _HUTCHINSON,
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
    # Only the clip bounds the step where rounding takes a small curvature to zero.
    curvature = Slot(exact=clip_threshold is None)

    def first_estimator_state(params: Tree) -> Any:
        _require_real(params)
        return estimator.init(params)

    def rule(g: Array, mu: Array, nu: Array) -> tuple[Array, ...]:
        mu = moving_average(mu, g, b1)
        step = mu / jnp.maximum(gamma * nu, eps)
        if clip_threshold is not None:
            step = jnp.clip(step, -clip_threshold, clip_threshold)
        return step, mu, nu

    shared = {"hessian_fn_state": first_estimator_state}
    stepping = lift(rule, SophiaState, shared=shared, mu=Slot(dtype=mu_dtype), nu=curvature)
    absorbing = lift(lambda h, nu: (h, moving_average(nu, h, b2)), _Curvature, nu=curvature)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, SophiaState)
        updates = checked_updates(updates, require_params(params))

        def refreshed() -> tuple[Tree, Any]:
            estimate, fn_state = estimator.update(updates, state.hessian_fn_state, params, **extra)
            _, new = absorbing.update(estimate, _Curvature(state.count, state.nu), params)
            return new.nu, fn_state

        is_due = state.count % int(update_interval) == 0
        nu, fn_state = either(is_due, refreshed, lambda: (state.nu, state.hessian_fn_state))
        steps, new = stepping.update(
            updates, state._replace(nu=nu, hessian_fn_state=fn_state), params
        )
        if verbose and print_win_rate_every_n_steps and clip_threshold is not None:
            is_due = new.count % int(print_win_rate_every_n_steps) == 0
            either(is_due, lambda: _print_win_rate(steps, params, clip_threshold), lambda: None)
        return steps, new

    return Stage(stepping.init, update, yields="direction")


def _print_win_rate(steps: Tree, params: Tree, limit: Any) -> None:
    leaves = Leaves(steps).trained(params)
    wins = global_sum([(jnp.abs(u) < limit).astype(u.dtype) for u in leaves])
    jax.debug.print("Sophia's win rate: {}", wins / max(float(sum(u.size for u in leaves)), 1))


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
    hessian_diagonal_fn: AnyTransformation = _HUTCHINSON,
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
