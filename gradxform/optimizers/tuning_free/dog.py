"""Gradient descent with a step size from how far the parameters have moved: DoG and DoWG."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradxform.base.checks import NonNegative, Positive, Rate, require, require_state
from gradxform.base.numerics import denominator, square, square_limit
from gradxform.base.trees import Leaves, gradient_point
from gradxform.base.types import Array, GradientTransformation, Mask, Scalar, Tree
from gradxform.core.chain import chain, identity
from gradxform.core.pair import transformation
from gradxform.core.reductions import global_norm
from gradxform.core.rule import checked_updates, map_updates
from gradxform.core.walk import in_place
from gradxform.optimizers import joint
from gradxform.transforms.scaling import multiply, scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

InitStep: TypeAlias = tuple[Literal["distance", "learning_rate", "heuristic"], Scalar]

_SLOTS = {"init_params": joint.ORIGIN}


class DoGState(NamedTuple):
    """Whether no step was taken yet, and `p₀`, `r` and `G` of `scale_by_dog`."""

    is_init_step: Array
    init_params: Tree
    max_dist: Array
    sum_sq_norm_grads: Array


class DoWGState(NamedTuple):
    """`p₀`, `v` and `r²` of `scale_by_dowg`."""

    init_params: Tree
    weighted_sq_norm_grads: Array
    estim_sq_dist: Array


def _measure(updates: Tree, state: Any, params: Tree) -> tuple[Array, ...]:
    """`‖p - p₀‖`, then `‖g‖` and the factor on `g` that keeps its square within range."""
    updates = checked_updates(updates, params)
    moves = joint.terms(lambda g, p, origin: p - origin, updates, params, state.init_params)
    size = global_norm(Leaves(updates).trained(params))
    limit = square_limit(size) / 2
    return global_norm(moves), jnp.minimum(size, limit), limit / jnp.maximum(size, limit)


def _descent(
    rule: GradientTransformation, learning_rate: Rate, weight_decay: Rate | None, mask: Mask
) -> GradientTransformation:
    decay = identity() if weight_decay is None else add_decayed_weights(weight_decay, mask)
    return chain(decay, rule, scale_by_learning_rate(learning_rate))


@transformation
def scale_by_dog(
    init_step: InitStep = ("heuristic", 1e-6), eps: NonNegative = 1e-8
) -> GradientTransformation:
    """Scale the gradient by distance over gradients, with norms over all leaves.

        r = max(r, ‖p - p₀‖)
        G += ‖g‖²
        update = r g / sqrt(G + eps)

    Ivgi, Hinder and Carmon, "DoG is SGD's best friend: a parameter-free dynamic step size
    schedule", 2023.

    Args:
        init_step: `("distance", x)` starts `r` at `x`, and `("heuristic", x)` at `x (1 + ‖p₀‖)`.
            `("learning_rate", x)` makes the update `x g` until the parameters have moved.
        eps: Added under the root.
    """
    kinds = ("distance", "learning_rate", "heuristic")
    reason = f"`init_step` must be one of {kinds} and a number > 0, but is {init_step!r}."
    require(isinstance(init_step, tuple | list) and len(init_step) == 2, reason)
    kind, first = init_step
    require(kind in kinds, reason)
    require(first > 0, reason)

    def init(params: Tree) -> DoGState:
        reach = 0.0 if kind == "learning_rate" else first
        if kind == "heuristic":
            reach = first * (1 + global_norm(gradient_point(params)))
        return DoGState(
            is_init_step=jnp.array(True),
            max_dist=joint.first_scalar(params, reach),
            sum_sq_norm_grads=joint.first_scalar(params),
            **joint.first_values(_SLOTS, params),
        )

    @in_place
    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, DoGState]:
        require_state(state, DoGState)
        distance, size, shrinkage = _measure(updates, state, params)
        reach = joint.kept(jnp.maximum(state.max_dist, distance), state.max_dist)
        total = joint.kept(state.sum_sq_norm_grads + square(size), state.sum_sq_norm_grads)
        step_size = reach / denominator(total, eps_root=eps) * shrinkage
        if kind == "learning_rate":
            step_size = jnp.where(reach == 0, first, step_size)
        new = DoGState(jnp.array(False), state.init_params, reach, total)
        return map_updates(multiply, updates, params, step_size), new

    return GradientTransformation(init, update)


@transformation
def dog(
    learning_rate: Rate = 1.0,
    init_step: InitStep = ("heuristic", 1e-6),
    eps: NonNegative = 1e-8,
    weight_decay: Rate | None = None,
    mask: Mask = None,
) -> GradientTransformation:
    """DoG: any L2 penalty, `scale_by_dog`, then the learning rate.

    Its authors evaluate at an average of the iterates.
    """
    return _descent(scale_by_dog(init_step, eps), learning_rate, weight_decay, mask)


@transformation
def scale_by_dowg(
    init_estim_sq_dist: Positive | None = None, eps: NonNegative = 1e-4
) -> GradientTransformation:
    """As `scale_by_dog`, with each gradient weighted by the distance so far.

        r = max(r, ‖p - p₀‖)
        v += r² ‖g‖²
        update = r² g / (sqrt(v) + eps)

    `r²` starts at `init_estim_sq_dist`; by default, at `eps`.

    Khaled, Mishchenko and Jin, "DoWG unleashed: an efficient universal parameter-free gradient
    descent method", 2023.
    """
    first = eps if init_estim_sq_dist is None else init_estim_sq_dist
    require(first > 0, "with `eps=0` it would never move. Give `init_estim_sq_dist`.")

    def init(params: Tree) -> DoWGState:
        return DoWGState(
            weighted_sq_norm_grads=joint.first_scalar(params),
            estim_sq_dist=joint.first_scalar(params, first),
            **joint.first_values(_SLOTS, params),
        )

    @in_place
    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, DoWGState]:
        require_state(state, DoWGState)
        distance, size, shrinkage = _measure(updates, state, params)
        area = joint.kept(jnp.maximum(state.estim_sq_dist, square(distance)), state.estim_sq_dist)
        total = joint.kept(state.weighted_sq_norm_grads + area * square(size), area)
        step_size = area / denominator(total, eps) * shrinkage
        new = DoWGState(state.init_params, total, area)
        return map_updates(multiply, updates, params, step_size), new

    return GradientTransformation(init, update)


@transformation
def dowg(
    learning_rate: Rate = 1.0,
    init_estim_sq_dist: Positive | None = None,
    eps: NonNegative = 1e-4,
    weight_decay: Rate | None = None,
    mask: Mask = None,
) -> GradientTransformation:
    """DoWG: any L2 penalty, `scale_by_dowg`, then the learning rate."""
    return _descent(scale_by_dowg(init_estim_sq_dist, eps), learning_rate, weight_decay, mask)
