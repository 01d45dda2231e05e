"""One byte per entry: tiny floats that share an exponent offset with their block.

A code is the top of the float32's bits (the exponent and three bits of mantissa), counted down
from the block's largest. Moving the offset therefore never rounds an entry a second time.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.numerics import filled_like
from gradxform.base.shards import spec_of, split_like, split_of
from gradxform.base.types import Array, Scalar

_BLOCK = 32
_DROPPED = 20  # Bits of the mantissa that a code leaves out.
_LARGEST = 0x7F7  # The largest finite level.


class Int8Blocks(NamedTuple):
    """A compressed slot.

    Attributes:
        codes: An entry each. Zero is zero. Second moments are `uint8` and span 32 powers of two;
            other slots are `int8` and span 16, with a sign.
        scales: For each block, the `int16` level that its codes count up from.
    """

    codes: Array
    scales: Array


def as_blocks(node: Any) -> Any:
    """`node` as `Int8Blocks` if it has their fields: a host may hand them back as a mapping."""
    if isinstance(node, Mapping) and set(node) == set(Int8Blocks._fields):
        return Int8Blocks(node["codes"], node["scales"])
    return node


def _scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """One scale for about 32 entries along one axis, whatever mesh the array is on."""

    def cost(choice: tuple[int, int]) -> float:
        axis, size = choice
        # Short blocks waste bytes, long ones lose small entries. Sparse rows need the last axis.
        misfit = max(3 * math.log2(_BLOCK / size), math.log2(size / _BLOCK))
        return misfit + 3.5 * (axis < len(shape) - 1)

    choices = [(axis, size) for axis, length in enumerate(shape) for size in _divisors(length)]
    axis, block = min(choices, key=cost)
    return tuple(size // block if k == axis else size for k, size in enumerate(shape))


def _divisors(number: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return small + [number // k for k in small]


def _blocked(x: Array, scales_shape: tuple[int, ...]) -> tuple[Array, int]:
    """`x` with a new axis that runs through each block, and that axis."""
    differing = [k for k, size in enumerate(scales_shape) if size != x.shape[k]]
    axis = differing[0] if differing else x.ndim - 1
    shape = (*scales_shape[: axis + 1], x.shape[axis] // scales_shape[axis], *x.shape[axis + 1 :])
    sharding = jax.typeof(x).sharding
    split = split_of(sharding.spec, x.ndim)
    if scales_shape[axis] % math.prod(sharding.mesh.shape[name] for name in split[axis]):
        # Explicit axes cut through the blocks, so that axis has to be gathered.
        whole = spec_of((*split[:axis], (), *split[axis + 1 :]))
        x = jax.sharding.reshard(x, sharding.update(spec=whole))
    return x.reshape(shape), axis + 1


def _value(level: Array) -> Array:
    return jax.lax.bitcast_convert_type(level << _DROPPED, jnp.float32)


def encode(
    x: Array, is_signed: bool, noise: Array, scales_shape: tuple[int, ...], top: int | None = None
) -> Int8Blocks:
    """Round float32 to codes without bias, given 32 bits of noise per entry.

    One exception: an unsigned entry too small for its block is rounded up, never to zero, since
    steps are divided by it. `top` is the largest code; by default, the largest that a byte holds.
    """
    blocks, axis = _blocked(jax.lax.stop_gradient(x), scales_shape)
    noise = (_blocked(noise, scales_shape)[0] >> (32 - _DROPPED)).astype(jnp.int32)
    bits = jax.lax.bitcast_convert_type(blocks, jnp.int32) & 0x7FFFFFFF
    top = top or (127 if is_signed else 255)
    base = jnp.maximum((bits.max(axis, keepdims=True) >> _DROPPED) + 1 - top, 7)
    level = jnp.minimum((bits >> _DROPPED) + ((bits % 2**_DROPPED + noise) >> _DROPPED), _LARGEST)
    if is_signed:
        survives = noise * 2.0**-_DROPPED * _value(base + 1) < jnp.abs(blocks)
        codes = jnp.where(level > base, level - base, survives)
        codes = jnp.where(blocks < 0, -codes, codes).astype(np.int8)
    else:
        codes = jnp.where(bits == 0, 0, jnp.maximum(level - base, 1)).astype(np.uint8)
    # A NaN or an infinity spoils its block, so that it stays visible.
    base = jnp.where(base + top > _LARGEST + 1, -1, base)
    return Int8Blocks(codes.reshape(x.shape), base.squeeze(axis).astype(np.int16))


def filled(like: Array, value: Scalar, is_signed: bool) -> Int8Blocks:
    """`value` everywhere, in the shape and sharding of `like`."""
    one = encode(jnp.full(1, value, jnp.float32), is_signed, jnp.full(1, 2**31, jnp.uint32), (1,))
    blocks, axis = _blocked(like, _scales_shape(like.shape))
    return Int8Blocks(
        filled_like(like.astype(one.codes.dtype), one.codes[0]),
        filled_like(jax.lax.index_in_dim(blocks, 0, axis, False).astype(np.int16), one.scales[0]),
    )


def in_isolation(compute: Callable[[], Int8Blocks], held: Int8Blocks) -> Int8Blocks:
    """`compute()`, whose float32 temporaries are gone before the next slot's are made."""

    def branch() -> Int8Blocks:
        # Always true, but XLA neither fuses nor overlaps work across a branch.
        return jax.lax.cond(held.scales.ravel()[0] >= -1, compute, lambda: held)

    if not jax.typeof(held.codes).sharding.mesh.empty:
        return compute()  # The condition would take communication.
    return jax.lax.platform_dependent(cpu=branch, default=compute)


def decode(held: Int8Blocks) -> Array:
    """The float32 values."""
    codes, axis = _blocked(held.codes.astype(jnp.int32), held.scales.shape)
    base = split_like(jnp.expand_dims(held.scales.astype(jnp.int32), axis), codes)
    size = _value(jnp.where(base < 0, 0x7FC, jnp.where(codes == 0, 0, base + jnp.abs(codes))))
    return split_like(jnp.where(codes < 0, -size, size).reshape(held.codes.shape), held.codes)
