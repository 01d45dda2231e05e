"""One walk over the leaves, applying several rules to each.

Neighbouring rules in a chain share a walk, and leaves of one shape share a trace, so tracing
costs one call per leaf however long the chain is.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from gradxform.base.checks import Refusal, blaming
from gradxform.base.compiling import is_compiling, once_per_shape
from gradxform.base.labels import leaf_mask
from gradxform.base.settings import settings
from gradxform.base.trees import Leaves, gradient_point, is_trained, require_shape
from gradxform.base.types import Array, Tree
from gradxform.core.passes import Pass
from gradxform.jaxpr import current_trace as get_opaque_trace_state
from gradxform.jaxpr import has_large_leaves, recomputing
from gradxform.storage.blocks import in_isolation
from gradxform.storage.packing import Packing
from gradxform.storage.slots import is_rounded, is_stored_array
from gradxform.storage.sparse import is_sparse

_Row: TypeAlias = tuple[Any, list[Any]]


class Plan(NamedTuple):
    """The passes of one update, and a function that gives the next state once they have run."""

    passes: list[Pass]
    next_state: Callable[[], Any]

    @classmethod
    def joined(cls, plans: Sequence["Plan"]) -> "Plan":
        """The plans in order, with the tuple of their states."""
        passes = [one for plan in plans for one in plan.passes]
        return cls(passes, lambda: tuple(plan.next_state() for plan in plans))


@dataclasses.dataclass(frozen=True)
class Leafwise:
    """An `update` that treats each leaf on its own, given as a function from state to plan."""

    plan: Callable[[Any], Plan]
    takes_sparse_rows = True  # Each rule is asked in turn.

    def __call__(self, updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        plan = self.plan(state)
        return walk(plan.passes, updates, params), plan.next_state()


class Gate(NamedTuple):
    """A traced condition under which slots change, and the new slots that have obeyed it, by id."""

    is_open: Array
    obeyed: dict[int, Any]


_gate = contextvars.ContextVar[Gate | None]("gate", default=None)


@contextlib.contextmanager
def gated(is_open: Array | None) -> Iterator[dict[int, Any]]:
    """Inside, rules change their slots only if `is_open`, which takes no copy of them.

    It yields the gate's `obeyed`. `None` removes any gate.
    """
    outer, obeyed = _gate.get(), dict[int, Any]()
    if is_open is not None and outer is not None:
        is_open &= outer.is_open
    token = _gate.set(None if is_open is None else Gate(is_open, obeyed))
    try:
        yield obeyed
    finally:
        _gate.reset(token)


_in_place_trace = contextvars.ContextVar[Any]("in_place_trace", default=None)


def in_place(update: Callable[..., tuple[Tree, Any]]) -> Callable[..., tuple[Tree, Any]]:
    """Spare the temporaries of an `update` that sums over, or reuses, the results of a walk.

    Of several in one trace, the outermost does the work, since it sees where the updates come from.
    """

    @functools.wraps(update)
    def call(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        is_outermost = get_opaque_trace_state() != _in_place_trace.get()
        if not (is_compiling() and is_outermost and has_large_leaves(updates)):
            return update(updates, state, params, **extra)
        gate, have_obeyed = _gate.get(), list[bool]()
        obeyed = gate.obeyed if gate else {}

        def traced() -> tuple[Tree, Any]:
            token = _in_place_trace.set(get_opaque_trace_state())
            try:
                steps, new = update(updates, state, params, **extra)
            finally:
                _in_place_trace.reset(token)
            have_obeyed.extend(obeyed.pop(id(x), None) is not None for x in jax.tree.leaves(new))
            return steps, new

        steps, new = recomputing(traced, state)
        obeyed.update((id(x), x) for x in itertools.compress(jax.tree.leaves(new), have_obeyed))
        return steps, new

    call.is_in_place = True  # type: ignore[attr-defined]
    return call


def walk(passes: list[Pass], updates: Tree, params: Tree) -> Tree:
    """Run `passes` on every leaf of `updates`."""
    if not any(one.measure for one in passes[1:]):
        return _walks(passes, updates, params)

    @in_place
    def update(updates: Tree, _: Any, params: Tree) -> tuple[Tree, Any]:
        return _walks(passes, updates, params), [list(one.values.values()) for one in passes]

    updates, new = update(updates, [list(one.values.values()) for one in passes], params)
    for one, values in zip(passes, new, strict=True):
        one.values = dict(zip(one.values, values, strict=True))
    return updates


def _walks(passes: list[Pass], updates: Tree, params: Tree) -> Tree:
    """One walk up to each pass that has to measure the whole tree first."""
    starts = [k for k, one in enumerate(passes) if k == 0 or one.measure]
    for start, end in itertools.pairwise([*starts, len(passes)]):
        if measure := passes[start].measure:
            with blaming(passes[start].name):
                passes[start].scalars = measure(updates, params)
        updates = (_packed_walk if settings().packs else _walk)(passes[start:end], updates, params)
    return updates


def _packed_walk(passes: list[Pass], updates: Tree, params: Tree) -> Tree:
    params = gradient_point(params)
    packing = Packing(updates if params is None else params)
    for is_packed, group in itertools.groupby(passes, packing.suits):
        run = list(group)
        # Without slots there is nothing to gain: XLA fuses such rules into their neighbours.
        if is_packed and any(one.slots for one in run):
            packed = None if params is None else packing.pack(params)
            updates = packing.unpack(_walk(run, packing.pack(updates), packed))
        else:
            updates = _walk(run, updates, params)
    return updates


def _walk(passes: list[Pass], updates: Tree, params: Tree) -> Tree:
    leaves, gate = Leaves(updates), _gate.get()
    points = leaves.align_params(params)
    aligned = []
    for one in passes:
        with blaming(one.name):
            aligned += [
                leaves.align_state(tree, f"`state.{key}`") for key, tree in one.values.items()
            ]
    columns = [column for column, _ in aligned]
    needs_noise = any(map(is_rounded, jax.tree.leaves(columns, is_stored_array)))
    masks = [leaf_mask(one.mask, updates, params) for one in passes]

    def step(chosen: tuple[bool, ...], *leaf: Any) -> _Row:
        return _step(list(itertools.compress(passes, chosen)), gate and gate.is_open, *leaf)

    step = once_per_shape(step, static_argnums=0)

    rows = []
    for index, (g, p, *held) in enumerate(zip(leaves.values, points, *columns, strict=True)):
        try:
            stream = index if needs_noise else None
            chosen = tuple(mask is None or mask[index] for mask in masks)
            update, new = (g, held) if g is None else step(chosen, g, p, stream, held)
            rows.append([update, *new])
        except Refusal as refusal:
            raise refusal.at(leaves.label(index)) from None
    if gate:
        gate.obeyed.update((id(x), x) for x in jax.tree.leaves([row[1:] for row in rows]))

    structures = [leaves.structure, *(structure for _, structure in aligned)]
    trees = (each.unflatten(row[k] for row in rows) for k, each in enumerate(structures))
    updates = next(trees)
    for one in passes:
        one.values = {key: next(trees) for key in one.values}
    return updates


def _step(passes: list[Pass], gate: Any, g: Any, p: Any, stream: Any, held: list[Any]) -> _Row:
    """One leaf's update and new slots."""
    if not is_trained(g, p):
        return g, held
    if p is not None:
        require_shape(g, p, "`params`")

    def run_all(known: list[Any]) -> _Row:
        new: list[Any] = []
        update = g
        for one in passes:
            own = slice(len(new), len(new) + len(one.slots))
            with blaming(one.name):
                noise = 0 if stream is None else stream + (own.start << 20)
                update, stored = one.run(update, p, held[own], known[own], noise, gate)
            new += stored
        return update, new

    unknown = [None] * len(held)
    if not is_compiling() or is_sparse(g) or not has_large_leaves(g):
        return run_all(unknown)
    known = [
        in_isolation(lambda k=k: run_all(unknown)[1][k], value) if is_stored_array(value) else None  # type: ignore[misc]
        for k, value in enumerate(held)
    ]
    return recomputing(lambda: run_all(known), held)
