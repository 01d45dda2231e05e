"""Sums of squares at three scales, at least one of which neither overflows nor underflows."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.numerics import dtype_of, has_at_least, is_narrow, square, widen, working_dtype
from gradxform.base.settings import settings, using
from gradxform.base.types import Array

Axes: TypeAlias = tuple[int, ...]

LARGE_LEAF = 2**15  # From this size on, a pass over an array costs more than a branch.


def scales(dtype: Any) -> tuple[float, float, float]:
    """What tiny, ordinary and huge entries are multiplied by before they are squared."""
    up = 2.0 ** (jnp.finfo(dtype).maxexp * 11 // 16)
    return up, 1.0, 1 / up


def is_tiny(total: Array) -> Array:
    """Whether an unscaled sum may have lost its terms to underflow."""
    limits = jnp.finfo(total.dtype)
    return total < float(limits.tiny / limits.eps**2)


def _own_widened(x: Array) -> Array:
    """`widen(x)` for a sum. XLA would store a cast that it shared with another reader."""
    return widen(jax.lax.optimization_barrier(x) if is_narrow(dtype_of(x)) else x)


def _total(arrays: Iterable[Array], axes: Axes) -> Array:
    return functools.reduce(jnp.add, map(square, arrays)).sum(axes, keepdims=True)


def _three_sums(arrays: list[Array], axes: Axes) -> Array:
    return jnp.stack([_total((x * s for x in arrays), axes) for s in scales(arrays[0].dtype)])


def _weighted(total: Array) -> Array:
    weights = np.array(scales(np.float32), total.dtype).reshape(-1, *[1] * total.ndim)
    return (total[None] * weights * weights).astype(np.float32)


def _double_sum(arrays: list[Array], axes: Axes) -> Array:
    with jax.enable_x64(True):
        return _weighted(_total((x.astype(np.float64) for x in arrays), axes))


def squares_of(arrays: list[Array], copies: Callable[[], list[Array]], axes: Axes) -> Array:
    """`scaled_squares`. A CPU stores what a sum shares with a loop, so sums `copies()` instead."""
    like = jax.typeof(arrays[0])
    if working_dtype(like) != np.float32 or like.sharding.mesh.manual_axes:
        return _three_sums(copies(), axes)

    def on_cpu() -> Array:
        if not has_at_least(like, LARGE_LEAF) or not like.sharding.mesh.empty:
            return _double_sum(copies(), axes)
        total = _total(copies(), axes)
        is_off = jnp.isinf(total).any() | is_tiny(total.max())
        return jax.lax.cond(is_off, lambda: _double_sum(copies(), axes), lambda: _weighted(total))

    # Float64 costs a CPU as much as three sums. A GPU hides it behind the reads, and saves kernels.
    return jax.lax.platform_dependent(
        cpu=on_cpu,
        cuda=lambda: _double_sum(arrays, axes),
        default=lambda: _three_sums(list(map(widen, arrays)), axes),
    )


def scaled_squares(arrays: list[Array], axes: Axes) -> Array:
    """The joint sums of arrays of one type over `axes`, which are kept, a row for each scale."""
    if not settings().layer_maps:
        return _for_rank(arrays[0].ndim)(arrays, axes)
    # Under `stacked`, sum the stack itself. Mapped, both branches would run on a stored copy.
    one_layer = jax.custom_batching.custom_vmap(lambda xs: _for_rank(xs[0].ndim)(xs, axes))
    remaining = settings().layer_maps - 1

    @one_layer.def_vmap
    def all_layers(size: int, are_mapped: Any, stacks: list[Array]) -> tuple[Array, bool]:
        pairs = zip(stacks, are_mapped[0], strict=True)
        stacks = [
            x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs
        ]
        with using(layer_maps=remaining):
            return scaled_squares(stacks, tuple(axis + 1 for axis in axes)).swapaxes(0, 1), True

    return one_layer(arrays)


@functools.cache
def _for_rank(rank: int) -> Callable[[list[Array], Axes], Array]:
    def run(arrays: list[Array], axes: Axes) -> Array:
        return squares_of(arrays, lambda: list(map(_own_widened, arrays)), axes)

    run.__name__ = f"scaled_squares_{rank}"  # By which a trace shows whether `vmap` has added axes.
    return jax.jit(run, static_argnums=1)
