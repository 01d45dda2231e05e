"""Finding the copies of the parameter tree in a state.

`init` is run on a stand-in without leaves, and the copies are wherever that turns up.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradxform.base.checks import Refusal
from gradxform.base.trees import is_named_tuple, shape_of, structure_of
from gradxform.base.types import Tree
from gradxform.core.counts import with_rounding_of
from gradxform.tree.lookup import nodes


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StandIn:
    """Takes the place of a part of the parameters, `depth` levels below their root."""

    depth: int


def _is_stand_in(node: Any) -> bool:
    return isinstance(node, _StandIn)


def _is_hole(node: Any) -> bool:
    """Whether a mask has left this part of the parameters out."""
    return is_named_tuple(node) and type(node).__name__ == "MaskedNode"


def _is_copy(node: Any) -> bool:
    found = jax.tree.leaves_with_path(node, _is_stand_in)
    return any(_is_stand_in(leaf) and leaf.depth == len(path) for path, leaf in found)


def _probes(*trees: Tree) -> Iterator[Tree]:
    """One stand-in for all parameters; then, as masks need their structure, guesses at that."""
    yield _StandIn(0)
    seen = set()
    for tree in trees:
        for _, node in nodes(tree):
            if (structure := structure_of(node, _is_hole)) not in seen:
                seen.add(structure)
                yield jax.tree.map_with_path(
                    lambda at, _: _StandIn(len(at)), node, is_leaf=_is_hole
                )


def _outline(init: Callable[[Tree], Any], state: Any, rest: tuple[Tree, ...]) -> Tree:
    """A prefix of `state`: true at each copy of the parameters, and false at other leaves."""
    errors = []
    for probe in _probes(state, *rest):
        try:
            outline = jax.tree.map(_is_copy, init(probe), is_leaf=_is_copy)
            outline = with_rounding_of(state, outline, False)
            structure_of(outline).flatten_up_to(state)
            return outline
        except Exception as error:  # A mask function may fail in any way on a wrong guess.
            errors.append(error)
    if not any(shape_of(leaf) for leaf in jax.tree.leaves(state)):
        return jax.tree.map(lambda _: False, state)  # Only counts: there was nothing to guess from.
    raise Refusal(
        "cannot tell which parts of `state` mirror the parameters. Check that it comes from this "
        "transformation, and that `init` builds it with `jax.tree.map`.",
        ("map_params",),
    ) from errors[0]


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Any,
    /,
    *rest: Tree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Map `f` over each copy of the parameter tree in `state`, for example to give it shardings.

    Args:
        initable: The transformation that made `state`, or its `init`.
        f: Called with a leaf of a copy, and that parameter's leaf in each of `rest`.
        state: The state to map over.
        *rest: Trees of the parameters' structure.
        transform_non_params: Applied to the other leaves, such as step counts.
        is_leaf: As in `jax.tree.map`. What a mask left out is skipped unless this accepts it.
    """

    def stops(node: Any) -> bool:
        return is_leaf is not None and is_leaf(node)

    def on_leaf(leaf: Any, *others: Any) -> Any:
        return leaf if _is_hole(leaf) and not stops(leaf) else f(leaf, *others)

    def on_part(is_copy: bool, part: Any) -> Any:
        if is_copy:
            return jax.tree.map(on_leaf, part, *rest, is_leaf=lambda x: _is_hole(x) or stops(x))
        return part if transform_non_params is None else transform_non_params(part)

    return jax.tree.map(on_part, _outline(getattr(initable, "init", initable), state, rest), state)
