"""The only file that uses the parts of JAX that may change in any release.

Each name is looked up when it is used, so that gradxform can be imported without any of them.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def _extension(name: str) -> Any:
    return importlib.import_module(f"jax.extend.{name}")


def literal_type() -> type[Any]:
    """The class of an equation's operands that are constants, with their value in `val`."""
    return _extension("core").Literal


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The jaxprs that an equation holds, such as the branches of a `cond`."""
    return list(_extension("core").jaxprs_in_params(eqn.params))


def has_side_effects(eqn: Any) -> bool:
    """Whether it must run exactly once. JAX also calls the use of a mesh axis an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def context_of(eqn: Any) -> Any:
    """A context with the mesh and the options that an equation was traced under."""
    return eqn.ctx.manager


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run one equation on `inputs`. Profiles and errors still show where it was written."""
    source, origin = _extension("source_info_util"), eqn.source_info
    scopes = source.current_name_stack() + origin.name_stack
    with source.user_context(origin.traceback, name_stack=scopes), context_of(eqn):
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def overwritten(write: Callable[..., None], array: Any, *operands: Any) -> Any:
    """`array` after `write(array, *operands)`, which gets NumPy views of the CPU's own buffers."""

    def callback(_: Any, result: Any, __: Any, *buffers: Any) -> None:
        write(np.asarray(result), *map(np.asarray, buffers))

    make = importlib.import_module("jax.experimental.buffer_callback").buffer_callback
    like = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return make(callback, like, input_output_aliases={0: 0})(array, *operands)


def is_differentiated(x: Any) -> bool:
    """Whether a derivative is being taken with respect to `x`, and no `jit` has hidden that."""
    if not isinstance(x, jax.core.Tracer):
        return False
    return hasattr(x, "tangent") or is_differentiated(getattr(x, "val", None))  # `vmap`'s operand.
