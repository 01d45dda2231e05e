"""Replacing a function's results at the point where it computes them."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.jaxpr.availability import can_read
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.unstable import bind


def with_results_replaced(
    function: Callable[..., Any], args: Any, replace: Callable[[int, Any], Any]
) -> Any:
    """`function(*args)`, with `replace(k, value)` for the `k`th leaf of its result.

    Whatever else the function computes from that leaf sees the replacement too, provided that
    traces can be read. So an update can use a slot as it was stored, and XLA keeps no other copy.
    """
    replaced: dict[int, Any] = {}

    def apply(eqn: Any, inputs: list[Any]) -> list[Any]:
        values = bind(eqn, inputs)
        for place, var in enumerate(eqn.outvars):
            # From the last, so that an update that is also a slot is that slot as stored.
            for k in reversed([k for k, out in enumerate(program.jaxpr.outvars) if out is var]):
                values[place] = replaced[k] = replace(k, values[place])
        return values

    if can_read():
        program, result = jax.make_jaxpr(function, return_shape=True)(*args)
        leaves = evaluate(program, jax.tree.leaves(args), apply)
    else:
        result = function(*args)
        leaves = jax.tree.leaves(result)
    leaves = [replaced[k] if k in replaced else replace(k, x) for k, x in enumerate(leaves)]
    return jax.tree.unflatten(jax.tree.structure(result), leaves)
