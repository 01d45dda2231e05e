"""Row numbers in a form that refuses arithmetic.

The ids of `SparseRows` have to be a pytree leaf, where `jax.tree.map(lambda g: 2 * g, grads)`
reaches them. So they travel as random keys, which JAX moves, slices and shards, but never computes
with. A key holds `id + 1`, so that `zeros_like` makes padding.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.types import Array


def _has_dtype(x: Any, kind: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, kind)


def _in_32_bits(ids: Any, rows: int) -> Any:
    """Cutting a huge id to 32 bits could bring it into range, so it becomes padding first."""
    if np.can_cast(ids.dtype, np.int32):
        return ids
    return ids.clip(-1 if ids.dtype.kind == "i" else 0, rows).astype(np.int32)


@jax.jit(static_argnums=1, inline=True)
def _wrap(ids: Array, rows: int) -> Array:
    words = (_in_32_bits(ids, rows).astype(jnp.int32) + 1).astype(jnp.uint32)
    return jax.random.wrap_key_data(jnp.stack([words, words], -1), impl="threefry2x32")


@jax.jit(inline=True)
def _unwrap(keys: Array) -> Array:
    return jax.random.key_data(keys)[..., 0].astype(jnp.int32) - 1


def as_keys(ids: Any, rows: int) -> Any:
    """Integer ids for a table of `rows` rows, as keys. Anything else, such as a sharding, stays."""
    if isinstance(ids, int | list | np.generic):
        ids = np.asarray(ids)
    if not _has_dtype(ids, jnp.integer):
        return ids
    if isinstance(ids, jax.ShapeDtypeStruct):
        return ids.update(dtype=_wrap.eval_shape(ids, rows).dtype)
    return _wrap(_in_32_bits(ids, rows) if isinstance(ids, np.ndarray) else ids, rows)


def from_keys(keys: Any) -> Any:
    """What `as_keys` was given."""
    if not _has_dtype(keys, jax.dtypes.prng_key):
        return keys
    return keys.update(dtype=np.int32) if isinstance(keys, jax.ShapeDtypeStruct) else _unwrap(keys)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Refusal(
        "this leaf holds the ids of a SparseRows, which are not numbers to compute with. Use the "
        "functions of `gradxform.tree` in place of `jax.tree.map`."
    )


def explaining(keys: Any) -> Any:
    """`keys`, whose methods name the mistake. Outside `jit`, JAX only says they are abstract."""
    is_concrete = not isinstance(keys, jax.core.Tracer) and isinstance(keys, jax.Array)
    if is_concrete and _has_dtype(keys, jax.dtypes.prng_key):
        methods = "astype", "clip", "conj", "max", "mean", "min", "sum"
        getattr(keys, "__dict__", {}).update(dict.fromkeys(methods, _refuse))
    return keys
