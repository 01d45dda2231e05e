"""Rewriting an update to compute some values twice, so that XLA need not store them.

On CPU, XLA stores whatever both a sum and another loop read, and any quotient or root that two
loops read. LAMB measures Adam's step and then resizes it; `schedule_free` adds one step to two
arrays. So each such reader is given its own copy of the arithmetic that leads up to it. XLA also
copies an old slot that another loop reads, unless the new slot has to wait for that loop.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.numerics import widen
from gradxform.base.settings import settings
from gradxform.base.squares import squares_of
from gradxform.base.types import Array, Tree
from gradxform.jaxpr.availability import may_rewrite
from gradxform.jaxpr.barriers import computed_after, in_place_of, readable_twice, unmerged
from gradxform.jaxpr.dataflow import (
    Dataflow,
    Fusion,
    Operation,
    Value,
    fusion_of,
    is_reduction,
    is_sum_of_squares,
)
from gradxform.jaxpr.primitives import Trait, names_with
from gradxform.jaxpr.unstable import bind

_IN_LOOPS = names_with(Trait.FUSES_INTO_LOOP)
_IN_SUMS = names_with(Trait.FUSES_INTO_SUM)
_COSTLY = names_with(Trait.COSTLY)

# Whether a quotient is stored even if the operations that read it are all in one loop.
_STORES_REREAD_QUOTIENTS = jax.__version_info__ < (0, 12)


class _Loops:
    """The loops that XLA should make of an update, each under the value that it writes.

    Attributes:
        sums: The terms of each large sum that needs its own copy of their arithmetic.
        slots: The loop that writes each new slot.
        stored: Values that are in memory anyway, and so are read, not recomputed.
        awaited: For a new slot, the results that read the old one and so must come first.
        sharing: The slots whose loops share a costly operation with another loop.
        unrelated: The new slots that are not made from the old ones, which other loops read.
        rereads_quotients: Whether some loop reads a quotient twice, which would store it.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.sums: dict[Value, list[Fusion]] = {}
        self.slots: dict[Value, Fusion] = {}
        self.stored: set[Value] = set()
        self.awaited: dict[Value, list[Value]] = {}
        self._flow, self._readers = flow, collections.defaultdict[Value, list[Value]](list)
        state = set(flow.state)
        for operation in flow.operations:
            if is_reduction(operation):
                self._add_sum(operation)
            elif not operation.primitives <= _IN_LOOPS:
                self.stored.update(operation.inputs)
            elif state.intersection(operation.outputs[:1]):
                self._add_slot(operation.outputs[0])
        # A sum of stored arrays needs no copy, unless it would share their squares with another.
        terms = collections.Counter(loop.result for each in self.sums.values() for loop in each)
        self.sums = {
            total: parts
            for total, parts in self.sums.items()
            if any(loop.operations or terms[loop.result] > 1 for loop in parts)
        }
        for slot in self.slots.keys() - self.stored:
            self._await_readers(slot)
        updates = [fusion_of(value, _IN_LOOPS, self.stored) for value in flow.updates]
        loops = [*self.slots.values(), *updates]
        uses = collections.Counter(operation for loop in loops for operation in loop.operations)
        shared = {each for each, count in uses.items() if count > 1 and each.primitives & _COSTLY}
        self.sharing = {v for v, loop in self.slots.items() if shared.intersection(loop.operations)}
        # Left to the outermost rewrite, which could not see through what an inner one added.
        read = {x for loop in loops for x in loop.sources if not settings().rereading}
        self.unrelated = {
            slot
            for slot, old in flow.replaced.items()
            if slot in self.slots.keys() - self.stored and old in read and old.aval == slot.aval
        }
        self.rereads_quotients = _STORES_REREAD_QUOTIENTS and any(map(_rereads_quotient, loops))

    def _add_sum(self, operation: Operation) -> None:
        total, parts = operation.outputs[0], list(map(self._summand, operation.inputs))
        if operation.eqn.primitive.name == "reduce_sum":
            parts = self._leaf_by_leaf(*parts)
        self.sums[total] = parts
        for loop in parts:
            self.stored.update(loop.sources)
            self._note_reader(total, loop)

    def _summand(self, value: Value) -> Fusion:
        return fusion_of(value, _IN_SUMS, self.stored)

    def _leaf_by_leaf(self, loop: Fusion) -> list[Fusion]:
        """Separate the terms that share no array: XLA fuses only so much into one sum."""
        if loop.operations and loop.operations[-1].primitives == {"add"}:
            a, b = map(self._summand, loop.operations[-1].inputs)
            if a.result.aval == b.result.aval and _arrays(a).isdisjoint(_arrays(b)):
                return self._leaf_by_leaf(a) + self._leaf_by_leaf(b)
        return [loop]

    def _add_slot(self, slot: Value) -> None:
        loop = fusion_of(slot, _IN_LOOPS, self.stored)
        if not loop.operations:
            return
        self.slots[slot] = loop
        # A slot that does not read old state is written last. Its readers recompute its value.
        if self._flow.old.intersection(loop.sources):
            self.stored.add(slot)
            self._await_readers(slot)
            self._note_reader(slot, loop)

    def _note_reader(self, reader: Value, loop: Fusion) -> None:
        for source in self._flow.old.intersection(loop.sources):
            self._readers[source].append(reader)

    def _await_readers(self, slot: Value) -> None:
        readers = self._readers[self._flow.replaced.get(slot, slot)]
        if others := [each for each in readers if each not in self.slots[slot].sources]:
            self.awaited[slot] = others


def _arrays(loop: Fusion) -> frozenset[Value]:
    return frozenset(source for source in loop.sources if source.is_large)


def _is_quotient(operation: Operation) -> bool:
    return operation.primitives == {"div"} and operation.outputs[0].is_large


def _rereads_quotient(loop: Fusion) -> bool:
    reads = collections.Counter(value for each in loop.operations for value in {*each.inputs})
    return any(reads[each.outputs[0]] > 1 for each in filter(_is_quotient, loop.operations))


def _run(operation: Operation, values: dict[Value, Any]) -> None:
    operation.run(values)
    if _STORES_REREAD_QUOTIENTS and _is_quotient(operation):
        values[operation.outputs[0]] = readable_twice(values[operation.outputs[0]])


def _run_in_sum(operation: Operation, values: dict[Value, Any]) -> None:
    if operation.eqn.primitive.name == "clamp":
        # XLA fuses a minimum and a maximum into a sum, but not a clamp.
        low, x, high = (values[value] for value in operation.inputs)
        values[operation.outputs[0]] = x.clip(low, high)
    else:
        operation.run(values)


def _evaluate(loop: Fusion, sources: list[Any], run: Callable[..., None]) -> Array:
    values = dict(zip(loop.sources, sources, strict=True))
    for operation in loop.operations:
        run(operation, values)
    return values[loop.result]


class _Rerun:
    """Runs an update from its graph, with barriers that make XLA form the planned loops."""

    def __init__(self, flow: Dataflow, loops: _Loops) -> None:
        self.flow, self.loops, self.values = flow, loops, dict(flow.given)
        self.copies = collections.Counter[frozenset[Value]]()

    def results(self) -> tuple[Tree, Any]:
        loops, values = self.loops, self.values
        changed = loops.sharing | loops.awaited.keys()
        for operation in self.flow.operations:
            result: Any = next(iter(operation.outputs), None)
            if result in loops.sums:
                values[result] = self._sum(operation)
            elif result in changed and result in loops.stored:
                values[result] = self._slot(result)
            else:
                _run(operation, values)
        last = changed - loops.stored
        state = [self._slot(value) if value in last else values[value] for value in self.flow.state]
        for k, slot in enumerate(self.flow.state):
            if slot in loops.unrelated:
                state[k] = in_place_of(values[self.flow.replaced[slot]], state[k])
        return self.flow.structure.unflatten([*map(values.get, self.flow.updates), *state])

    def _own_sources(self, loop: Fusion, barrier: Callable[[Any], Any]) -> Callable[[], list[Any]]:
        """A loop's inputs behind barriers, so that XLA cannot merge it with its original."""
        # Each further copy gets one more barrier, or the copies would merge with each other.
        self.copies[_arrays(loop)] += 1
        number = self.copies[_arrays(loop)]

        def sources() -> list[Any]:
            values = [self.values[source] for source in loop.sources]
            for _ in range(number):
                values = barrier(values)
            return values

        return sources

    def _sum(self, operation: Operation) -> Array:
        (total,) = operation.outputs

        def part(loop: Fusion) -> Array:
            sources = self._own_sources(loop, jax.lax.optimization_barrier)

            def terms() -> Array:
                return _evaluate(loop, sources(), _run_in_sum)

            if not is_sum_of_squares(operation.eqn):
                return bind(operation.eqn, [terms()])[0]
            axes = tuple(axis for axis, size in enumerate(total.aval.shape[1:]) if size == 1)
            return squares_of([self.values[loop.result]], lambda: [widen(terms())], axes)

        return jax.lax.platform_dependent(
            cpu=lambda: functools.reduce(jnp.add, map(part, self.loops.sums[total])),
            default=lambda: bind(operation.eqn, [self.values[x] for x in operation.inputs])[0],
        )

    def _slot(self, slot: Value) -> Array:
        loop = self.loops.slots[slot]
        sources = [self.values[source] for source in loop.sources]
        large = [k for k, source in enumerate(loop.sources) if source.is_large]
        if slot in self.loops.sharing:
            own = self._own_sources(loop, unmerged)()
            # A barrier gives constants a derivative, which JAX 0.10 refuses for a clamp's bounds.
            sources = [own[k] if k in large else x for k, x in enumerate(sources)]
        if earlier := [self.values[reader] for reader in self.loops.awaited.get(slot, [])]:
            sources = [
                computed_after(earlier, x) if k in large[:1] else x for k, x in enumerate(sources)
            ]
        return _evaluate(loop, sources, _run)


def recomputing(function: Callable[[], tuple[Tree, Any]], old: Any) -> tuple[Tree, Any]:
    """`function()`, which returns updates and the state that will take the place of `old`.

    The numbers are the same, but a donated step needs fewer temporaries on CPU.
    """
    if not may_rewrite():
        return function()
    flow = Dataflow(function, old)
    loops = _Loops(flow)
    if loops.sums or loops.sharing or loops.awaited or loops.unrelated or loops.rereads_quotients:
        return _Rerun(flow, loops).results()
    return flow.as_traced()
