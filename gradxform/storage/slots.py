"""The arrays that a rule keeps for each parameter: how they start, and how they are stored."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import (
    cast,
    dtype_of,
    filled_like,
    is_inexact,
    is_narrow,
    real_dtype,
    widen,
    zero_count,
)
from gradxform.base.rounding import data_noise, round_to, step_noise
from gradxform.base.settings import settings
from gradxform.base.types import Array, Scalar, Tree
from gradxform.storage.blocks import Int8Blocks, decode, encode, filled

_SMALLEST_COMPRESSED = 4096


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array of state that a rule keeps for each parameter.

    Attributes:
        start: A number to fill the parameter's shape with, or a function of the parameter that
            returns the first value, in any shape.
        squares: Whether it holds second moments. It is then real, and the rule's gradient is
            capped where its square would overflow (at 1.3e19 in float32), unless no slot has
            the gradient's shape.
        dtype: How it is stored; by default, as the parameter but at least float32. The rule sees
            it in working precision, and narrow storage is rounded without bias.
        exact: Whether the rule needs all its digits, so that `compress_state` must leave it be.
            A slot whose `start` is a function is left alone too.
    """

    start: Scalar | Callable[[Array], Tree] = 0.0
    squares: bool = False
    dtype: Any = None
    exact: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.inexact):
            raise Refusal(
                f"state cannot be kept as {np.dtype(self.dtype)}: give a float dtype. For one "
                "byte an entry, use `compress_state`."
            )

    @property
    def mirrors_param(self) -> bool:
        """Whether it is known to have its parameter's shape."""
        return not callable(self.start)

    def first_value(self, param: Any) -> Tree:
        """The slot of one parameter, sharded like it."""
        if not is_inexact(param):
            return jnp.zeros_like(param)
        param = widen(param)
        dtype = real_dtype(param.dtype) if self.squares else param.dtype
        if self.dtype is not None:
            if dtype.kind == "c" and np.dtype(self.dtype).kind != "c":
                raise Refusal(f"complex parameters cannot keep state as {np.dtype(self.dtype)}.")
            dtype = self.dtype
        if callable(self.start):
            return jax.tree.map(lambda x: jnp.array(x, dtype), self.start(param))
        return filled_like(param.real, self.start).astype(dtype)

    def compressed(self, value: Tree) -> Tree:
        """A first value in the storage that `compress_state` asks for, if this slot gains."""
        storage = settings().storage
        if storage is None or self.exact or callable(self.start) or np.ndim(self.start):
            return value
        if value.size < _SMALLEST_COMPRESSED or value.dtype != np.float32:
            return value
        if storage == np.int8:
            return filled(value, self.start, not self.squares)
        return value.astype(storage)


def is_stored_array(node: Any) -> bool:
    """An `is_leaf` that keeps a compressed array together."""
    return isinstance(node, Int8Blocks)


def is_rounded(held: Any) -> bool:
    """Whether storing a value in the form of `held` rounds it."""
    return is_stored_array(held) or is_narrow(dtype_of(held))


def load(held: Any) -> Array:
    """The value of one stored array."""
    return decode(held) if is_stored_array(held) else jnp.asarray(held)


def store(
    value: Array, held: Any, stream: Any = 0, count: Array | None = None, rows: Any = None
) -> Any:
    """`value` in the form of `held`. Rounding noise comes from the stream and the step count."""
    if not is_rounded(held):
        return cast(value, dtype_of(held))
    if count is None:
        noise = data_noise(load(held), value)
    else:
        # A fresh stream each step: a slot's change depends on its value, and so on past noise.
        fresh = jnp.asarray(stream, jnp.uint32) + count.astype(jnp.uint32) * np.uint32(0x2545F491)
        noise = step_noise(value.shape, fresh, jnp.zeros((), jnp.uint32), rows)
    if is_stored_array(held):
        is_signed = held.codes.dtype == np.int8
        return encode(cast(value, np.float32), is_signed, noise, held.scales.shape)
    largest = float(jnp.finfo(held.dtype).max)
    return round_to(jnp.clip(value, -largest, largest), held.dtype, noise).astype(held.dtype)


def convert(held: Any, like: Any) -> Any:
    """A stored array in the form of `like`, which may be abstract."""
    if not (is_rounded(held) or is_rounded(like)):
        return jnp.asarray(held, like.dtype)
    return store(widen(load(held)), like, 0, zero_count())
