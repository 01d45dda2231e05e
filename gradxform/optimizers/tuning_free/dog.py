"""Gradient descent with a step size from how far the parameters have moved: DoG and DoWG."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    AllLeaves,
    Array,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Scalar,
    Slot,
    Tree,
    chain,
    denominator,
    global_norm,
    identity,
    lift,
    require,
    square,
    square_limit,
    successor,
    transformation,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

InitStep: TypeAlias = tuple[Literal["distance", "learning_rate", "heuristic"], Scalar]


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


def _measure(leaves: AllLeaves) -> tuple[Array, Array, Array]:
    """`‖p - p₀‖`; `‖g‖`, capped so that its square is finite; and the factor of that cap."""
    distance, size = leaves.norm(lambda g, origin, *, param: param - origin), leaves.norm()
    limit = square_limit(size) / 2
    return distance, jnp.minimum(size, limit), limit / jnp.maximum(size, limit)


def _rule(g: Array, origin: Array, *, scalars: Array) -> tuple[Array, Array]:
    return scalars * g, origin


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

    def first_reach(params: Tree) -> Array:
        size = global_norm(params)
        if kind == "heuristic":
            return first * (1 + size)
        return jnp.asarray(first if kind == "distance" else 0.0, size.dtype)

    def scalars(t: None, *, state: DoGState, leaves: AllLeaves) -> tuple[Array, dict[str, Any]]:
        distance, size, shrinkage = _measure(leaves)
        reach = successor(jnp.maximum(state.max_dist, distance), state.max_dist)
        total = successor(state.sum_sq_norm_grads + square(size), state.sum_sq_norm_grads)
        step_size = reach / denominator(total, eps_root=eps) * shrinkage
        if kind == "learning_rate":
            step_size = jnp.where(reach == 0, first, step_size)
        new = {"is_init_step": jnp.array(False), "max_dist": reach, "sum_sq_norm_grads": total}
        return step_size, new

    shared = {
        "is_init_step": lambda params: jnp.array(True),
        "max_dist": first_reach,
        "sum_sq_norm_grads": 0.0,
    }
    return lift(
        _rule,
        DoGState,
        yields="direction",
        scalars=scalars,
        shared=shared,
        init_params=Slot("param"),
    )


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

    def scalars(t: None, *, state: DoWGState, leaves: AllLeaves) -> tuple[Array, dict[str, Any]]:
        distance, size, shrinkage = _measure(leaves)
        area = successor(jnp.maximum(state.estim_sq_dist, square(distance)), state.estim_sq_dist)
        total = successor(state.weighted_sq_norm_grads + area * square(size), area)
        step_size = area / denominator(total, eps) * shrinkage
        return step_size, {"weighted_sq_norm_grads": total, "estim_sq_dist": area}

    shared = {"weighted_sq_norm_grads": 0.0, "estim_sq_dist": first}
    return lift(
        _rule,
        DoWGState,
        yields="direction",
        scalars=scalars,
        shared=shared,
        init_params=Slot("param"),
    )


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
