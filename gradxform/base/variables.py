"""Letting a mask or label function see the types of NNX's variables, in `update` as in `init`.

`nnx.Optimizer` gives `init` variables, and `update` bare arrays. So a transformation notes the
variables that its `init` was given, and shows them again at each `update`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.boxes import content, is_variable, unboxed
from gradxform.base.checks import require
from gradxform.base.settings import Prehashed, settings, using
from gradxform.base.trees import gradient_point, is_numeric, leaf_paths, structure_of
from gradxform.base.types import Tree


class Variables:
    """For each model that `init` has seen, the empty box of each variable, by its path."""

    def __init__(self) -> None:
        self._models = Prehashed(())

    def note(self, params: Tree) -> "Variables":
        """Add the variables of `params`, if it has any."""
        nodes = jax.tree.leaves_with_path(gradient_point(params), is_variable)
        boxes = tuple(
            (jax.tree_util.keystr(at), structure_of(x)) for at, x in nodes if is_variable(x)
        )
        if boxes and boxes not in self._models.value:
            self._models = Prehashed((*self._models.value, boxes))
        return self

    def shown(self) -> Any:
        """A context in which `on_variables` uses them."""
        return using(variables=self._models) if self._models.value else contextlib.nullcontext()


class _VariableLeaf:
    """An NNX variable that is one leaf, with the same path as its bare array.

    It passes `isinstance` as the variable does, so a function can select by type or by path.
    """

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._variable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._variable, name)

    def __len__(self) -> int:
        return len(self._variable)

    def __jax_array__(self) -> Any:
        return content(self._variable)


def on_variables(function: Callable[[Tree], Any], tree: Tree) -> Any:
    """`function(tree)`, with each of NNX's variables in its place, as one leaf."""
    tree = jax.tree.map(lambda x: x._variable if type(x) is _VariableLeaf else x, tree)

    def answer(boxes: dict[str, Any]) -> Any:
        def leaf(path: Any, x: Any) -> Any:
            box = boxes.get(jax.tree_util.keystr(path))
            x = x if box is None or is_variable(x) or not is_numeric(x) else box.unflatten([x])
            return _VariableLeaf(x) if is_variable(x) else x

        return unboxed(function(jax.tree.map_with_path(leaf, tree, is_leaf=is_variable)))

    models = []
    if known := settings().variables:
        paths = set(leaf_paths(unboxed(tree)))
        models = [boxes for boxes in map(dict, known.value) if boxes.keys() >= paths]
    first, *others = map(answer, models or [{}])
    require(
        all(jax.tree.leaves(other) == jax.tree.leaves(first) for other in others),
        "`init` has seen models whose variables differ in type, and `update` cannot tell which "
        "this is. Make a transformation for each model.",
    )
    return first
