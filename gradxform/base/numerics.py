"""Arithmetic on one array that neither cancels nor overflows, and is smooth at zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.types import Array, OneLeaf, Scalar, Schedule


def dtype_of(x: Any) -> Any:
    """The dtype that `x` has, or would have as a JAX array."""
    is_typed = isinstance(x, jax.core.Tracer | jax.Array | OneLeaf)
    return x.dtype if is_typed else jnp.result_type(x)  # type: ignore[union-attr]


@functools.cache
def _is_inexact_dtype(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_inexact(x: Any) -> bool:
    """Whether `x` is real or complex. Integers, keys, `float0` and `None` are never trained."""
    dtype = getattr(x, "dtype", None)
    return isinstance(x, float | complex) if dtype is None else _is_inexact_dtype(dtype)


@functools.cache
def is_narrow(dtype: Any) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return jax.dtypes.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def working_dtype(*arrays: Any) -> Any:
    """The dtype to compute in: that of the widest array, and at least float32."""
    dtypes = [dtype_of(x) for x in arrays if is_inexact(x)]
    return np.result_type(np.float32, *(dtype for dtype in dtypes if not is_narrow(dtype)))


def real_dtype(dtype: Any) -> Any:
    """The dtype of the real part."""
    return jnp.finfo(dtype).dtype


def cast(x: Any, dtype: Any) -> Array:
    """`x` as an array of `dtype`, at no tracing cost when it is one."""
    if isinstance(x, jax.core.Tracer | jax.Array) and x.dtype == dtype and not x.weak_type:
        return x
    return jnp.asarray(x, dtype)


def widen(x: Any) -> Array:
    """`x` in its working dtype."""
    return cast(x, working_dtype(x))


def filled_like(x: Array, value: Scalar = 0.0) -> Array:
    """`jnp.full_like`, whose result `jit` would replicate, but sharded like `x`."""
    return jnp.where(False, x, jnp.asarray(value, x.dtype))


def unless_chosen(precision: str) -> str | None:
    """A precision for products, unless the user has set `jax.default_matmul_precision`."""
    return None if jax.config.jax_default_matmul_precision else precision  # type: ignore[attr-defined]


def square(x: Array) -> Array:
    """`|x|²`, which is real for complex `x` too."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def safe_sqrt(x: Array) -> Array:
    """`sqrt`, whose derivative at zero is zero instead of infinite."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = safe_sqrt(*primals)
    return y, tangents[0] * jnp.where(y == 0, 0, 0.5 / jnp.where(y == 0, 1, y))


def is_zero(hyperparameter: Any) -> bool:
    """Whether a hyperparameter is known to be zero when tracing, so that its term can go."""
    return isinstance(hyperparameter, int | float) and hyperparameter == 0


def denominator(x: Array, eps: Scalar = 0.0, eps_root: Scalar = 0.0) -> Array:
    """`sqrt(x + eps_root) + eps`, and never below the root of the smallest normal number."""
    floor = float(jnp.finfo(x.dtype).tiny) ** 0.5
    return safe_sqrt(x if is_zero(eps_root) else x + eps_root) + (eps + floor)


def epsilons(eps: Scalar, eps_in_sqrt: bool) -> tuple[Scalar, Scalar]:
    """The `eps` and `eps_root` of `denominator`, for a method with one epsilon."""
    return (0.0, eps) if eps_in_sqrt else (eps, 0.0)


def moving_average(old: Array, new: Array, decay: Scalar) -> Array:
    """`decay old + (1 - decay) new`."""
    weight = 1 - decay
    if isinstance(decay, float) and decay >= 0.9:
        # Rounded separately, the two weights would not sum to one.
        return old + weight * (new - old)
    return decay * old + weight * new


def average_weight(decay: Scalar, count: Any) -> Array:
    """`1 - decay^count`: the total weight of a moving average that started from zero."""
    size: Any = abs(decay)
    shortfall = jnp.asarray(size - 1.0, float)
    log_decay = jnp.log1p(jnp.maximum(shortfall, jnp.finfo(shortfall.dtype).epsneg - 1))
    weight = -jnp.expm1(count * log_decay)
    if isinstance(decay, float) and decay >= 0:
        return weight
    return jnp.where((decay < 0) & (count % 2 == 1), 2 - weight, weight)


def _correction(decay: Scalar, t: Any) -> Array:
    return 1 / average_weight(decay, t)


# Under `jit`, all shapes of leaf share one trace of it. XLA then works it out once a step.
_fixed_correction, _traced_correction = jax.jit(_correction, static_argnums=0), jax.jit(_correction)


def debiased(average: Array, decay: Scalar, t: Any) -> Array:
    """`average / (1 - decay^t)`, which makes up for a moving average's start at zero."""
    correction = (_fixed_correction if isinstance(decay, float) else _traced_correction)(decay, t)
    return average * cast(correction, real_dtype(average.dtype))


def quotient(a: Any, b: Array) -> Array:
    """`a / b`, but zero where `b` is zero."""
    # With no constant 0, which a GPU would share with the gradients' first zeros, and store.
    vanishes = b == -0.0
    return jnp.where(vanishes, jax.lax.stop_gradient(b), a / jnp.where(vanishes, 1, b))


def magnitude(x: Array) -> Array:
    """`|x|`, with a finite derivative at a complex zero."""
    return safe_sqrt(square(x)) if jnp.iscomplexobj(x) else jnp.abs(x)


def real_product(a: Array, b: Array) -> Array:
    """The terms of the real inner product: `a b`, if both are real."""
    return (a.conj() * b).real


def largest_float(x: Array) -> float:
    """The largest finite value of the dtype of `x`."""
    return float(jnp.finfo(x.dtype).max)


def square_limit(x: Array) -> float:
    """The largest size for which the sum of two squares fits the dtype of `x`."""
    return 0.99 * (largest_float(x) / 2) ** 0.5


def bounded(x: Array, limit: float | None = None) -> Array:
    """`x` with its magnitude capped at `limit`; by default, at `square_limit`."""
    limit = square_limit(x) if limit is None else limit
    if jnp.iscomplexobj(x):
        return jax.lax.complex(bounded(x.real, limit * 0.7), bounded(x.imag, limit * 0.7))
    return jax.lax.clamp(np.array(-limit, x.dtype), x, np.array(limit, x.dtype))


def bounded_or_nan(x: Array, limit: float | None = None) -> Array:
    """`bounded`, except that an infinite entry becomes NaN, so that it still shows."""
    return bounded(x, limit) + -0.0 * x


def bounded_sum(total: Array, term: Array) -> Array:
    """`total + term`, which cannot overflow if `term` is at most half the largest float."""
    # Ending on the addition matters: XLA would recompute a final cap, from a copy of the state.
    return bounded(total, largest_float(total) / 2) + term


def zero_count() -> Array:
    """A step count before the first update."""
    return jnp.zeros((), jnp.int32)


def safe_increment(count: Any) -> Array:
    """`count + 1`, stopping at the largest value of its dtype instead of wrapping around."""
    count = jnp.asarray(count)
    limits = jnp.finfo(count.dtype) if is_inexact(count) else jnp.iinfo(count.dtype)
    return count + (count < np.array(limits.max, count.dtype)).astype(count.dtype)


def value_at(hyperparameter: Scalar | Schedule, count: Any) -> Any:
    """A hyperparameter's value after `count` updates, whether it is a schedule or a number."""
    return hyperparameter(count) if callable(hyperparameter) else hyperparameter


def has_at_least(x: Any, entries: int) -> bool:
    """Whether `x` is known to be this large. A symbolic size, as in `jax.export`, is not."""
    size = getattr(x, "size", 1)
    return isinstance(size, int) and size >= entries


def agreement(a: Array, b: Array) -> Array:
    """A number with the sign of `a b`, which itself might underflow."""
    return (jnp.sign(a).conj() * jnp.sign(b)).real


def successor(value: Any, old: Any) -> Any:
    """The next value of a scalar of state: of the dtype of `old`, with room to add another such."""
    if not is_inexact(old):
        return value
    value = cast(value, dtype_of(old))
    return bounded(value, largest_float(value) / 4)
