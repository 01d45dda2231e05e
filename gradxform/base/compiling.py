"""Running a call as one compiled program, whether or not the caller uses `jit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from gradxform.base.settings import settings, using

F = TypeVar("F", bound=Callable[..., Any])

_ZERO = np.int32(0)


def is_compiling() -> bool:
    """Whether this code is being traced inside a `compiled` function."""
    return settings().compiling


def _is_under_jit() -> bool:
    """Whether operations are being staged out, by us or by the caller."""
    return is_compiling() or isinstance(jax.lax.neg(_ZERO), jax.core.Tracer)


def _are_staged(args: tuple[Any, ...]) -> bool:
    arrays = [arg for arg in args if not hasattr(type(arg), "recipe")]
    are_traced = (isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
    return next(are_traced, False) and all(are_traced) and _is_under_jit()


def _as_compiled(function: Callable[..., Any], *args: Any) -> Any:
    standard = jax.numpy_dtype_promotion("standard")
    with using(compiling=True), standard, jax.numpy_rank_promotion("allow"):
        return function(*args)


def compiled(function: F) -> F:
    """`jit` for a module-level function, skipped inside another such function.

    Nothing is donated. Dtypes and ranks promote as JAX's defaults have it, whatever the caller
    has set: the walk checks shapes and fixes the dtype of every result itself.
    """
    traced = functools.wraps(function)(lambda *args: _as_compiled(function, *args))
    # An unused argument still tells `jit` which devices the results belong on.
    jitted = jax.jit(traced, keep_unused=True, inline=True)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_compiling():
            return function(*args)
        # A second `jit` inside the caller's would only take time to trace and lower.
        return traced(*args) if _are_staged(args) else jitted(*args)

    return call  # type: ignore[return-value]


def as_the_caller_does(function: Callable[..., Any], *args: Any) -> Any:
    """Run what may not be traceable: as part of the caller's `jit`, if any, or else eagerly."""
    return _as_compiled(function, *args) if _is_under_jit() else function(*args)


def once_per_shape(function: F, **options: Any) -> F:
    """Let leaves of one shape share a trace of `function`.

    Outside a compiled call it would be compiled anew each step, so there it runs as it is.
    """
    return jax.jit(function, **options) if is_compiling() else function  # type: ignore[return-value]


@contextlib.contextmanager
def evaluating_now() -> Iterator[None]:
    """Inside, operations on known values run at once, whatever trace or mesh is around them."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.ensure_compile_time_eval(), no_mesh:
        yield
