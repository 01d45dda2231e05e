"""Looking inside a rule, so that its author need declare nothing about it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from gradxform.base.trees import structure_of

# An operation with one of these parameters moves data along an axis, or makes an array of its own.
_AXIS_PARAMETERS = frozenset(
    {"axes", "axis", "dimension", "dimensions", "dimension_numbers", "permutation", "shape"}
    | {"fft_lengths", "padding_config", "start_indices", "window_dimensions"}
)


def read(env: dict[Any, Any], atom: Any) -> Any:
    """The value of a jaxpr's variable or literal."""
    return atom.val if isinstance(atom, Literal) else env[atom]


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate one equation of a jaxpr."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def with_results_replaced(
    function: Callable[..., Any], args: Any, replace: Callable[[int, Any], Any]
) -> Any:
    """`function(*args)`, with `replace(k, value)` for the `k`th leaf of its result.

    Whatever else the function computes from that leaf sees the replacement too.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = closed.jaxpr
    inputs = [*closed.consts, *jax.tree.leaves(args)]
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    results: dict[int, Any] = {}
    for eqn in jaxpr.eqns:
        for var, value in zip(
            eqn.outvars, bind(eqn, [read(env, v) for v in eqn.invars]), strict=True
        ):
            env[var] = value
            for k in reversed([k for k, out in enumerate(jaxpr.outvars) if out is var]):
                env[var] = results[k] = replace(k, env[var])
    return structure_of(shapes).unflatten(
        results[k] if k in results else replace(k, read(env, out))
        for k, out in enumerate(jaxpr.outvars)
    )


def _operations(jaxpr: Any, shape: tuple[int, ...]) -> Iterator[Any]:
    """Each operation with its constants; `None` for one that relates different elements."""
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        for part in inner:
            yield from _operations(part, shape)
        if eqn.primitive.name == "pvary":  # Inside `shard_map`, it only changes a type.
            continue
        if inner or (eqn.primitive.name == "broadcast_in_dim" and not eqn.invars[0].aval.shape):
            continue
        shapes = {getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)} - {()}
        is_mixing = shapes and (shapes != {shape} or _AXIS_PARAMETERS & eqn.params.keys())
        constants = [str(var.val) for var in eqn.invars if isinstance(var, Literal)]
        yield None if is_mixing else (eqn.primitive.name, constants)


def is_elementwise(function: Callable[[Any], Any], arrays: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Whether `function` treats every element alike and on its own, for all of `arrays`."""
    programs = []
    for array in arrays:
        closed = jax.make_jaxpr(function)(array)
        programs.append(list(_operations(closed.jaxpr, array.shape)))
        if None in programs[-1] or programs[-1] != programs[0]:
            return False
    return True
