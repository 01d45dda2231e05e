"""The plain functions that take more in Optax than in the main namespace."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradxform as gx
from gradxform.base.numerics import dtype_of
from gradxform.base.trees import is_leaf, is_numeric, shape_of
from gradxform.base.types import Array, GradientTransformation, Scalar, Tree
from gradxform.optax_compat.accepting import closed, known, unchecked


def _are_integers(*leaves: Any) -> bool:
    return all(is_numeric(x) and jax.dtypes.issubdtype(dtype_of(x), np.integer) for x in leaves)


def _fitted(model: Tree, tree: Tree) -> Tree:
    """`tree`, broadcast to the shapes of `model` where it can be, and `None` where that is."""

    def fit(like: Any, leaf: Any) -> Any:
        small, large = shape_of(leaf), shape_of(like)
        sizes = zip(small[::-1], large[::-1], strict=False)
        if small != large and len(small) <= len(large) and all(a in (1, b) for a, b in sizes):
            return jnp.broadcast_to(leaf, large) if is_numeric(leaf) else leaf
        return None if like is None else leaf

    try:
        return jax.tree.map(fit, model, tree, is_leaf=is_leaf)
    except ValueError:  # The trees differ, and the caller's own refusal will say where.
        return tree


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`gradxform.apply_updates`, with what Optax's does besides.

    A parameter that is `None` stays so, an update may broadcast to its parameter's shape, and an
    integer update is added to an integer parameter.
    """
    updates = _fitted(params, updates)

    def counted(new: Any, update: Any) -> Any:
        return new + jnp.asarray(update, dtype_of(new)) if _are_integers(new, update) else new

    return jax.tree.map(counted, gx.apply_updates(params, updates), updates, is_leaf=is_leaf)


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: Scalar) -> Tree:
    """`gradxform.incremental_update`. A step outside [0, 1] extrapolates, and `old` broadcasts."""
    old_tensors = _fitted(new_tensors, old_tensors)
    return gx.incremental_update(new_tensors, old_tensors, _beyond_fraction(step_size))


def smooth_labels(labels: Any, alpha: Scalar, *, axis: Any = -1, where: Any = None) -> Array:
    """`gradxform.losses.smooth_labels`. A negative `alpha` sharpens."""
    return gx.losses.smooth_labels(labels, _beyond_fraction(alpha), axis=axis, where=where)


def sigmoid_focal_loss(
    logits: Any, labels: Any, *, alpha: Scalar | None = None, gamma: Scalar = 2.0
) -> Array:
    """`gradxform.losses.sigmoid_focal_loss`. A negative `gamma` favours the easy examples."""
    alpha, gamma = _beyond_fraction(alpha), _beyond_fraction(gamma)
    return gx.losses.sigmoid_focal_loss(logits, labels, alpha=alpha, gamma=gamma)


def _beyond_fraction(value: Any) -> Any:
    x = known(value)
    return value if x is None or np.all((x >= 0) & (x <= 1)) else unchecked(value)


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., GradientTransformation]:
    """`gradxform.inject_hyperparams`, whose result `nnx.Optimizer` takes whatever it holds."""
    factory = gx.inject_hyperparams(inner_factory, static_args, hyperparam_dtype)
    return functools.wraps(factory)(lambda *args, **kwargs: closed(factory(*args, **kwargs)))
