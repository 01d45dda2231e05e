"""Rewriting an update so that each reduction reads the stored arrays in a pass of its own.

An int8 slot's new value is needed twice: for the largest entry of each block, and then for the
codes. XLA would keep it in float32 in between, which is four times the size of the slot.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.types import Tree
from gradxform.jaxpr.dataflow import Dataflow, Operation, Value, fusion_of, is_reduction
from gradxform.jaxpr.primitives import Trait, names_with

_REPEATABLE = names_with(Trait.ELEMENTWISE) | names_with(Trait.FUSES_INTO_LOOP) | {"reshape"}


def in_passes(function: Callable[[], tuple[Tree, Any]]) -> tuple[Tree, Any]:
    """`function()`, which returns updates and state, with the terms of reductions worked out anew.

    Reductions that do not wait for each other share a pass, and so can share a kernel.
    """
    flow = Dataflow(function, ())
    values, state, written = dict(flow.given), set(flow.state), set[Value]()
    waits = collections.Counter[Value]()  # How many reductions in a row lead up to each value.
    passes = collections.defaultdict[int, dict[Value, Any]](dict)

    def repeat(term: Value, number: int) -> None:
        own, loop = passes[number], fusion_of(term, _REPEATABLE, written)
        for source in (each for each in loop.sources if each not in own):
            own[source] = values[source]
            if source.is_large:
                # XLA merges equal arithmetic on equal inputs, equal barriers included.
                own[source], _ = jax.lax.optimization_barrier((own[source], number))
        for operation in (each for each in loop.operations if each.outputs[0] not in own):
            operation.run(own)

    def reduce(operation: Operation, number: int) -> None:
        for term in operation.inputs:
            repeat(term, number)
        operation.run(passes[number])
        values.update({total: passes[number][total] for total in operation.outputs})

    for operation in flow.operations:
        number = max((waits[value] for value in operation.inputs), default=0)
        if is_reduction(operation):
            number += 1
            reduce(operation, number)
        else:
            operation.run(values)
        waits.update(dict.fromkeys(operation.outputs, number))
        if number:  # New codes are read back. Other state is left for the last pass to write.
            written |= state.intersection(operation.outputs)
    return flow.structure.unflatten([values[each] for each in (*flow.updates, *flow.state)])
