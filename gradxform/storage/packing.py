"""Small leaves as one vector, so that a rule runs once for all of them."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal
from gradxform.base.compiling import is_compiling, once_per_shape
from gradxform.base.numerics import cast, is_inexact, working_dtype
from gradxform.base.settings import settings
from gradxform.base.shards import replicated, varying_axes
from gradxform.base.trees import Leaves, is_numeric, require_shape, shape_of
from gradxform.base.types import Array, Tree
from gradxform.storage.blocks import Int8Blocks, as_blocks
from gradxform.storage.slots import load
from gradxform.storage.sparse import is_sparse

LARGEST_PACKED = 4096
_MANY = 16


class Packing:
    """Which leaves of a tree go into which vector: the small, unsharded ones, by working dtype.

    The packed form is `{"packed": vectors, "rest": tree}`, or the one vector if that is all.
    """

    def __init__(self, tree: Tree) -> None:
        self.leaves = Leaves(tree)
        self.groups: dict[str, list[int]] = collections.defaultdict(list)
        for index, leaf in enumerate(self.leaves.values):
            if not is_inexact(leaf) or math.prod(shape_of(leaf)) > LARGEST_PACKED:
                continue
            if not settings().shards and (is_sparse(leaf) or not _is_split(leaf)):
                self.groups[working_dtype(leaf).name].append(index)
        self.is_whole = [len(group) for group in self.groups.values()] == [
            sum(leaf is not None for leaf in self.leaves.values)
        ]

    def shapes(self) -> Iterator[tuple[list[tuple[int, ...]], str]]:
        """For each vector, the shapes that a rule must treat alike, and their dtype."""
        for dtype, group in self.groups.items():
            shapes = {shape_of(self.leaves.values[index]) for index in group}
            yield [(2 * LARGEST_PACKED + 1,), *shapes], dtype

    def is_packed(self, slot: Tree) -> bool:
        """Whether the values of a slot have the packed form."""
        if not self.is_whole:
            return isinstance(slot, Mapping) and set(slot) == {"packed", "rest"}
        vector = as_blocks(slot)
        vector = vector.codes if isinstance(vector, Int8Blocks) else vector
        size = sum(math.prod(shape_of(x)) for x in self.leaves.values if x is not None)
        return is_numeric(vector) and shape_of(vector) == (size,)

    def pack(self, tree: Tree) -> Tree:
        """The packed form of a tree with the same leaves."""
        leaves = Leaves(tree)
        leaves.map(_require_fit, leaves.align_params(self.leaves.tree))
        values = leaves.values
        vectors = {}
        for dtype, group in self.groups.items():
            parts = [values[index] for index in group]
            if any(part is None or is_sparse(part) for part in parts):
                raise Refusal("a small leaf needs a dense gradient, not `None` or SparseRows.")
            vectors[dtype] = replicated(
                jax.lax.concatenate([_flat(cast(x, dtype)) for x in parts], 0)
            )
            for index in group:
                values[index] = None
        if self.is_whole:
            return next(iter(vectors.values()))
        return {"packed": vectors, "rest": self.leaves.rebuild(values)}

    def unpack(self, packed: Tree) -> Tree:
        """The tree again."""
        vectors: dict[str, Any]
        if self.is_whole:
            vectors, values = dict.fromkeys(self.groups, packed), list(self.leaves.values)
        else:
            rest = Leaves(self.leaves.rebuild(None for _ in self.leaves.values))
            vectors, values = packed["packed"], rest.align_state(packed["rest"], "`state`")[0]
        for dtype, group in self.groups.items():
            shapes = [shape_of(self.leaves.values[index]) for index in group]
            vector = replicated(load(as_blocks(vectors[dtype])))
            for index, part in zip(group, _split(vector, shapes), strict=True):
                values[index] = part
        return self.leaves.rebuild(values)


def _require_fit(leaf: Any, model: Any) -> None:
    if leaf is not None and is_inexact(model):
        require_shape(leaf, model, "`params`")


def _is_split(x: Any) -> bool:
    return any(jax.typeof(x).sharding.spec) or bool(varying_axes(x))


def _flat(x: Array) -> Array:
    return x if x.ndim == 1 else jax.lax.reshape(x, (x.size,))


def _split(vector: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
    def at_fixed_offsets() -> list[Array]:
        parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes])
        return [jax.lax.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def at_computed_offsets() -> list[Array]:
        # XLA compiles a CPU kernel for each constant offset, which takes five times as long. It
        # can neither fold nor fuse a remainder by a number that it does not know.
        beyond = vector.size + 1 + jnp.isnan(vector[0]).astype(jnp.int32)

        def take(offset: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
            size = math.prod(shape)
            part = jax.lax.dynamic_slice(vector, [offset], [size], allow_negative_indices=False)
            return part.reshape(shape), jax.lax.rem(offset + size, beyond)

        take, offset, parts = once_per_shape(take, static_argnums=1), 0 * beyond, []
        for shape in shapes:
            part, offset = take(offset, shape)
            parts.append(part)
        return parts

    if len(shapes) < _MANY or not (vector.size and is_compiling()):
        return at_fixed_offsets()
    return jax.lax.platform_dependent(cpu=at_computed_offsets, default=at_fixed_offsets)
