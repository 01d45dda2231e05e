"""Moving one array between storages and meshes. It passes through the host on its way."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.storage.slots import is_rounded, is_stored_array, load, stored_like


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", np.float32), jax.dtypes.prng_key)


def plain(x: Any) -> Any:
    """A typed random key as its data, which is how most formats save it. Others as they are."""
    return jax.random.key_data(x) if _is_key(x) else x


def _on_host(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        return x
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = jax.device_put(x, jax.NamedSharding(x.sharding.mesh, jax.P()))  # type: ignore[attr-defined]
    return np.asarray(x)


def values_of(held: Any) -> Any:
    """The numbers that a stored array stands for."""
    held = jax.tree.map(_on_host, held)
    return _on_host(jax.jit(load)(held)) if is_stored_array(held) else held


def joined(arrays: list[Any], axis: int = 0) -> Any:
    """`concatenate`, on the host unless an array is traced."""
    library = jnp if any(isinstance(x, jax.core.Tracer) for x in arrays) else np
    dtype = jnp.promote_types(np.float32, arrays[0].dtype) if is_rounded(arrays[0]) else None
    return library.concatenate([x.astype(dtype or arrays[0].dtype) for x in arrays], axis)


def grown(old: Any, fresh: Any) -> Any:
    """`old`, continued along its shorter axis by the end of `fresh`."""
    old, fresh = values_of(old), values_of(fresh)
    axis = next(k for k, size in enumerate(old.shape) if size != fresh.shape[k])
    return joined([old, fresh[(*[slice(None)] * axis, slice(old.shape[axis], None))]], axis)


def stored_as(held: Any, fresh: Any, stream: int) -> Any:
    """`held` in the storage of `fresh`. It is rounded only if that differs."""
    held, like = jax.tree.map(_on_host, held), jax.tree.map(_abstract, fresh)
    if jax.tree.map(_abstract, held) == like:
        return held
    if not is_rounded(like):
        return values_of(held).astype(like.dtype)
    return _rounded(values_of(held), like, stream)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


_rounded = jax.jit(stored_like, static_argnums=1)


def placed_like(x: Any, fresh: Any) -> Any:
    """`x` in a buffer of its own, wherever `fresh` is."""
    x = _on_host(x).copy()
    x = jax.random.wrap_key_data(x, impl=jax.random.key_impl(fresh)) if _is_key(fresh) else x
    if isinstance(fresh, jax.core.Tracer):
        sharding = jax.typeof(fresh).sharding
        return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else jnp.asarray(x)
    return jax.device_put(x, fresh.sharding if getattr(fresh, "committed", False) else None)
