"""An update's trace as a graph, in which each large array can be followed back to its sources.

`recompute.py` plans its loops on this graph. Inner `jit`s of large arrays are opened up.
"""

import dataclasses
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax

from gradxform.base.numerics import has_at_least
from gradxform.base.squares import LARGE_LEAF
from gradxform.base.types import Tree
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.unstable import bind, inner_jaxprs


@dataclasses.dataclass(eq=False)
class Value:
    """An array, and the operation that makes it, unless it is given from outside."""

    aval: Any
    operation: "Operation | None" = None

    @property
    def is_large(self) -> bool:
        """Whether storing it costs enough to matter."""
        return _is_large(self.aval)


@dataclasses.dataclass(eq=False)
class Operation:
    """One equation of a jaxpr."""

    eqn: Any
    inputs: list[Value]
    outputs: list[Value]
    primitives: frozenset[str]  # Its own, and those of any jaxprs inside it.

    def run(self, values: dict[Value, Any]) -> None:
        """Add its results to `values`."""
        results = bind(self.eqn, [values[value] for value in self.inputs])
        values.update(zip(self.outputs, results, strict=True))


class Fusion(NamedTuple):
    """Operations that XLA can run as one loop, in order, with the values it reads and writes."""

    operations: list[Operation]
    sources: list[Value]
    result: Value


def fusion_of(value: Value, primitives: frozenset[str], stored: Container[Value]) -> Fusion:
    """The loop that computes a large `value` with `primitives` alone, back to `stored` values."""
    found, seen = Fusion([], [], value), set[Value]()

    def visit(each: Value) -> None:
        if each in seen:
            return
        seen.add(each)
        maker = each.operation
        is_inner = each.is_large and each.aval.size == value.aval.size and each not in stored
        if is_inner and maker and len(maker.outputs) == 1 and maker.primitives <= primitives:
            for operand in maker.inputs:
                visit(operand)
            found.operations.append(maker)
        else:
            found.sources.append(each)

    visit(value)
    return found


class Dataflow:
    """The trace of a function that returns updates and the state that replaces `old`.

    Attributes:
        given: The arrays that it closes over, and its literals.
        operations: All its operations, in order.
        updates: The leaves of its first result.
        state: The leaves of its second result.
        old: The large leaves of the old state.
        replaced: For a leaf of `state`, the leaf of `old` whose buffer it will take.
    """

    def __init__(self, function: Callable[[], tuple[Tree, Any]], old: Any) -> None:
        self.closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        self.given: dict[Value, Any] = {}
        self.operations: list[Operation] = []
        self.structure: Any = jax.tree.structure(shapes)
        results = evaluate(self.closed, [], self._record, self._give)
        count = len(jax.tree.leaves(shapes[0]))
        self.updates, self.state = results[:count], results[count:]
        by_id = {id(x): value for value, x in self.given.items() if value.is_large}
        before = [by_id.get(id(x)) for x in jax.tree.leaves(old)]
        self.old = set(filter(None, before))
        self.replaced = {new: was for new, was in zip(self.state, before, strict=False) if was}

    def as_traced(self) -> tuple[Tree, Any]:
        """The function's results, with nothing rewritten and inner `jit`s left closed."""
        return self.structure.unflatten(evaluate(self.closed, []))

    def _give(self, x: Any) -> Value:
        value = Value(jax.typeof(x))
        self.given[value] = x
        return value

    def _record(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        if _hides_large_arrays(eqn):
            return evaluate(eqn.params["jaxpr"], inputs, self._record, self._give)
        operation = Operation(eqn, inputs, [], _primitives(eqn))
        operation.outputs = [Value(var.aval, operation) for var in eqn.outvars]
        self.operations.append(operation)
        return operation.outputs


def has_large_leaves(tree: Tree) -> bool:
    """Whether any leaf is worth the tracing that it takes to spare a copy of it."""
    return any(map(_is_large, jax.tree.leaves(tree)))


def is_sum_of_squares(eqn: Any) -> bool:
    """Whether an equation is a call of `scaled_squares`, to which `vmap` has added no axis."""
    name = eqn.params.get("name")
    return bool(name and eqn.outvars) and name == f"scaled_squares_{eqn.outvars[0].aval.ndim - 1}"


def is_reduction(operation: Operation) -> bool:
    """Whether it is a sum or a maximum over a large array."""
    is_plain = operation.eqn.primitive.name in ("reduce_sum", "reduce_max")
    return (is_plain or is_sum_of_squares(operation.eqn)) and operation.inputs[0].is_large


def _is_large(array: Any) -> bool:
    return has_at_least(array, LARGE_LEAF)


def _primitives(eqn: Any) -> frozenset[str]:
    inner = [each for jaxpr in inner_jaxprs(eqn) for each in jaxpr.eqns]
    return frozenset({eqn.primitive.name}).union(*map(_primitives, inner))


def _hides_large_arrays(eqn: Any) -> bool:
    """Whether it is a `jit` of large arrays that does nothing but group operations."""
    if eqn.primitive.name != "jit" or is_sum_of_squares(eqn):
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    return any(_is_large(var.aval) for var in (*eqn.invars, *eqn.outvars))
