"""Finding the copies of the parameter tree in a state.

`init` is run on a stand-in without leaves, and the copies are wherever that turns up.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradxform.base.boxes import bare
from gradxform.base.checks import Refusal
from gradxform.base.numerics import is_inexact
from gradxform.base.shards import spec_of, split_of
from gradxform.base.trees import is_named_tuple, is_numeric, shape_of, structure_of
from gradxform.base.types import Tree
from gradxform.core.counts import is_rounding
from gradxform.storage.blocks import Int8Blocks, as_blocks, decode
from gradxform.storage.slots import is_stored_array, stored_like
from gradxform.tree.lookup import nodes

# The fields of `CountedState` and `CompensationState`, and which of them are copies.
_ADDED_AROUND = {
    ("count", "inner_state"): [False],
    ("count", "residual", "inner_state"): [False, True],
}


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


def _with_additions(outline: Tree, state: Any) -> Tree:
    """`outline`, with what `init` adds only for real arrays, to round them or their slots."""
    fields, outlined = (getattr(x, "_fields", None) for x in (state, outline))
    if isinstance(outline, bool):
        return outline
    if is_rounding(state):
        return type(state)(False)
    if fields != outlined and fields == ("count", "rounding"):
        return type(state)(False, type(state.rounding)(False))
    if fields != outlined and fields in _ADDED_AROUND:
        return type(state)(*_ADDED_AROUND[fields], _with_additions(outline, state.inner_state))
    if isinstance(state, dict) and isinstance(outline, dict):
        return type(outline)({k: _with_additions(x, state.get(k)) for k, x in outline.items()})
    if outlined and not fields and isinstance(state, tuple) and state and is_rounding(state[-1]):
        return _with_additions((outline, ()), state)  # An optimizer that is not a chain.
    if isinstance(state, tuple) and isinstance(outline, tuple) and len(state) == len(outline):
        return getattr(outline, "_make", tuple)(map(_with_additions, outline, state))
    return outline


def _outline(init: Callable[[Tree], Any], state: Any, rest: tuple[Tree, ...]) -> Tree:
    """A prefix of `state`: true at each copy of the parameters, and false at other leaves."""
    errors = []
    for probe in _probes(state, *rest):
        try:
            outline = jax.tree.map(_is_copy, init(probe), is_leaf=_is_copy)
            outline = _with_additions(outline, state)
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


def _for_scales(placement: Any, blocks: Int8Blocks) -> Any:
    """The codes' spec or sharding for their scales, which may be too few to split as finely."""
    if not isinstance(placement, jax.P | jax.NamedSharding):
        return placement
    mesh = getattr(placement, "mesh", None)
    split = split_of(getattr(placement, "spec", placement), blocks.codes.ndim)

    def fits(names: tuple[str, ...], size: int, whole: int) -> bool:
        return size % math.prod(mesh.shape[x] for x in names) == 0 if mesh else size == whole

    axes = zip(split, blocks.scales.shape, blocks.codes.shape, strict=False)
    spec = spec_of(tuple(axis[0] if fits(*axis) else () for axis in axes))
    return placement.update(spec=spec) if isinstance(placement, jax.NamedSharding) else spec


def _map_blocks(f: Callable[..., Any], node: Any, others: Any) -> Any:
    """`f` of the values that int8 blocks stand for. New values are stored in the same way."""
    blocks, rebuild = bare(as_blocks(node)), structure_of(node).unflatten
    if not is_numeric(blocks.codes):  # Such as a tree of specs.
        return rebuild(f(part, *others) for part in blocks)
    is_abstract = isinstance(blocks.codes, jax.ShapeDtypeStruct)
    values = blocks.codes.update(dtype=jax.numpy.float32) if is_abstract else decode(blocks)
    result = f(values, *others)
    if isinstance(result, jax.P | jax.sharding.Sharding):
        return rebuild([result, _for_scales(result, blocks)])
    if not (is_inexact(result) and shape_of(result) == values.shape):
        return result
    if not isinstance(result, jax.ShapeDtypeStruct):
        return rebuild(stored_like(result, blocks))
    shardings = result.sharding, _for_scales(result.sharding, blocks)
    return rebuild(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        for x, sharding in zip(blocks, shardings, strict=True)
    )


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

    Of int8 state, `f` sees the float32 values. New values are rounded to int8 again, and a spec or
    a sharding is given to both codes and scales.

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

    def is_whole(node: Any) -> bool:
        return node is None or _is_hole(node) or is_stored_array(as_blocks(node)) or stops(node)

    def on_leaf(leaf: Any, *others: Any) -> Any:
        if stops(leaf) or not is_whole(leaf):
            return f(leaf, *others)
        return leaf if leaf is None or _is_hole(leaf) else _map_blocks(f, leaf, bare(others))

    def on_part(is_copy: bool, part: Any) -> Any:
        if is_copy:
            return jax.tree.map(on_leaf, part, *rest, is_leaf=is_whole)
        return part if transform_non_params is None else transform_non_params(part)

    return jax.tree.map(on_part, _outline(getattr(initable, "init", initable), state, rest), state)
