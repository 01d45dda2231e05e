"""Rounding float32 to a narrow float without bias, and without a random key."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.numerics import bounded
from gradxform.base.shards import manual_axes
from gradxform.base.types import Array

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio: its multiples are far apart.
_ROUND_BITS = 6  # Stratified noise comes in rounds of 64 steps.


def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)


def _scramble(x: Array) -> Array:
    """The finaliser of MurmurHash3: each bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _entry_index(shape: tuple[int, ...], rows: Array | None) -> Array:
    """Each entry's place in its flattened leaf. `rows` are the ids of sparse rows."""
    terms = []
    for axis in range(len(shape)):
        if axis == 0 and rows is not None:
            along = jax.lax.broadcast_in_dim(rows.astype(jnp.uint32), shape, (0,))
        else:
            along = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        terms.append(along * jnp.asarray(math.prod(shape[axis + 1 :])).astype(jnp.uint32))
    return functools.reduce(jnp.add, terms) if terms else jnp.zeros((), jnp.uint32)


class Noise(NamedTuple):
    """One step's rounding noise: entry `i` gets the 32 bits `slope i + offset`.

    With a random slope and offset, each entry's noise is uniform and any two entries' are
    independent. It takes two integer operations an entry, and replicas agree on it.
    """

    slope: Array
    offset: Array

    @classmethod
    def fresh(cls, seed: Any) -> "Noise":
        """Noise that has nothing in common with that of another seed, such as the next count."""
        first = _scramble(jnp.asarray(seed).astype(jnp.uint32) + _GOLDEN)
        return cls(first | 1, _scramble(first + _GOLDEN))

    @classmethod
    def stratified(cls, count: Array, seed: Any) -> "Noise":
        """Noise that in each round of steps visits every 64th of its range once, in random order.

        The rounding errors of a steady update then cancel instead of adding up, and no periodic
        update can lock onto them. It suits only what hardly depends on the last rounding.
        """
        count, mask = count.astype(jnp.uint32), np.uint32(2**_ROUND_BITS - 1)
        slope, offset = cls.fresh((count >> _ROUND_BITS) + _scramble(seed))
        place = count & mask
        for shift in (8, 14, 20):  # Each line is a permutation of the round's steps.
            place = (place * ((slope >> shift) | 1) + (offset >> (shift - 6))) & mask
            place ^= place >> (_ROUND_BITS // 2)
        return cls(slope, offset + (place << (32 - _ROUND_BITS)))

    @classmethod
    def from_data(cls, arrays: Sequence[Array], seed: Any = 0) -> "Noise":
        """Where no count is at hand: noise that changes whenever any entry of `arrays` does."""
        sums = [_scramble(_bits(x)).sum(dtype=jnp.uint32) for x in arrays]
        return cls.fresh(sum(sums, jnp.asarray(seed).astype(jnp.uint32)))

    def bits(self, shape: tuple[int, ...], stream: Any, rows: Array | None = None) -> Array:
        """The noise of one array. Each array of a step needs a `stream` number of its own."""
        start = jnp.asarray(stream, jnp.uint32) * _GOLDEN
        return (_entry_index(shape, rows) + start) * self.slope + self.offset

    def bits_for(self, change: Array, stream: Any, rows: Array | None = None) -> Array:
        """`bits` that also differ with the change to be rounded, and are hashed entry by entry.

        Now and then a slope gives all entries alike noise. If none of them then moved, noise from
        the data would stand still for ever.
        """
        return _scramble(self.bits(change.shape, stream, rows) + _bits(change))


def data_noises(arrays: Sequence[Array], seed: Any = 0) -> list[Noise]:
    """For each array, `Noise.from_data` of them all, so that a small one does not stand still."""
    if manual_axes():  # Replicas must agree, so cannot depend on another leaf's shard.
        return [Noise.from_data([x], seed) for x in arrays]
    return [Noise.from_data(arrays, seed)] * len(arrays)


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


def narrowed(x: Array, dtype: Any, noise: Array) -> Array:
    """`x` as a narrow float, without bias. A finite value beyond its range becomes the largest."""
    capped = jnp.where(jnp.isinf(x), x, bounded(x, float(jnp.finfo(dtype).max)))
    return round_to(capped, dtype, noise).astype(dtype)
