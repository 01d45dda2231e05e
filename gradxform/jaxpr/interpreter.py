"""The one loop over a jaxpr's equations. Each use of a trace says what to do at an equation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradxform.jaxpr.unstable import bind, literal_type

Apply: TypeAlias = Callable[[Any, list[Any]], Sequence[Any]]


def evaluate(
    program: Any,
    inputs: Sequence[Any],
    apply: Apply = bind,
    constant: Callable[[Any], Any] = lambda value: value,
    consts: Sequence[Any] | None = None,
) -> list[Any]:
    """The results of a jaxpr. The values need not be arrays: only `apply` looks at them.

    Args:
        program: A jaxpr, closed or not.
        inputs: A value for each of its arguments.
        apply: `apply(eqn, operands)` gives a value for each result of an equation. To look
            inside a `jit` or a `scan`, it calls `evaluate` in turn.
        constant: Makes a value of a literal, or of an array that the program closes over.
        consts: Values to use in place of the arrays that it closes over.
    """
    jaxpr, literal = getattr(program, "jaxpr", program), literal_type()
    if consts is None:
        consts = list(map(constant, getattr(program, "consts", ())))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))
