"""Random keys in state, kept as `jax.random.key_data`, which any format saves."""

from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import require
from gradxform.base.types import Array


def _is_typed(key: Any) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(key), jax.dtypes.prng_key)


def _typed(seed: Any) -> Array:
    if _is_typed(seed):
        return seed
    return jax.random.wrap_key_data(seed) if jnp.ndim(seed) else jax.random.key(seed)


def require_key(seed: Any, name: str) -> None:
    """Refuse anything but one key, typed or raw, or an integer seed."""
    require(
        (isinstance(seed, int) or hasattr(seed, "dtype"))
        and (seed.ndim == 0 if _is_typed(seed) else jnp.result_type(seed).kind in "iu")
        and jnp.ndim(seed) < 2,
        f"`{name}` must be one random key or an integer seed, such as `jax.random.key(0)`.",
    )


def first_key(seed: Any) -> Array:
    """The key to store at `init`, in a buffer of its own."""
    return jnp.copy(jax.random.key_data(_typed(seed)))


def split_key(stored: Array, seed: Any, count: int) -> tuple[Array, Array]:
    """The next key, in the form of `stored`, and `count` keys to draw with."""
    if _is_typed(stored):
        keys = jax.random.split(stored, count + 1)
        return keys[0], keys[1:]
    key = jax.random.wrap_key_data(stored, impl=jax.random.key_impl(_typed(seed)))
    following, drawn = split_key(key, seed, count)
    return jax.random.key_data(following), drawn
