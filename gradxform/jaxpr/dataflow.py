"""An update as a flat list of operations, in which each large array's origins can be followed."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, jaxprs_in_params

from gradxform.base.squares import LARGE_LEAF
from gradxform.base.trees import structure_of
from gradxform.base.types import Tree
from gradxform.jaxpr.jaxprs import bind

# What XLA fuses into a sum, what it will not repeat in two loops, and what it fuses into a loop.
SUMMABLE = frozenset(
    {"abs", "add", "clamp", "div", "max", "min", "mul", "neg", "sqrt", "square", "sub"}
    | {"broadcast_in_dim", "convert_element_type", "custom_jvp_call", "jit", "stop_gradient"}
)
COSTLY = frozenset({"atan2", "cbrt", "div", "exp", "log", "pow", "rsqrt", "sqrt", "tanh"})
ELEMENTWISE = (SUMMABLE | COSTLY).union(
    {"and", "eq", "ge", "gt", "integer_pow", "le", "lt", "ne", "not", "or", "select_n", "sign"},
    {"bitcast_convert_type", "iota", "shift_left", "shift_right_logical", "xor"},
)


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


class LeadUp(NamedTuple):
    """Some operations, in order, with the values that they start from and the one they yield."""

    operations: list[Operation]
    sources: list[Value]
    result: Value


def lead_up(value: Value, primitives: frozenset[str], stored: Container[Value]) -> LeadUp:
    """What computes a large `value` with `primitives` alone, back to any `stored` value."""
    found, seen = LeadUp([], [], value), set[Value]()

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
    """The trace of a function that returns updates and the state that replaces `old`."""

    def __init__(self, function: Callable[[], tuple[Tree, Any]], old: Any) -> None:
        self.closed, shapes = jax.make_jaxpr(function, return_shape=True)()
        self.given: dict[Value, Any] = {}
        self.operations: list[Operation] = []
        self.structure = structure_of(shapes)
        results, count = self._add(self.closed, []), len(jax.tree.leaves(shapes[0]))
        self.updates, self.state = results[:count], results[count:]
        by_id = {id(x): value for value, x in self.given.items() if value.is_large}
        before = [by_id.get(id(x)) for x in jax.tree.leaves(old)]
        self.old = set(filter(None, before))
        self.replaced = {new: was for new, was in zip(self.state, before, strict=False) if was}

    def as_traced(self) -> tuple[Tree, Any]:
        """The function's results, with its shared traces left shared."""
        return self.structure.unflatten(jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts))

    def _give(self, aval: Any, x: Any) -> Value:
        value = Value(aval)
        self.given[value] = x
        return value

    def _add(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, x in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = self._give(var.aval, x)

        def named(atom: Any) -> Value:
            return self._give(atom.aval, atom.val) if isinstance(atom, Literal) else names[atom]

        for eqn in jaxpr.eqns:
            inputs = list(map(named, eqn.invars))
            if _hides_large_arrays(eqn):
                outputs = self._add(eqn.params["jaxpr"], inputs)
            else:
                operation = Operation(eqn, inputs, [], _primitives(eqn))
                outputs = operation.outputs = [Value(var.aval, operation) for var in eqn.outvars]
                self.operations.append(operation)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(named, jaxpr.outvars))


def has_large_leaves(tree: Tree) -> bool:
    """Whether any leaf is worth the tracing that it takes to spare a copy of it."""
    return any(map(_is_large, jax.tree.leaves(tree)))


def is_norm(eqn: Any) -> bool:
    """Whether an equation is a call of `scaled_squares`."""
    return eqn.params.get("name") == "scaled_squares"


def _is_large(array: Any) -> bool:
    return getattr(array, "size", 0) >= LARGE_LEAF


def _primitives(eqn: Any) -> frozenset[str]:
    inner = [each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns]
    return frozenset({eqn.primitive.name}).union(*map(_primitives, inner))


def _hides_large_arrays(eqn: Any) -> bool:
    """Whether it is a `jit` of large arrays that does nothing but group operations."""
    if eqn.primitive.name != "jit" or is_norm(eqn):
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    return any(_is_large(var.aval) for var in (*eqn.invars, *eqn.outvars))
