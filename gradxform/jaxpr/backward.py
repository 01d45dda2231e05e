"""Running an update inside the backward `scan`, so that no stacked gradient is ever stored.

The loop carries the arrays that the update replaces, and overwrites one layer of them at a time.
`backward_plan.py` decides what goes into it. The operations are those of the plain trace.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.types import Tree
from gradxform.jaxpr.backward_plan import Backward, Plan, StepGraph, Update
from gradxform.jaxpr.barriers import stored
from gradxform.jaxpr.dataflow import Operation, Value
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.layers import LayerAxes, combined, layer_axes, on_layer, put_layer, take_layer
from gradxform.jaxpr.primitives import scan_counts


def update_in_backward(backward: Backward, update: Update, old: Tree) -> tuple[Tree, Tree]:
    """`update(old, *backward(old))`, with as much as is exact done a layer at a time.

    `backward` returns the gradients and anything else. `update` returns the successor of `old`,
    and anything else. All of these are trees of arrays.
    """
    graph = StepGraph(backward, update, old)
    plan, whole, written = Plan(graph), dict(graph.given), dict[Value, Any]()
    # A forward pass that casts or transposes the same stack should do that by layers too.
    shared = {x for scan in plan.rounds for x in _stacked_inputs(scan)}
    for now in range(max(plan.round.values(), default=0) + 1):
        for operation in graph.operations:
            if plan.round[operation] != now or operation in plan.inside or operation in plan.rounds:
                continue
            if operation in graph.scans and shared.intersection(_stacked_inputs(operation)):
                _Loop(plan, operation, now, whole).run()
            else:
                operation.run(whole)
        for scan, rounds in plan.rounds.items():
            if now in rounds:
                written |= _Loop(plan, scan, now, whole).run()
    pairs = zip(graph.results, graph.replaced, strict=True)
    return graph.structure.unflatten(written[x] if x in written else whole[new] for new, x in pairs)


def backward_passes(backward: Backward, update: Update, old: Tree) -> Tree:
    """For each gradient, how often `update_in_backward` computes its layers, or why it does not."""
    graph = StepGraph(backward, update, old)
    plan = Plan(graph)
    answers = (plan.passes(x) or plan.obstacle(x) for x in graph.gradients)
    return jax.tree.unflatten(jax.tree.structure(graph.found[0]), answers)


def _stacked_inputs(scan: Operation) -> list[Value]:
    return scan.inputs[sum(scan_counts(scan.eqn)) :]


def _beside(array: Any, value: Value) -> Any:
    """`array` in the memory that `value` is in. Restored state may not be on the host yet."""
    space = value.aval.memory_space
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


class _Loop:
    """One run of a `scan`, with the work that the plan gives it in this round.

    Attributes:
        work: The operations that run after each layer's own.
        sums: Those of them that reduce over the layers.
        kept: The results of the `scan` itself that are needed whole.
        writes: For each array to overwrite, its successor. Only the last run has any.
    """

    def __init__(self, plan: Plan, scan: Operation, now: int, whole: dict[Value, Any]) -> None:
        self.plan, self.scan, self.whole = plan, scan, whole
        self.count: int = scan.eqn.params["length"]
        self.consts, self.carried = scan_counts(scan.eqn)
        own = [x for x, (its, _) in plan.inside.items() if its is scan and plan.round[x] <= now]
        self.work = [x for x in own if plan.inside[x][1][-1] is not None or plan.round[x] == now]
        self.sums = [x for x in self.work if plan.inside[x][1][-1] is None]
        self.is_first = now == plan.round[scan]
        stacked = scan.outputs[self.carried :] if self.is_first else []
        self.kept = [x for x in stacked if x not in plan.layered]
        self.writes: dict[Value, Value] = {}
        if scan in plan.rounds and now == max(plan.rounds[scan]):
            for new, old in zip(plan.graph.results, plan.graph.replaced, strict=True):
                if old and new in plan.layered and plan.layered[new].scan is scan:
                    self.writes[old] = new
        self.readers = collections.defaultdict(list)
        for operation in plan.graph.operations:
            for value in operation.inputs:
                self.readers[value].append(operation)

    def run(self) -> dict[Value, Any]:
        """Add its whole results to `whole`, and return the overwritten arrays by their old."""
        scan, whole, options = self.scan, self.whole, self.scan.eqn.params
        start = [whole[x] for x in scan.inputs[self.consts : self.consts + self.carried]]
        first = jnp.int32(self.count - 1 if options["reverse"] else 0)
        (_, carry, buffers), (kept, parts) = jax.lax.scan(
            lambda carry, _: _Layer(self, *carry).run(),
            (first, start, [_beside(whole[old], new) for old, new in self.writes.items()]),
            **{key: options[key] for key in ("length", "reverse", "unroll")},
        )
        if self.is_first:
            whole.update(
                zip([*scan.outputs[: self.carried], *self.kept], carry + kept, strict=True)
            )
        for operation, each in zip(self.sums, parts, strict=True):
            whole[operation.outputs[0]] = combined(operation.eqn, each)
        return dict(zip(self.writes, buffers, strict=True))

    def feeds_only_its_successor(self, old: Value) -> bool:
        """Whether all that depends on `old` does so through the value that overwrites it."""
        ends = set(self.writes.values()) | {x.outputs[0] for x in self.sums}
        waiting, seen = [old], {self.writes[old]}
        while waiting:
            for reader in self.readers[waiting.pop()]:
                fresh = set(reader.outputs) - seen
                if reader is self.scan or fresh & ends:
                    return False
                waiting += fresh
                seen |= fresh
        return True


class _Layer:
    """One iteration of a `_Loop`."""

    def __init__(self, loop: _Loop, index: Any, carry: list[Any], buffers: list[Any]) -> None:
        self.loop, self.index, self.carry = loop, index, carry
        self.old = dict(zip(loop.writes, buffers, strict=True))
        self.buffers = dict(self.old)
        self.values: dict[tuple[Value, int | None], Any] = {}

    def run(self) -> Any:
        """The next carry of the loop, and what it stacks."""
        loop, scan = self.loop, self.loop.scan
        consts = [loop.whole[x] for x in scan.inputs[: loop.consts]]
        rows = [jax.lax.squeeze(self._read(x, 0), [0]) for x in _stacked_inputs(scan)]
        results = evaluate(scan.eqn.params["jaxpr"], [*consts, *self.carry, *rows])
        stacked = dict(zip(scan.outputs[loop.carried :], results[loop.carried :], strict=True))
        for value, row in stacked.items():
            if value in loop.plan.layered:
                self._set(value, 0, jax.lax.expand_dims(row, [0]))
        for operation in loop.work:
            self._run(operation, loop.plan.inside[operation][1])
        index = self.index + (-1 if scan.eqn.params["reverse"] else 1)
        parts = [self.values[x.outputs[0], None] for x in loop.sums]
        carry = index, results[: loop.carried], list(self.buffers.values())
        return carry, ([stacked[x] for x in loop.kept], parts)

    def _run(self, operation: Operation, axes: LayerAxes) -> None:
        operands = list(map(self._read, operation.inputs, axes))
        results = on_layer(operation.eqn, operands, axes, self.index, self.loop.count)
        for each in zip(operation.outputs, axes[len(operands) :], results, strict=True):
            self._set(*each)

    def _set(self, value: Value, axis: Any, layer: Any) -> None:
        self.values[value, axis], at = layer, (axis, self.index, self.loop.count)
        for old in [old for old, new in self.loop.writes.items() if new is value]:
            self.buffers[old] = put_layer(self.buffers[old], layer, *at)
            if self.loop.readers[value]:
                # Worked out again from the old layer, it would make XLA copy the whole array.
                self.buffers[old] = jax.lax.optimization_barrier(self.buffers[old])
                self.values[value, axis] = take_layer(self.buffers[old], *at)

    def _read(self, value: Value, axis: int | None) -> Any:
        """This layer of a value along `axis`, or with `None` all of it."""
        loop, maker = self.loop, value.operation
        if axis is None:
            return loop.whole[value]
        if (value, axis) in self.values:
            return self.values[value, axis]
        # What does not depend on the gradient, such as decoded state, is not made whole either.
        if maker and maker not in loop.plan.inside:
            place = len(maker.inputs) + maker.outputs.index(value)
            if axes := layer_axes(maker.eqn, place, axis, loop.count):
                self._run(maker, axes)
                return self.values[value, axis]
        self.values[value, axis] = self._take(value, axis)
        return self.values[value, axis]

    def _take(self, value: Value, axis: int) -> Any:
        loop, at = self.loop, (axis, self.index, self.loop.count)
        new, space = loop.writes.get(value), value.aval.memory_space
        if new is None or (loop.plan.layered[new].axis, new.aval.memory_space) != (axis, space):
            return take_layer(loop.whole[value], *at)
        take = functools.partial(take_layer, self.old[value], *at)
        if space == jax.memory.Space.Host or loop.feeds_only_its_successor(value):
            return take()
        return stored(take, self.index)  # Or XLA would copy the whole array for the other readers.
