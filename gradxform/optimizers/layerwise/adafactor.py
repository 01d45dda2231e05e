"""Adafactor."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Decay,
    Domain,
    Finite,
    GradientTransformation,
    Mask,
    NonNegative,
    Positive,
    Rate,
    Slot,
    Tree,
    chain,
    denominator,
    filled_like,
    largest,
    lift,
    rms,
    square,
    square_limit,
    summed,
    transformation,
)
from gradxform.transforms.averaging import ema
from gradxform.transforms.layerwise import clip_by_block_rms, scale_by_param_block_rms
from gradxform.transforms.scaling import scale, scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

Size: TypeAlias = Annotated[int, Domain("a length >= 0", lambda x: x >= 0)]


class FactoredState(NamedTuple):
    """Second moments: by row and column, or in full. A leaf's unused ones have shape `(1,)`."""

    count: Array  # type: ignore[assignment]
    v_row: Tree
    v_col: Tree
    v: Tree


def _factored_axes(shape: tuple[int, ...], min_size: int) -> tuple[int, int] | None:
    """The axes that `v_row` and `v_col` average over: the longest and the next."""
    order = sorted(range(len(shape)), key=shape.__getitem__)
    return (order[-1], order[-2]) if len(shape) > 1 and shape[order[-2]] >= min_size else None


def _average(old: Array, power: Array, weight: Array) -> Array:
    # Exact when the weight is one, and unbiased when it is tiny.
    return (old - weight * old) + weight * power


@transformation
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: NonNegative = 0.8,
    step_offset: Finite = 0,
    min_dim_size_to_factor: Size = 128,
    epsilon: NonNegative = 1e-30,
    decay_rate_fn: Callable[[Array, Any], Any] | None = None,
) -> GradientTransformation:
    """Divide by a moving root mean square that a matrix keeps only by row and by column.

        b = 1 - t^-decay_rate
        r = b r + (1 - b) mean of (g² + epsilon) in each row
        c = b c + (1 - b) mean of (g² + epsilon) in each column
        update = g / sqrt(r c / mean(r))

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost", 2018.

    Args:
        factored: Whether to factor any leaf. The others keep a full second moment.
        decay_rate: How fast `b` approaches one.
        step_offset: The step at which `t` starts to count, for fine-tuning. Until then `t` is 1.
        min_dim_size_to_factor: A leaf is factored over its two longest axes, if both are this long.
        epsilon: Added to the squared gradient.
        decay_rate_fn: `decay_rate_fn(t - 1, decay_rate)` gives another `b`.
    """

    def axes_of(x: Array) -> tuple[int, int] | None:
        return _factored_axes(x.shape, min_dim_size_to_factor) if factored else None

    def reduced(param: Array, which: int) -> Array:
        axes = axes_of(param)
        return summed(filled_like(param.real), axes[which]) if axes else jnp.zeros(1)

    def newest_weight(t: Array) -> Array:
        """`1 - b`."""
        step = jnp.maximum(t - 1 - step_offset, 0)
        if decay_rate_fn is None:
            return (step + 1.0) ** -decay_rate
        return jnp.asarray(1 - decay_rate_fn(step, decay_rate))

    def rule(g: Array, row: Array, col: Array, v: Array, *, scalars: Array) -> tuple[Array, ...]:
        axes = axes_of(g)
        if axes is None:
            v = _average(v, square(g) + epsilon, scalars)
            return g / denominator(v), row, col, v
        row_rms, col_rms, limit = rms(g, axes[0]), rms(g, axes[1]), square_limit(g)
        cap = limit / jnp.maximum(jnp.maximum(largest(row_rms), largest(col_rms)), limit)
        row = _average(row, square(cap * row_rms) + epsilon, scalars)
        col = _average(col, square(cap * col_rms) + epsilon, scalars)
        # Roots come first: `r / mean(r)` underflows for a row without gradient.
        row_root = jnp.expand_dims(denominator(row), axes[0])
        by_row = cap * rms(row_root, axes[1], keepdims=True) / row_root
        return g * by_row * jnp.expand_dims(1 / denominator(col), axes[1]), row, col, v

    return lift(
        rule,
        FactoredState,
        yields="direction",
        scalars=newest_weight,
        v_row=Slot(lambda p: reduced(p, 0), squares=True),
        v_col=Slot(lambda p: reduced(p, 1), squares=True),
        v=Slot(lambda p: jnp.zeros(1) if axes_of(p) else filled_like(p.real), squares=True),
    )


@transformation
def adafactor(
    learning_rate: Rate | None = None,
    min_dim_size_to_factor: Size = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: Finite = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Positive | None = 1.0,
    momentum: Decay | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: Rate | None = None,
    eps: NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: Mask = None,
) -> GradientTransformation:
    """Adafactor: `scale_by_factored_rms`, clipped, in proportion to each parameter's size.

    Args:
        learning_rate: A number or a schedule. `None` is a rate of one.
        min_dim_size_to_factor: See `scale_by_factored_rms`.
        decay_rate: See `scale_by_factored_rms`.
        decay_offset: Its `step_offset`.
        multiply_by_parameter_scale: Whether to apply `scale_by_param_block_rms`.
        clipping_threshold: The limit of `clip_by_block_rms`, or `None`.
        momentum: The decay of a moving average of the steps, or `None`.
        dtype_momentum: How to store that average. Float32 widens to suit wider parameters.
        weight_decay_rate: The fraction of each parameter to take off per step. The learning rate
            does not multiply it.
        eps: Added to the squared gradient.
        factored: Whether to factor any leaf.
        weight_decay_mask: Which leaves decay. By default, all.
    """
    options = (factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)
    stages = [scale_by_factored_rms(*options)]
    if clipping_threshold is not None:
        stages.append(clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        stages.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        stages.append(scale_by_param_block_rms())
    if momentum is not None:
        dtype = None if dtype_momentum == jnp.float32 else dtype_momentum
        stages.append(ema(momentum, debias=False, accumulator_dtype=dtype))
    if weight_decay_rate is not None:
        stages.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return chain(*stages, scale(-1.0))
