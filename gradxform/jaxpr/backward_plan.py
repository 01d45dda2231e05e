"""Which operations on a gradient can move into the backward `scan` that stacks it, layer by layer.

The plan follows each stacked result of a `scan` forward. If some operation needs it whole, it stays
as it is. A sum over layers is known only once the loop ends, so what reads one runs the loop again.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gradxform.base.types import Tree
from gradxform.jaxpr.availability import require_reading, without_rewrites
from gradxform.jaxpr.dataflow import Operation, Value, is_sum_of_squares
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.layers import LayerAxes, layer_axes
from gradxform.jaxpr.primitives import Trait, called_jaxpr, has_trait, scan_counts
from gradxform.jaxpr.unstable import context_of, has_side_effects, inner_jaxprs

Backward = Callable[[Tree], tuple[Tree, Tree]]
Update = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


class StepGraph:
    """The traces of `grads, rest = backward(old)` and `new, rest = update(old, grads, rest)`.

    Attributes:
        given: The leaves of `old`, the arrays that the traces close over, and their literals.
        operations: Those that matter to the results, in order, with inner calls opened up.
        scans: Those of `backward` that are a `scan`.
        gradients: The leaves of `grads`.
        results: The leaves of `(new, rest)`.
        replaced: For each of those, the leaf of `old` whose buffer it can take, or `None`.
    """

    def __init__(self, backward: Backward, update: Update, old: Tree) -> None:
        require_reading("to work inside the backward pass")
        self.given: dict[Value, Any] = {}
        self.operations: list[Operation] = []
        before = list(map(self._give, jax.tree.leaves(old)))
        first, self.found = jax.make_jaxpr(backward, return_shape=True)(old)
        middle = evaluate(first, before, self._record, self._give)
        self.scans = [each for each in self.operations if each.eqn.primitive.name == "scan"]
        self.gradients = middle[: len(jax.tree.leaves(self.found[0]))]
        structure: Any = jax.tree.structure((old, *self.found))

        def of_leaves(*leaves: Any) -> Any:
            return update(*structure.unflatten(leaves))

        with without_rewrites():  # They tie the layers and the leaves to each other.
            types = [*first.in_avals, *first.out_avals]
            second, shapes = jax.make_jaxpr(of_leaves, return_shape=True)(*types)
        self.results = evaluate(second, before + middle, self._record_update, self._give)
        self.structure: Any = jax.tree.structure(shapes)
        self.replaced: list[Value | None] = [None] * len(self.results)
        if len(jax.tree.leaves(shapes[0])) == len(before):
            for k, (was, new) in enumerate(zip(before, self.results, strict=False)):
                self.replaced[k] = was if _kind(was) == _kind(new) else None
        self._prune()

    def _give(self, x: Any) -> Value:
        value = Value(jax.typeof(x))
        self.given[value] = x
        return value

    def _record(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name == "jit" and _only_groups(eqn):
            return evaluate(called_jaxpr(eqn), inputs, self._record, self._give)
        operation = Operation(eqn, inputs, [], frozenset())
        operation.outputs = [Value(var.aval, operation) for var in eqn.outvars]
        self.operations.append(operation)
        return operation.outputs

    def _record_update(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        def opened(program: Any, operands: list[Value]) -> list[Value]:
            return evaluate(program, operands, self._record_update, self._give)

        if eqn.primitive.name == "optimization_barrier":
            return inputs
        if has_trait(eqn, Trait.CALLS) and _only_groups(eqn):
            return opened(called_jaxpr(eqn), inputs)
        if not eqn.params.get("branches_platforms") or has_side_effects(eqn):
            return self._record(eqn, inputs)
        # The platform is a constant to the compiler, which keeps only the branch that it selects.
        options = zip(*(opened(each, inputs[1:]) for each in eqn.params["branches"]), strict=True)
        rows = [[inputs[0], *each] for each in options]
        select = jax.make_jaxpr(jax.lax.select_n)
        with context_of(eqn):
            return [opened(select(*(x.aval for x in row)), row)[0] for row in rows]

    def _prune(self) -> None:
        self.live, kept = set(self.results), []
        for operation in reversed(self.operations):
            if has_side_effects(operation.eqn) or self.live.intersection(operation.outputs):
                self.live.update(operation.inputs)
                kept.append(operation)
        self.operations = kept[::-1]


def _kind(value: Value) -> tuple[Any, ...]:
    aval = value.aval
    return aval.shape, aval.dtype, aval.sharding.spec, aval.manual_axis_type


def _only_groups(eqn: Any) -> bool:
    """Whether a call can be replaced by the operations in it."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    is_placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return not (is_placed or is_sum_of_squares(eqn))


class Layered(NamedTuple):
    """A value that exists only a layer at a time, and the stacked results that it comes from."""

    scan: Operation
    axis: int
    sources: frozenset[Value]


class Plan:
    """Where each operation of a `StepGraph` runs.

    Attributes:
        layered: The values that are never whole.
        inside: The operations on those, each with its `scan` and its axes.
        obstacles: For a stacked result that stays whole, why.
        round: For each operation, how many loops must run, one after another, before it can.
        rounds: For each `scan` that takes on work, the rounds in which it runs.
    """

    def __init__(self, graph: StepGraph) -> None:
        self.graph = graph
        self.obstacles: dict[Value, str] = {}
        count = -1
        while count != len(self.obstacles):
            count = len(self.obstacles)
            self._follow()
        self._schedule()

    def _follow(self) -> None:
        self.layered: dict[Value, Layered] = {}
        self.inside: dict[Operation, tuple[Operation, LayerAxes]] = {}
        graph, scans = self.graph, set(self.graph.scans)
        for operation in graph.operations:
            self._place(operation)
            if operation in scans:
                for value in operation.outputs[scan_counts(operation.eqn)[1] :]:
                    if has_side_effects(operation.eqn):
                        self.obstacles[value] = "its `scan` has side effects"
                    elif operation.eqn.params["length"] < 2:
                        self.obstacles[value] = "its `scan` has only one layer"
                    elif value not in self.obstacles and value in graph.live:
                        self.layered[value] = Layered(operation, 0, frozenset({value}))
        for value, old in zip(graph.results, graph.replaced, strict=True):
            if old is None:
                self._keep_whole([value], "the step returns it, or state of another type")
        wanted = {x for g in graph.gradients if g in self.layered for x in self.layered[g].sources}
        others = [x for x, each in self.layered.items() if x in each.sources - wanted]
        self._keep_whole(others, "")

    def _place(self, operation: Operation) -> None:
        found = {k: self.layered[x] for k, x in enumerate(operation.inputs) if x in self.layered}
        if not found:
            return
        place, (scan, axis, _) = next(iter(found.items()))
        axes = layer_axes(operation.eqn, place, axis, scan.eqn.params["length"])
        if any(each.scan is not scan for each in found.values()):
            self._keep_whole(operation.inputs, "its gradient meets that of another `scan`")
        elif axes is None or any(axes[k] != each.axis for k, each in found.items()):
            name = operation.eqn.primitive.name
            self._keep_whole(operation.inputs, f"a `{name}` needs all its layers at once")
        else:
            self.inside[operation] = scan, axes
            sources = frozenset[Value]().union(*(each.sources for each in found.values()))
            for value, own in zip(operation.outputs, axes[len(operation.inputs) :], strict=True):
                if own is not None:
                    self.layered[value] = Layered(scan, own, sources)

    def _keep_whole(self, values: list[Value], reason: str) -> None:
        for value in values:
            for source in self.layered[value].sources if value in self.layered else ():
                self.obstacles.setdefault(source, reason)

    def _schedule(self) -> None:
        self.round: dict[Operation, int] = {}
        rounds = {each.scan: set[int]() for each in self.layered.values()}
        ready: dict[Value, int] = collections.defaultdict(int)
        last_effect = 0
        for operation in self.graph.operations:
            start = max((ready[x] for x in operation.inputs), default=0)
            if has_side_effects(operation.eqn):  # These keep their order.
                start = last_effect = max(start, last_effect)
            self.round[operation] = start
            scan = self.inside[operation][0] if operation in self.inside else operation
            if scan in rounds:
                rounds[scan].add(start)
            for value in operation.outputs:
                ready[value] = start + (scan in rounds and value not in self.layered)
        # A round with no result of its own is left out: later ones work its layers out anew.
        self.rounds = {scan: {self.round[scan], max(own)} for scan, own in rounds.items()}
        for operation, (scan, axes) in self.inside.items():
            if axes[-1] is None:
                self.rounds[scan].add(self.round[operation])

    def passes(self, gradient: Value) -> int:
        """How often a gradient's layers are computed; zero if it is never split into them."""
        return len(self.rounds[self.layered[gradient].scan]) if gradient in self.layered else 0

    def obstacle(self, gradient: Value) -> str:
        """Why a gradient is not split into layers."""
        if gradient not in self.graph.live:
            return "no stage reads its gradient"
        waiting, seen = [gradient], {gradient}
        while waiting:
            value = waiting.pop()
            if self.obstacles.get(value):
                return self.obstacles[value]
            maker = value.operation
            if maker and maker not in self.graph.scans:
                inner = (x for jaxpr in inner_jaxprs(maker.eqn) for x in jaxpr.eqns)
                if any(x.primitive.name == "scan" for x in inner):
                    return f"it comes whole out of a `{maker.eqn.primitive.name}`"
                alike = {x for x in maker.inputs if x.aval.size == value.aval.size} - seen
                waiting, seen = [*waiting, *alike], seen | alike
        return "no `scan` runs over its layers"
