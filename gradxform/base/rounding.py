"""Rounding float32 to a narrow float without bias, and without a random key."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.types import Array

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio.
_SAMPLE = 1024


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)


def _scramble(x: Array) -> Array:
    """The finaliser of MurmurHash3, less a last shift that only mixes the low bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def _element_index(shape: tuple[int, ...], rows: Array | None = None) -> Array:
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        if axis == 0 and rows is not None:
            index += jax.lax.broadcast_in_dim(rows.astype(jnp.uint32), shape, (0,)) * stride
        else:
            index += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return index


def step_noise(
    shape: tuple[int, ...], stream: Any, step: Array, rows: Array | None = None
) -> Array:
    """32 bits per element, from its index, a stream number (one per leaf) and the step.

    Elements start at unrelated values and advance by the golden ratio, so that each one's
    rounding errors cancel over the steps instead of walking at random. `rows` are the ids of
    sparse rows.
    """
    offset = jnp.asarray(stream, jnp.uint32) * _GOLDEN
    return _scramble(_element_index(shape, rows) + offset) + step.astype(jnp.uint32) * _GOLDEN


def data_noise(value: Array, change: Array) -> Array:
    """32 bits per element where no step count is at hand, from a value and what is added to it."""
    seed = _bits(value) * _GOLDEN + _bits(change)
    if jax.typeof(value).sharding.mesh.empty:
        # Under a constant change, an element that stays put would draw the same noise for ever.
        # Its neighbours move, so mix them in, unless that would take communication.
        seed += _bits(value.ravel()[:_SAMPLE]).sum(dtype=jnp.uint32) >> 13
    return _scramble(_scramble(_element_index(value.shape) + _GOLDEN) + seed)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_to(x: Array, dtype: Any, noise: Array | None) -> Array:
    """A float32 that `dtype` holds exactly: stochastic given `noise`, else the nearest.

    It works on bits, since XLA may drop a cast to `dtype` and back.
    """
    limits = jnp.finfo(dtype)
    dropped = 23 - limits.nmant
    x = x.astype(jnp.float32)
    shift: Any = 0.0
    if limits.minexp > -126:
        # Subnormals are spaced like the smallest normal numbers.
        tiny = float(limits.tiny)
        shift = jnp.where(jnp.abs(x) < tiny, jnp.copysign(tiny, x), 0.0).astype(x.dtype)
    bits = _bits(x + shift)
    if noise is None:
        bits += np.uint32(2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)
    else:
        bits += noise >> (32 - dropped)
    rounded = jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32) - shift
    return jnp.where(jnp.abs(x) < float(limits.max), rounded, x)


@round_to.defjvp
def _round_to_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return round_to(primals[0], dtype, primals[1]), tangents[0].astype(jnp.float32)
