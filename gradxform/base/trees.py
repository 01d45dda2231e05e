"""Lining up the leaves of gradients, parameters and state."""

import functools
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from gradxform.base.boxes import bare, unboxed
from gradxform.base.checks import Refusal, WrongType
from gradxform.base.numerics import cast, dtype_of, is_inexact, is_narrow, widen
from gradxform.base.types import OneLeaf, Tree

_NUMERIC = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (int, float, complex)


def is_leaf(node: Any) -> bool:
    """`None` and `SparseRows` are leaves: one tree may have them where another has an array."""
    return node is None or isinstance(node, OneLeaf)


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
    """`tree` with the value of each `jax.Ref`, and `None` for any leaf that is not a number.

    Those are such as an Equinox model's activation functions.
    """
    leaves = jax.tree.leaves(tree)
    kinds = set(map(type, leaves))
    may_hide_refs = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
    has_refs = may_hide_refs and any(isinstance(leaf, jax.Ref) for leaf in leaves)
    if all(map(_is_numeric, kinds)) and not has_refs:
        return tree
    return jax.tree.map(
        lambda x: x[...] if isinstance(x, jax.Ref) else x if is_numeric(x) else None, tree
    )


def numeric_gradients(updates: Tree, params: Tree) -> Tree:
    """`numeric_part(updates)`. Refuses to drop anything that stands for a trained parameter."""
    numeric = numeric_part(updates)
    if numeric is not updates:
        trained = {path for path, p in jax.tree.leaves_with_path(params) if is_inexact(p)}
        for path, leaf in jax.tree.leaves_with_path(updates):
            if not (is_numeric(leaf) or isinstance(leaf, jax.Ref)) and path in trained:
                raise Refusal(
                    f"`updates{jax.tree_util.keystr(path)}` is a {type(leaf).__name__}. Pass an "
                    "array, or `None` to leave its parameter alone."
                )
    return numeric


def has_narrow_leaves(tree: Tree) -> bool:
    """Whether any leaf is a float of fewer than 32 bits."""
    return any(map(is_narrow, {getattr(x, "dtype", np.float32) for x in jax.tree.leaves(tree)}))


def gradient_point(params: Tree) -> Tree:
    """The parameters that the gradients were taken at.

    A class that holds several copies of the parameters says which, in a property of this name.
    """
    return params.gradient_point if hasattr(type(params), "gradient_point") else params


def for_each_copy(params: Tree, tree: Tree) -> Tree:
    """`tree` in the place of each copy, if `params` holds several; else just `tree`."""
    return tree if gradient_point(params) is params else type(params)(*[tree] * len(params))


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
        raise WrongType("needs the parameters: call `update(grads, state, params)`.")
    return params


def require_shape(gradient: Any, other: Any, name: str) -> None:
    """Refuse a gradient whose shape is not that of `other`."""
    found = f"shape {shape_of(other)}" if is_numeric(other) else f"a {type(other).__name__}"
    if found != f"shape {shape_of(gradient)}":
        raise WrongType(
            f"the shape is {shape_of(gradient)}, but {name} has {found}. Pass one gradient per "
            "parameter, of its shape; average over any batch axis first."
        )


def leaf_paths(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """Each leaf's path, as it would be typed after the tree's name."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]


def slash_paths(tree: Tree) -> list[str]:
    """The path of each of `Leaves(tree)`, as in `"block/mlp/kernel"`. Boxes add nothing to it."""
    pairs = jax.tree.leaves_with_path(bare(tree), is_leaf)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]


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

    def map(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """`function(leaf, *others)` for each leaf. A refusal gets the path of its leaf."""
        results: list[Any] = []
        try:
            for row in zip(self.values, *columns, strict=True):
                results.append(function(*row))
        except Refusal as refusal:
            raise refusal.at(self.label(len(results))) from None
        return results

    def align_state(self, state: Tree, name: str) -> tuple[list[Any], Callable[[Any], Tree]]:
        """`align` for state, whose boxes may differ from this tree's, and are taken off.

        The second result rebuilds the state from new values, with the boxes that it had.
        """
        values, structure = jax.tree.leaves(state, is_leaf), structure_of(state, is_leaf)
        if structure == self.structure and not any(x is None for x in values):
            return values, self.rebuild  # Each leaf has one array, as is usual.
        parts = Leaves(bare(self.tree), self.name).align(bare(state), name)
        return parts, lambda new: structure_of(state).unflatten(jax.tree.leaves(list(new)))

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
    a, b = (set(leaf_paths(tree, lambda x: isinstance(x, OneLeaf))) for tree in (first, second))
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


def is_named_tuple(node: Any) -> bool:
    """Whether `node` is a `NamedTuple`, as nearly all state is."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def has_fields_of(node: Any, kind: type[Any]) -> bool:
    """Whether `node` is a state like `kind`, whichever library's class it has."""
    return is_named_tuple(node) and node._fields == kind._fields


def states_in(state: Any, kind: type[Any]) -> list[Any]:
    """The nodes of `state` that have the fields of `kind`."""
    matches = functools.partial(has_fields_of, kind=kind)
    return list(filter(matches, jax.tree.leaves(state, matches)))


def paths_in_each_copy(params: Tree) -> list[str]:
    """The path of each of `Leaves(params)`: without NNX's boxes, and within its own copy."""
    paths = leaf_paths(unboxed(gradient_point(params)), is_leaf)
    return paths if gradient_point(params) is params else paths * len(params)


def in_classes_of(new: Any, old: Any) -> Any:
    """The state `new` in the containers of `old`, so that a `scan` can carry a restored state."""
    if isinstance(new, dict) and isinstance(old, dict) and new.keys() == old.keys():
        if structure_of(new) != structure_of(old):
            return type(old)((key, in_classes_of(new[key], old[key])) for key in old)
    elif isinstance(new, tuple) and isinstance(old, tuple | list) and len(new) == len(old):
        is_alike = getattr(new, "_fields", None) == getattr(old, "_fields", None)
        if is_alike and structure_of(new) != structure_of(old):
            return getattr(old, "_make", type(old))(map(in_classes_of, new, old))
    return new


def map_trained(function: Callable[..., Any], updates: Tree, params: Tree, *others: Tree) -> Tree:
    """`function(g, p, *others)` in working precision at each trained leaf. The rest keep `g`."""
    leaves = Leaves(updates)

    def treat(g: Any, p: Any, *rest: Any) -> Any:
        return function(*map(widen, (g, p, *rest))) if is_trained(g, p) else g

    columns = [leaves.align_state(other, "`state`")[0] for other in others]
    return leaves.rebuild(leaves.map(treat, leaves.align_params(require_params(params)), *columns))
