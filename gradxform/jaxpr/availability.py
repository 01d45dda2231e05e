"""Whether traces can be read on this version of JAX, and whether they may be rewritten."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.settings import settings, using
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.unstable import inner_jaxprs

# The rewrites steer XLA's choices, so they help only on versions that they were measured on.
_OLDEST, _NEWEST = (0, 10), (0, 12)


def _outline(program: Any) -> list[tuple[str, int]]:
    return [(eqn.primitive.name, len(inner_jaxprs(eqn))) for eqn in program.jaxpr.eqns]


@functools.cache
def can_read() -> bool:
    """Whether the interpreter works on this JAX: it must reproduce a small trace."""
    like = jax.ShapeDtypeStruct((2,), np.float32)
    try:
        program = jax.make_jaxpr(lambda x: jax.lax.mul(jax.jit(jax.lax.sin)(x), np.float32(2)))(
            like
        )
        again = jax.make_jaxpr(lambda x: evaluate(program, [x]))(like)
        return _outline(program) == _outline(again) == [("jit", 1), ("mul", 0)]
    except Exception:  # There is no telling how a future JAX will fail.
        return False


def require_reading(purpose: str) -> None:
    """Refuse a feature that cannot do without reading a trace, if none can be read."""
    if not can_read():
        raise Refusal(
            f"gradxform reads a trace {purpose}, and cannot read those of JAX {jax.__version__}. "
            f"Upgrade gradxform, or install JAX {_NEWEST[0]}.{_NEWEST[1]}."
        )


def may_rewrite() -> bool:
    """Whether to rewrite traces for speed: on a JAX that we know, unless switched off."""
    return settings().rewrites and _OLDEST <= jax.__version_info__[:2] <= _NEWEST and can_read()


def without_rewrites() -> contextlib.AbstractContextManager[Any]:
    """A context in which updates are compiled as they are written, with the same results."""
    return using(rewrites=False)
