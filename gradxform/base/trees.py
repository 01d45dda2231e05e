"""Lining up the leaves of gradients, parameters and state."""

import functools
import textwrap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import cast, dtype_of, is_inexact
from gradxform.base.types import LookaheadParams, Tree
from gradxform.storage.sparse import SparseRows, is_sparse

_NUMERIC = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (int, float, complex)


def is_leaf(node: Any) -> bool:
    """`None` and `SparseRows` are leaves: one tree may have them where another has an array."""
    return node is None or type(node) is SparseRows


@functools.cache
def _is_numeric(kind: Any) -> bool:
    return issubclass(kind, _NUMERIC + _NUMBERS) or hasattr(kind, "__array__")


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is an array or a number."""
    kind: Any = type(leaf)
    return _is_numeric(kind)


def all_numeric(tree: Tree) -> bool:
    """Whether every leaf is an array or a number."""
    return all(map(_is_numeric, set(map(type, jax.tree.leaves(tree)))))


def numeric_part(tree: Tree) -> Tree:
    """`tree` with `None` for its other leaves, such as an Equinox model's activation functions."""
    if all_numeric(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, tree)


def is_box(node: Any) -> bool:
    """Whether `node` is a box of Flax NNX or Linen, whose metadata names one array's axes."""
    return hasattr(type(node), "get_metadata") or hasattr(type(node), "unbox")


def bare(tree: Tree) -> Tree:
    """`tree` without Flax's boxes, whose metadata fits only arrays of the parameter's rank."""

    def content(box: Any) -> Any:
        return jax.tree.leaves(box, lambda node: node is not box)[0]

    return jax.tree.map(lambda x: content(x) if is_box(x) else x, tree, is_leaf=is_box)


def _placeholder(node: Any) -> Any:
    """One leaf, in a box if `node` is one."""
    return structure_of(node, lambda x: x is not node).unflatten([0]) if is_box(node) else 0


def gradient_point(params: Tree) -> Tree:
    """The parameters that the gradients were taken at."""
    return params.fast if isinstance(params, LookaheadParams) else params


def structure_of(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`jax.tree.structure`, whose own return type is opaque to type checkers."""
    return jax.tree.structure(tree, is_leaf)


def shape_of(leaf: Any) -> tuple[int, ...]:
    """The shape of an array or a number."""
    return getattr(leaf, "shape", ())


def is_trained(gradient: Any, param: Any) -> bool:
    """Whether a leaf takes part. `param` is `None` if the parameters were left out."""
    if gradient is None or getattr(gradient, "dtype", None) == jax.dtypes.float0:
        return False
    return param is None or is_inexact(param) or not is_numeric(param)


def require_params(params: Tree) -> Tree:
    """Refuse a call that left `params` out."""
    if params is None:
        raise Refusal("needs the parameters: call `update(grads, state, params)`.")
    return params


def require_shape(gradient: Any, other: Any, name: str) -> None:
    """Refuse a gradient whose shape is not that of `other`."""
    found = f"shape {shape_of(other)}" if is_numeric(other) else f"a {type(other).__name__}"
    if found != f"shape {shape_of(gradient)}":
        raise Refusal(
            f"the shape is {shape_of(gradient)}, but {name} has {found}. Pass one gradient per "
            "parameter, of its shape; average over any batch axis first."
        )


def leaf_paths(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """Each leaf's path, as it would be typed after the tree's name."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]


class Leaves:
    """The leaves of a tree of updates, against which other trees are lined up."""

    def __init__(self, tree: Tree, name: str = "updates") -> None:
        self.tree, self.name = tree, name
        self.values, self.structure = jax.tree.leaves(tree, is_leaf), structure_of(tree, is_leaf)

    def label(self, index: int) -> str:
        """How a message refers to one leaf."""
        return f"`{self.name}{leaf_paths(self.tree, is_leaf)[index]}`"

    def rebuild(self, values: Any) -> Tree:
        """A tree of this structure."""
        return self.structure.unflatten(values)

    def align(self, other: Tree, name: str) -> list[Any]:
        """What `other` holds at each leaf. Refuses another structure."""
        try:
            counterparts = self.structure.flatten_up_to(other)
        except (ValueError, TypeError):
            raise self._mismatch(other, name) from None
        if any(b is None and a is not None for a, b in zip(self.values, counterparts, strict=True)):
            raise self._mismatch(other, name)
        return counterparts

    def align_state(self, state: Tree, name: str) -> tuple[list[Any], Any]:
        """`align` for state that may lack this tree's boxes, and a structure to rebuild it."""
        try:
            return self.align(state, name), self.structure
        except Refusal:
            if not any(map(is_box, jax.tree.leaves(self.tree, is_box))):
                raise
        plain = Leaves(bare(self.tree), self.name)
        boxed = plain.rebuild(map(_placeholder, plain.align(state, name)))
        return plain.align(bare(state), name), structure_of(boxed)

    def align_params(self, params: Tree) -> list[Any]:
        """The parameter of each leaf, or `None` for each if `params` was left out."""
        if params is None:
            return [None] * len(self.values)
        return self.align(gradient_point(params), "`params`")

    def trained(self, params: Tree) -> list[Any]:
        """The leaves that belong to trained parameters."""
        pairs = zip(self.values, self.align_params(params), strict=True)
        return [g for g, p in pairs if is_trained(g, p)]

    def _mismatch(self, other: Tree, name: str) -> Refusal:
        found = differences(self.tree, f"`{self.name}`", other, name)
        return Refusal(
            f"`{self.name}` and {name} differ in structure: {found}. "
            "Differentiate with respect to the same tree that `init` was given."
        )


def differences(first: Tree, first_name: str, second: Tree, second_name: str) -> str:
    """Some leaves that only one of two trees has; if there are none, their structures."""
    a, b = (set(leaf_paths(tree, is_sparse)) for tree in (first, second))
    return "; ".join(
        f"only {name} has {', '.join(sorted(path or '(a bare array)' for path in paths)[:4])}"
        for name, paths in ((first_name, a - b), (second_name, b - a))
        if paths
    ) or " against ".join(textwrap.shorten(str(structure_of(x)), 300) for x in (first, second))


def fitted(model: Tree, values: Tree) -> Tree:
    """`model`, with each trained leaf taken from `values` in the dtype that it had."""

    def pick(value: Any, old: Any) -> Any:
        return cast(value, dtype_of(old)) if value is not None and is_inexact(old) else old

    return jax.tree.map(pick, values, model, is_leaf=is_leaf)
