"""Reading from a tree's names and shapes how Flax and Equinox laid out each weight."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax

from gradxform.extend import is_inexact, is_leaf, shape_of
from gradxform.optimizers.matrix.views import MatrixAxes

_VECTOR = r"(.*_)?(bias|scale|offset|gain|gamma|beta|ln|\w*norm)(_?\d+)?"
_INTO_HEADS = r"w?_?(q|k|v|kv|qkv|query|key|value)(_proj)?"
_STACK = r"(.*_)?(scan|scanned|stack|stacked|vmap|experts)(_.*)?"


def _children(node: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(node, lambda child: child is not node)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


@dataclasses.dataclass(eq=False)
class Place:
    """A node of the parameters' tree, and where it is."""

    value: Any
    key: str = ""
    parent: "Place | None" = None

    @functools.cached_property
    def name(self) -> str:
        """The key in snake case."""
        return _snake_case(self.key)

    @functools.cached_property
    def children(self) -> list["Place"]:
        """The nodes just below."""
        pairs = [] if is_leaf(self.value) else _children(self.value)
        return [
            Place(x, jax.tree_util.keystr(path, simple=True), self) for path, x in pairs if path
        ]

    @functools.cached_property
    def leaves(self) -> list["Place"]:
        """The leaves below, `None` included, in JAX's order."""
        if is_leaf(self.value) or jax.tree_util.all_leaves([self.value]):
            return [self]
        return [leaf for child in self.children for leaf in child.leaves]

    def lineage(self) -> Iterator["Place"]:
        """This node and those above it, upward."""
        yield self
        yield from self.parent.lineage() if self.parent else ()

    @property
    def path(self) -> str:
        """The keys from the root, joined by slashes."""
        return "/".join(reversed([place.key for place in self.lineage() if place.parent]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a leaf."""
        return tuple(shape_of(self.value))

    @property
    def layer(self) -> "Place":
        """The node whose name says what a leaf is for: the leaf, unless its own name is generic."""
        return self.parent if self.parent and self.name in ("kernel", "weight", "w") else self

    def is_a(self, pattern: str) -> bool:
        """Whether the name or the class of the leaf's layer matches."""
        names = self.layer.name, _snake_case(type(self.layer.value).__name__)
        return any(re.fullmatch(pattern, name) for name in names[: 1 + (self.layer is not self)])

    @property
    def is_vector(self) -> bool:
        """Whether a leaf is a vector, or by its name or its neighbours a stack of them."""
        if len(self.shape) < 2 or self.is_a(_VECTOR):
            return True
        return len(self.shape) == 2 and self.parent is not None and self.parent.stacked_rank > 2

    @functools.cached_property
    def stacked_rank(self) -> int:
        """The highest rank below, if all those leaves could be stacked on one axis; else zero."""
        shapes = [leaf.shape for leaf in self.leaves if is_inexact(leaf.value)]
        is_alike = len({shape[:1] for shape in shapes}) == 1 and min(map(len, shapes)) >= 2
        return max(map(len, shapes)) if is_alike else 0

    @functools.cached_property
    def is_stack(self) -> bool:
        """Whether the node holds layers stacked on a first axis, as its vectors would show."""
        return self.stacked_rank > 0 and (
            bool(re.fullmatch(_STACK, self.name))
            or any(leaf.is_vector and len(leaf.shape) == 2 for leaf in self.leaves)
        )


def _axes(rank: int, stacked: int, outputs: int) -> MatrixAxes:
    """Flax's order: stacked layers, then inputs, then outputs."""
    return MatrixAxes(tuple(range(stacked, rank - outputs)), tuple(range(rank - outputs, rank)))


def _makes_heads(leaf: Place) -> bool:
    """Whether the shape ends in (features, heads, size). There are never more heads than inputs."""
    return len(leaf.shape) >= 3 and leaf.is_a(_INTO_HEADS) and leaf.shape[-3] >= leaf.shape[-2]


def _from_bias(leaf: Place) -> MatrixAxes | None:
    """A bias has its kernel's stacked axes and output axes."""
    shape, siblings = (
        leaf.shape,
        leaf.parent.children if leaf.layer is not leaf and leaf.parent else [],
    )
    for bias in (
        x.shape for x in siblings if x.name in ("bias", "b") and len(x.shape) < len(shape)
    ):
        for outputs in (2, 1) if _makes_heads(leaf) else range(1, len(bias) + 1):
            stacked = len(bias) - outputs
            if stacked >= 0 and bias == shape[:stacked] + shape[-outputs:]:
                return _axes(len(shape), stacked, outputs)
    return None


def layout(leaf: Place) -> MatrixAxes:
    """The axes of a leaf's matrices. A vector is one row."""
    rank = len(leaf.shape)
    if rank < 2:
        return MatrixAxes((), tuple(range(rank)))
    if leaf.is_vector:
        return _axes(rank, rank - 1, 1)
    owner = leaf.parent.value if leaf.parent else None
    if dataclasses.is_dataclass(owner) and leaf.name.startswith("weight"):
        # Equinox: (outputs, inputs, *window).
        output = max(rank - 2 - getattr(owner, "num_spatial_dims", 0), 0)
        return MatrixAxes(tuple(range(output + 1, rank)), (output,))
    if rank == 2:
        return _axes(2, 0, 1)
    if axes := _from_bias(leaf):
        return axes
    if _makes_heads(leaf):
        return _axes(rank, rank - 3, 2)
    cousins = leaf.layer.parent.leaves if leaf.layer.parent else []
    if any(_makes_heads(x) and x.shape[-2:] == leaf.shape[-3:-1] for x in cousins):
        return _axes(rank, rank - 3, 1)
    stacked = int(any(place.is_stack for place in leaf.lineage()))
    is_convolution = leaf.is_a(r".*conv.*") or rank - stacked >= 4
    return _axes(rank, stacked if is_convolution else rank - 2, 1)
