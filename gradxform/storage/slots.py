"""The arrays that a rule keeps for each parameter: how they start, and how they are stored."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.boxes import boxed_like, content, is_box
from gradxform.base.checks import Refusal
from gradxform.base.compiling import once_per_shape
from gradxform.base.numerics import (
    cast,
    dtype_of,
    filled_like,
    has_at_least,
    is_inexact,
    is_narrow,
    real_dtype,
    widen,
)
from gradxform.base.rounding import Noise, narrowed
from gradxform.base.settings import settings
from gradxform.base.trees import is_numeric, shape_of
from gradxform.base.types import Array, Scalar, Tree
from gradxform.storage.blocks import Int8Blocks, as_blocks, decode, encode, filled

_SMALLEST_COMPRESSED = 4096


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array of state that a rule keeps for each parameter.

    Attributes:
        start: A number to fill the parameter's shape with, a function of the parameter that
            returns the first value, in any shape, or `"param"` for a copy of the first parameter
            that never changes.
        squares: Whether it holds second moments. It is then real, and the rule's gradient is
            capped where its square would overflow (at 1.3e19 in float32), unless no slot has
            the gradient's shape.
        dtype: How it is stored; by default, as the parameter but at least float32. The rule sees
            it in working precision, and narrow storage is rounded without bias.
        exact: Whether the rule needs all its digits, so that `compress_state` must leave it be.
            A slot that does not start from a number is left alone too.
        magnitudes: Whether it holds sizes that the step is divided by with no root between, as
            AdaMax's does. It is then real, and int8 never stores it smaller than other slots.
    """

    start: Scalar | Literal["param"] | Callable[[Array], Tree] = 0.0
    squares: bool = False
    dtype: Any = None
    exact: bool = False
    magnitudes: bool = False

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

    @property
    def is_constant(self) -> bool:
        """Whether it keeps its first value."""
        return isinstance(self.start, str)

    @property
    def is_unsigned(self) -> bool:
        """Whether it is real and never negative."""
        return self.squares or self.magnitudes

    def first_value(self, param: Any) -> Tree:
        """The slot of one parameter, sharded like it, and not compressed."""
        if not is_inexact(param):
            return jnp.zeros_like(param)
        param = widen(param)
        dtype = real_dtype(param.dtype) if self.is_unsigned else param.dtype
        if self.dtype is not None:
            if dtype.kind == "c" and np.dtype(self.dtype).kind != "c":
                raise Refusal(f"complex parameters cannot keep state as {np.dtype(self.dtype)}.")
            dtype = self.dtype
        if isinstance(self.start, str):
            return jnp.array(param, dtype)
        if callable(self.start):
            return jax.tree.map(lambda x: jnp.array(x, dtype), self.start(param))
        return filled_like(param.real, self.start).astype(dtype)

    def first_values(self, params: Tree) -> Tree:
        """The slot of every parameter, stored as `compress_state` asks, and boxed like it."""
        first = once_per_shape(lambda param: self._compressed(self.first_value(param)))

        def in_box(node: Any) -> Tree:
            if not is_box(node):
                return first(node)
            if not jax.tree.leaves(node):  # A mask has emptied it.
                return node
            value = first(content(node))
            # Hosts expect one array in a box, so codes and scales get one each.
            if is_stored_array(value):
                return Int8Blocks(*(boxed_like(node, part) for part in value))
            is_alike = is_numeric(value) and value.shape == shape_of(content(node))
            return boxed_like(node, value) if is_alike else value

        return jax.tree.map(in_box, params, is_leaf=is_box)

    def _compressed(self, value: Tree) -> Tree:
        storage, start = settings().storage, self.start
        if storage is None or self.exact or callable(start) or isinstance(start, str):
            return value
        if np.ndim(start) or value.dtype != np.float32:
            return value
        if not has_at_least(value, _SMALLEST_COMPRESSED):
            return value
        if storage != np.int8:
            return value.astype(storage)
        # Integers cannot carry a derivative from one step to the next.
        return value if settings().differentiated else filled(value, start, not self.is_unsigned)

    def store(self, value: Array, held: Any, noise: Array | None) -> Any:
        """`value` in the form of `held`. `noise` is needed if `is_rounded(held)`."""
        if not is_rounded(held):
            return cast(value, dtype_of(held))
        assert noise is not None
        if not is_stored_array(held):
            return narrowed(value, held.dtype, noise)
        # With the range of a signed slot, the smallest divisor is as large as its smallest entry.
        top = 127 if self.magnitudes else None
        is_signed = held.codes.dtype == np.int8
        return encode(cast(value, np.float32), is_signed, noise, held.scales.shape, top)


def is_stored_array(node: Any) -> bool:
    """An `is_leaf` that keeps a compressed array together."""
    return isinstance(node, Int8Blocks)


def is_rounded(held: Any) -> bool:
    """Whether storing a value in the form of `held` rounds it."""
    return is_stored_array(held) or is_narrow(dtype_of(held))


def any_rounded(slots: Tree) -> bool:
    """Whether any array of `slots` is stored in fewer than 32 bits."""
    dtypes = {getattr(leaf, "dtype", np.float32) for leaf in jax.tree.leaves(slots)}
    if np.dtype(np.int16) not in dtypes:  # That of int8's scales. Most state has none.
        return any(map(is_narrow, dtypes))
    leaves = jax.tree.leaves(slots, lambda node: is_stored_array(as_blocks(node)))
    return any(is_rounded(as_blocks(leaf)) for leaf in leaves)


def load(held: Any) -> Array:
    """The value of one stored array."""
    return decode(held) if is_stored_array(held) else jnp.asarray(held)


def stored_like(value: Array, like: Any, stream: Any = 0) -> Any:
    """`value` in the form of `like`, which may be abstract. It is for use outside a step."""
    return Slot().store(widen(value), like, Noise.fresh(0).bits(value.shape, stream))
