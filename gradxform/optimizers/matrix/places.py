"""A model as a tree of named layers, in which each leaf can look at its neighbours."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax

from gradxform.extend import (
    Tree,
    bare,
    is_box,
    is_inexact,
    is_leaf,
    is_variable,
    layer_axes,
    shape_of,
)

_NORM = r"(.*_)?(ln|\w*norm)(_?\d+)?"
_VECTOR = rf"{_NORM}|(.*_)?(bias|scale|offset|gain|gamma|beta|a_log|log_a)(_?\d+)?"
_SHORT_BIAS = r"b(_\w+|\d+|[qkvo])?"
TABLE = r"(.*_)?(embed\w*|embs?|wte|wpe|table|pos|positions?|tokens?|cls)(_?\d+)?|w_e"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")


@dataclasses.dataclass(eq=False)
class Place:
    """A module, a layer or a leaf of the model.

    Attributes:
        name: Its key, in snake case.
        value: The node of the tree, without its box.
        path: A leaf's keys from the root, joined by slashes.
        axis_names: What a leaf's Flax box calls each of its axes.
        axes: A leaf's axes, less those that have been found to count layers or experts.
        layer_axes: Those that `stacked` has said count layers.
        is_unclear: Whether several of its axes could equally be the one that counts layers.
    """

    name: str = ""
    parent: "Place | None" = None
    value: Any = None
    children: "dict[str, Place]" = dataclasses.field(default_factory=dict)
    path: str = ""
    axis_names: dict[int, str] = dataclasses.field(default_factory=dict)
    axes: tuple[int, ...] = ()
    layer_axes: tuple[int, ...] = ()
    is_unclear: bool = False

    def lineage(self) -> Iterator["Place"]:
        """This node and those above it, upward."""
        yield self
        yield from self.parent.lineage() if self.parent else ()

    @functools.cached_property
    def arrays(self) -> list["Place"]:
        """The real and complex leaves at or below this node."""
        if not self.children:
            return [self] if is_inexact(self.value) else []
        return [leaf for child in self.children.values() for leaf in child.arrays]

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of `axes`: the shape that the leaf has in a single layer."""
        return tuple(shape_of(self.value)[k] for k in self.axes)

    @property
    def layer(self) -> "Place":
        """The node whose name says what a leaf is for: the leaf, unless its own name is generic."""
        return self.parent if self.parent and self.name in ("kernel", "weight", "w") else self

    @property
    def neighbours(self) -> list["Place"]:
        """The leaves of the module that holds this leaf's layer."""
        return self.layer.parent.arrays if self.layer.parent else []

    @functools.cached_property
    def bias(self) -> "Place | None":
        """The bias beside a kernel."""
        siblings = self.parent.children.values() if self.parent and self.layer is not self else ()
        return next((x for x in siblings if x.name in ("bias", "b") and x.arrays == [x]), None)

    @functools.cached_property
    def _titles(self) -> list[str]:
        kind = [] if self.layer is self else [_snake_case(type(self.layer.value).__name__)]
        return [self.layer.name, *kind]

    def is_a(self, pattern: str) -> bool:
        """Whether the name or the class of the leaf's layer matches."""
        return any(re.fullmatch(pattern, title) for title in self._titles)

    def is_within(self, pattern: str) -> bool:
        """Whether the name of this node, or of one above it, matches."""
        return any(re.fullmatch(pattern, place.name) for place in self.lineage())

    @functools.cached_property
    def is_named_vector(self) -> bool:
        """Whether the leaf is named as a bias, a norm's scale or another elementwise parameter."""
        if re.fullmatch(_SHORT_BIAS, self.name):
            weights = (x for x in self.neighbours if x.parent is self.parent)
            rank = len(shape_of(self.value))
            return any(
                x.name.startswith(("w", "kernel")) and len(shape_of(x.value)) > rank
                for x in weights
            )
        # A dense layer may well be called `scale` or `gamma`, after what it predicts.
        return self.is_a(_NORM if self.name == "kernel" else _VECTOR)

    @property
    def is_vector(self) -> bool:
        """Whether the leaf is a vector or a scalar, or a stack of them."""
        return len(self.axes) < 2 or self.is_named_vector


def _axis_names(box: Any) -> dict[int, str]:
    if is_variable(box):
        # Flax has renamed this entry twice.
        found = map(box.get_metadata().get, ("out_sharding", "sharding_names", "sharding"))
        names = next(filter(None, found), ())
    else:
        names = getattr(box, "names", ())
    names = names if isinstance(names, tuple | list | jax.P) else ()
    return {k: name.lower() for k, name in enumerate(names) if isinstance(name, str)}


def places_of(model: Tree, with_nnx_names: bool) -> tuple[Place, list[Place]]:
    """The model's root, and its leaves in JAX's order, with `None` among them."""
    leaves = []

    def visit(node: Any, place: Place, keys: tuple[str, ...]) -> None:
        if is_box(node):
            if with_nnx_names or not is_variable(node):
                place.axis_names = _axis_names(node)
            node = bare(node)
        place.value = node
        if is_leaf(node) or jax.tree_util.all_leaves([node]):
            place.path, place.axes = "/".join(keys), tuple(range(len(shape_of(node))))
            leaves.append(place)
            return
        for path, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
            key, below = jax.tree_util.keystr(path, simple=True), place
            # Haiku's keys, and those of a flattened dictionary, are whole paths.
            *modules, last = re.findall(r"[^/.~(),' ]+", key) or [key]
            for part in modules:
                below = below.children.setdefault(part, Place(_snake_case(part), below))
            while last in below.children:  # Two keys may be spelt alike, and still be two nodes.
                last += "'"
            below.children[last] = Place(_snake_case(last), below)
            visit(child, below.children[last], (*keys, key))

    root = Place()
    visit(model, root, ())
    for leaf, axes in zip(leaves, layer_axes(model), strict=True):
        leaf.layer_axes, leaf.axes = axes, tuple(k for k in leaf.axes if k not in axes)
    return root, leaves
