"""Telling from its trace whether a rule treats each entry of a leaf alike, and on its own.

Only such a rule may be given packed leaves, some rows of a table, or a shard. It is traced at each
shape, and must use only listed primitives and compute the same formula every time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from gradxform.jaxpr.availability import require_reading
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.primitives import Trait, called_jaxpr, has_trait
from gradxform.jaxpr.unstable import bind

# Parameters that differ between shapes, or between traces, without changing a number.
_IGNORED = frozenset({"out_sharding", "sharding", "weak_type"})


class _NotElementwiseError(Exception):
    """Ends the reading of a trace."""


class _Formulas:
    """Numbers the formulas in traces, so that equal formulas get one number at any shape."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._held: list[Any] = []  # Values known by their `id`, which must not be reused.
        self._shape: tuple[int, ...] = ()
        self._is_in_backward = False

    def of_results(self, program: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The formulas of a program's results, in terms of its arguments."""
        self._shape = shape
        count = len(getattr(program, "jaxpr", program).invars)
        arguments = [self._number("argument", k) for k in range(count)]
        return tuple(evaluate(program, arguments, self._apply, self._constant))

    def _number(self, *formula: Hashable) -> int:
        return self._numbers.setdefault(formula, len(self._numbers))

    def _constant(self, value: Any) -> int:
        kind = jax.typeof(value)
        if kind.shape:
            raise _NotElementwiseError
        if isinstance(value, jax.core.Tracer) or not isinstance(kind.dtype, np.dtype):
            self._held.append(value)
            return self._number("closed over", id(value))
        return self._number("constant", kind.dtype, np.asarray(value, kind.dtype).tobytes())

    def _apply(self, eqn: Any, inputs: list[int]) -> list[int]:
        name, types = eqn.primitive.name, [var.aval for var in (*eqn.invars, *eqn.outvars)]
        shapes = {getattr(each, "shape", ()) for each in types} - {()}
        if shapes - {self._shape}:
            raise _NotElementwiseError
        if has_trait(eqn, Trait.PRINTS) or has_trait(eqn, Trait.KEEPS_VALUES):
            return inputs[: len(eqn.outvars)]
        is_spread = name == "broadcast_in_dim" and not types[0].shape
        if is_spread or (name == "convert_element_type" and types[0].dtype == types[1].dtype):
            return inputs[:1]  # No number changes, and the trace of a scalar leaf may lack these.
        if has_trait(eqn, Trait.CALLS):
            results = evaluate(called_jaxpr(eqn), inputs, self._apply, self._constant)
            if name != "custom_vjp_call":
                return results
            details: Hashable = (*results, self._backward_pass(eqn))
        elif has_trait(eqn, Trait.CONTROLS):
            details = self._control_flow(eqn)
        elif has_trait(eqn, Trait.ELEMENTWISE) or not (shapes or eqn.effects):
            details = frozenset(item for item in eqn.params.items() if item[0] not in _IGNORED)
        else:
            raise _NotElementwiseError
        return [self._number(name, details, k, *inputs) for k in range(len(eqn.outvars))]

    def _control_flow(self, eqn: Any) -> Hashable:
        params = jax.tree.leaves(eqn.params)
        programs = [x for x in params if hasattr(x, "eqns")]
        if eqn.primitive.name == "scan":
            # What a scan runs along, or stacks, has another shape inside it.
            outside, inside = (
                [var.aval.shape for var in (*each.invars, *each.outvars)]
                for each in (eqn, programs[0].jaxpr)
            )
            if outside != inside:
                raise _NotElementwiseError
        options = [x for x in params if isinstance(x, int | str)]  # Such as a scan's length.
        return (*options, *(self.of_results(program, self._shape) for program in programs))

    def _backward_pass(self, eqn: Any) -> Hashable:
        """A `custom_vjp` may mix the entries of a cotangent, which its own jaxpr does not show."""

        def backward(*args: Any) -> Any:
            results, pull_back = jax.vjp(lambda *args: bind(eqn, args), *args)
            return pull_back(results)

        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
        if self._is_in_backward:
            return None  # The forward pass of a `custom_vjp` often calls the function itself.
        self._is_in_backward = True
        try:
            return self.of_results(jax.make_jaxpr(backward)(*types), self._shape)
        except (TypeError, ValueError):  # It has no such derivative, so nothing is known.
            raise _NotElementwiseError from None
        finally:
            self._is_in_backward = False


def is_elementwise(function: Callable[[Any], Any], arrays: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Whether `function` applies one formula to each entry on its own, for all of `arrays`.

    It may close over scalars, traced or not, but over no larger array.
    """
    require_reading("to tell whether a rule works entry by entry")
    formulas, found = _Formulas(), set[tuple[int, ...]]()
    for array in arrays:
        try:
            found.add(formulas.of_results(jax.make_jaxpr(function)(array), array.shape))
        except _NotElementwiseError:
            return False
        if len(found) > 1:
            return False
    return True
