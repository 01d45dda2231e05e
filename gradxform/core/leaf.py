"""Rules on one leaf: load the slots, compute, and store the results in the form they came in."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, blaming
from gradxform.base.compiling import is_compiling
from gradxform.base.numerics import cast, is_inexact, working_dtype
from gradxform.base.settings import settings
from gradxform.base.shards import require_whole, split_like, varying_axes
from gradxform.base.trees import is_numeric, is_trained, require_shape, shape_of, structure_of
from gradxform.base.types import Array
from gradxform.core.rule import Rule
from gradxform.jaxpr import (
    can_read,
    has_large_leaves,
    in_passes,
    may_rewrite,
    recomputing,
    with_results_replaced,
)
from gradxform.storage.slots import any_rounded, is_rounded, is_stored_array, load
from gradxform.storage.sparse import SparseRows, dense_only, is_sparse

_STREAMS = 1 << 20  # Apart by this much, each slot of each leaf gets rounding noise of its own.


class Leaf(NamedTuple):
    """One leaf's inputs.

    Attributes:
        g: The incoming update.
        p: The parameter, or `None` if the parameters were left out.
        held: The slots of all the rules, in order, as they are stored.
        index: Its place in the tree, if any slot is rounded.
        keys: A random key for each rule that takes one.
    """

    g: Any
    p: Any
    held: list[Any]
    index: Any
    keys: dict[int, Array]


def step_leaf(
    rules: dict[int, Rule], leaf: Leaf, path: str | None, gate: Any
) -> tuple[Any, list[Any]]:
    """The update and the new slots after `rules`. Where `gate` is false, the slots stay."""
    if not is_trained(leaf.g, leaf.p):
        return leaf.g, leaf.held
    if leaf.p is not None:
        require_shape(leaf.g, leaf.p, "`params`")

    def run() -> tuple[Any, list[Any]]:
        update, new = leaf.g, list[Any]()
        for k, rule in rules.items():
            own = slice(len(new), len(new) + len(rule.slots))
            stream = 0 if leaf.index is None else leaf.index + (own.start + 1) * _STREAMS
            keywords = {"path": path, "key": leaf.keys.get(k)}
            with blaming(rule.name):
                update, stored = _apply(
                    rule, update, leaf.p, leaf.held[own], stream, gate, keywords
                )
            new += stored
        return update, new

    is_large = not is_sparse(leaf.g) and has_large_leaves(leaf.g)
    if not (is_large and is_compiling() and may_rewrite()):
        return run()
    # Inside a stage that rereads, the passes are planned over its whole update.
    has_passes = any(map(is_stored_array, leaf.held)) and not settings().rereading
    return recomputing(functools.partial(in_passes, run) if has_passes else run, leaf.held)


def _apply(
    rule: Rule, g: Any, p: Any, held: list[Any], stream: Any, gate: Any, own: Any
) -> tuple[Any, list[Any]]:
    """One rule's update and new slots."""
    arrays, structure = jax.tree.leaves(held, is_stored_array), structure_of(held, is_stored_array)
    if all(map(is_numeric, arrays)) and not all(map(is_inexact, arrays)) and p is None:
        return g, held  # Only its integer slots show that this parameter is not trained.
    require_fit(rule, g, p, held)
    view = _view(rule, g, p, held)
    if isinstance(view, _Rows):
        g, p = view.rows.values, None if p is None else view.take(p)
    owners = [k for k, value in enumerate(held) for _ in jax.tree.leaves(value, is_stored_array)]
    slots, before = list(rule.slots.values()), list(map(view.take, arrays))

    def stored(k: int, value: Array) -> Any:
        if slots[owners[k]].is_constant:
            return arrays[k]
        noise = None
        if is_rounded(before[k]):
            assert rule.noise is not None
            noise = rule.noise.bits(value.shape, stream + k * _STREAMS, view.ids)
        new = slots[owners[k]].store(value, before[k], noise)
        if view.ids is None:
            new = jax.tree.map(split_like, new, before[k])  # It may be split unlike its parameter.
        if gate is not None:
            new = jax.tree.map(functools.partial(jnp.where, gate), new, before[k])
        return view.put(arrays[k], new)

    def read_back(k: int, value: Array) -> Array:
        if k == 0:
            return value
        arrays[k - 1] = stored(k - 1, value)
        rounded = split_like(cast(load(view.take(arrays[k - 1])), value.dtype), value)
        return _with_slope_of(value, rounded) if is_stored_array(before[k - 1]) else rounded

    compute: Any = functools.partial(rule.compute, **own)
    inputs = (g, p, structure.unflatten(map(load, before)))
    # An update that reads the slots as they are stored lets XLA overwrite the old ones at once.
    is_changed = arrays and (gate is not None or view.ids is not None)
    if (any_rounded(arrays) and can_read()) or (is_changed and may_rewrite()):
        update = with_results_replaced(compute, inputs, read_back)[0]
    else:
        update, *new = jax.tree.leaves(compute(*inputs))
        arrays = [stored(k, value) for k, value in enumerate(new)]
    return view.holding(split_like(update, g) if arrays else update), structure.unflatten(arrays)


@jax.custom_jvp
def _with_slope_of(exact: Array, rounded: Array) -> Array:
    """`rounded`, through which derivatives pass as if it were `exact`."""
    return rounded


_with_slope_of.defjvp(lambda primals, tangents: (_with_slope_of(*primals), tangents[0]))


def require_fit(rule: Rule, g: Any, p: Any, held: list[Any]) -> None:
    """Refuse a gradient that does not go with this state and this parameter."""
    for (name, slot), value in zip(rule.slots.items(), held, strict=True):
        arrays = jax.tree.leaves(value, is_stored_array)
        if not all(is_stored_array(array) or is_inexact(array) for array in arrays):
            raise Refusal(
                f"`state.{name}` holds {jax.tree.map(jnp.result_type, value)}, not floats or int8 "
                "blocks. Use the state that `init` made, or pass it through `convert_state`."
            )
        if callable(slot.start):
            like = jax.ShapeDtypeStruct(shape_of(g), working_dtype(g))
            fitting, found = jax.tree.map(shape_of, (jax.eval_shape(slot.start, like), value))
            if found != fitting:
                raise Refusal(
                    f"the shape is {like.shape}, so `state.{name}` should have shape {fitting}, "
                    f"not {found}. Use the state that `init` made for these parameters."
                )
        else:
            require_shape(g, value.codes if is_stored_array(value) else value, f"`state.{name}`")
    if jnp.iscomplexobj(g) and p is not None and not jnp.iscomplexobj(p):
        raise Refusal("the gradient is complex, but its parameter is real. Pass its real part.")


def _view(rule: Rule, g: Any, p: Any, held: list[Any]) -> "_Whole":
    """The part of the leaf to work on. Only an elementwise rule may see rows or a shard."""
    mirrored = all(shape_of(getattr(value, "codes", value)) == shape_of(g) for value in held)
    if is_sparse(g):
        rows = g.summed()
        if not rule.is_elementwise([g.shape, rows.values.shape], rows.dtype, mirrored):
            raise dense_only()
        return _Rows(rows)
    if varying_axes(g, p):
        # A longer leaf shows whether the rule reads the shape.
        shapes = [g.shape, tuple(2 * size + 1 for size in g.shape)]
        if not rule.is_elementwise(shapes, working_dtype(g), mirrored):
            require_whole(g, p)
    return _Whole()


class _Whole:
    """The part of a leaf that a rule works on: all of it."""

    ids: Array | None = None

    def take(self, held: Any) -> Any:
        return held

    def put(self, held: Any, part: Any) -> Any:
        return part

    def holding(self, update: Array) -> Any:
        return update


class _Rows(_Whole):
    """The rows that a sparse gradient lists."""

    def __init__(self, rows: SparseRows) -> None:
        self.rows, self.ids = rows, rows.ids

    def take(self, held: Any) -> Any:
        if is_stored_array(held) and len(held.scales) != len(held.codes):
            raise Refusal("int8 blocks span this table's rows. Use bfloat16 state for SparseRows.")
        return jax.tree.map(self.rows.take, held)

    def put(self, held: Any, part: Any) -> Any:
        return jax.tree.map(self.rows.put, held, part)

    def holding(self, update: Array) -> Any:
        return self.rows.holding(update)
