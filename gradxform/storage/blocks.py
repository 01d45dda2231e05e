"""One byte per entry: tiny floats that share an exponent offset with their block.

A code is the top of the float32's bits (the exponent and three bits of mantissa), counted down
from the block's largest. Moving the offset therefore never rounds an entry a second time.
"""

import math
from collections.abc import Mapping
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
_NAN, _SIGN = 0x7FC, 0x800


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


def _spread(scales: Array, like: Array) -> Array:
    """The scale of each entry of `like`. Kernels can be merged only if they have one shape."""
    blocks, axis = _blocked(like, scales.shape)
    spread = jnp.broadcast_to(jnp.expand_dims(scales, axis), blocks.shape)
    return split_like(split_like(spread, blocks).reshape(like.shape), like)


def _value(level: Array) -> Array:
    return jax.lax.bitcast_convert_type(level.astype(jnp.int32) << _DROPPED, jnp.float32)


def encode(
    x: Array, is_signed: bool, noise: Array, scales_shape: tuple[int, ...], top: int | None = None
) -> Int8Blocks:
    """Round float32 to codes without bias, given 32 bits of noise per entry.

    One exception: an unsigned entry too small for its block is rounded up, never to zero, since
    steps are divided by it. `top` is the largest code; by default, the largest that a byte holds.
    """
    x = jax.lax.stop_gradient(x)
    bits = jax.lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
    top, levels = top or (127 if is_signed else 255), (bits >> _DROPPED).astype(np.int16)
    # A NaN or an infinity spoils its block, so that it stays visible. The maximum comes last, so
    # that the kernel that takes it writes the scales.
    wanted = jnp.where(levels > _LARGEST, -1, jnp.maximum(levels + 1 - top, 7)).astype(np.uint16)
    blocks, axis = _blocked(wanted, scales_shape)
    scales = jax.lax.bitcast_convert_type(blocks.max(axis), np.int16)

    base, noise = _spread(scales, x), (noise >> (32 - _DROPPED)).astype(jnp.int32)
    # The compiler may work `x` out twice, with other roundings, and so exceed the scale it found.
    highest = jnp.minimum(base + top, _LARGEST)
    level = jnp.minimum(((bits + noise) >> _DROPPED).astype(np.int16), highest)
    # Ending on two arrays of bytes makes a CPU store the codes, not work them out for each reader.
    if is_signed:
        survives = noise * 2.0**-_DROPPED * _value(base + 1) < jnp.abs(x)
        sizes = jnp.maximum(level - base, survives).astype(np.int8)
        return Int8Blocks(jnp.where(x < 0, -sizes, sizes), scales)
    sizes = jnp.maximum(level - base, 0).astype(np.uint8)
    return Int8Blocks(jnp.maximum(sizes, bits != 0), scales)


def filled(like: Array, value: Scalar, is_signed: bool) -> Int8Blocks:
    """`value` everywhere, in the shape and sharding of `like`."""
    one = encode(jnp.full(1, value, jnp.float32), is_signed, jnp.full(1, 2**31, jnp.uint32), (1,))
    blocks, axis = _blocked(like, _scales_shape(like.shape))
    return Int8Blocks(
        filled_like(like.astype(one.codes.dtype), one.codes[0]),
        filled_like(jax.lax.index_in_dim(blocks, 0, axis, False).astype(np.int16), one.scales[0]),
    )


def decode(held: Int8Blocks) -> Array:
    """The float32 values."""
    codes, base = held.codes.astype(np.int16), _spread(held.scales, held.codes)
    is_signed = held.codes.dtype == np.int8
    level = jnp.where(codes == 0, 0, base + (jnp.abs(codes) if is_signed else codes))
    level = jnp.where(base < 0, _NAN, level)
    return _value(level | (codes & _SIGN) if is_signed else level)
