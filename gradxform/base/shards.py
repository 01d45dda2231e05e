"""How a value is split over a mesh, and moving between ways of splitting it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import jax

from gradxform.base.checks import Refusal
from gradxform.base.settings import settings
from gradxform.base.types import Tree

# For each axis of an array, the mesh axes that split it.
Split: TypeAlias = tuple[tuple[str, ...], ...]


def manual_axes() -> tuple[str, ...]:
    """The mesh axes of the `shard_map` that this is traced in, if any."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def model_axes() -> tuple[str, ...]:
    """Those that `sharded` has been told split one model."""
    return tuple(name for name in manual_axes() if name in (settings().shards or ()))


def varying_axes(*values: Any) -> frozenset[str]:
    """The mesh axes along which any of the values may differ from device to device."""
    if not manual_axes():
        return frozenset()
    tracers = [x for x in values if isinstance(x, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in tracers))


def varied(x: Any, axes: Iterable[str]) -> Any:
    """`x`, with a type that varies over `axes` too."""
    missing = tuple(sorted(set(axes) - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def require_whole(*values: Any) -> None:
    """Refuse to treat as a whole leaf what may be one device's shard of it."""
    if settings().shards is None and (axes := sorted(varying_axes(*values))):
        names = repr(axes[0]) if len(axes) == 1 else repr(tuple(axes))
        raise Refusal(
            f"this needs whole leaves, but inside `shard_map` one varies over {names}. If the "
            "leaves are shards of one model, use `sharded(tx, specs)` with the parameters' "
            f"partition specs, such as `sharded(tx, jax.P({names}))`. If each device has a model "
            "of its own, use `sharded(tx, jax.P())`. If they are gradients of different batches, "
            f"average them first: `jax.lax.pmean(grads, {names})`."
        )


def split_of(spec: Any, ndim: int) -> Split:
    """A partition spec with a tuple of names for every axis."""
    entries = [(name,) if isinstance(name, str) else tuple(name or ()) for name in spec]
    return (*entries, *[()] * (ndim - len(entries)))


def spec_of(split: Split) -> Any:
    """The inverse of `split_of`."""
    last = max((k for k, names in enumerate(split) if names), default=-1)
    return jax.P(*(names or None for names in split[: last + 1]))


def shard_count(names: Iterable[str]) -> int:
    """Into how many shards some axes of the current mesh split an array."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names)


def replicated(x: Any) -> Any:
    """`x`, kept whole on Auto axes, where the compiler might split it anew at each step."""
    mesh = jax.typeof(x).sharding.mesh
    return (
        jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
        if mesh.auto_axes
        else x
    )


def gathered_along(x: Any, axes: Iterable[int]) -> Any:
    """`x`, with no Explicit mesh axis splitting some of its own axes."""
    sharding, axes = jax.typeof(x).sharding, set(axes)
    split = split_of(sharding.spec, 0)
    whole = tuple(() if k in axes else names for k, names in enumerate(split))
    return x if whole == split else jax.sharding.reshard(x, sharding.update(spec=spec_of(whole)))


def split_like(x: Any, model: Any) -> Any:
    """`x`, split over Explicit axes as `model` is."""
    if not isinstance(model, jax.core.Tracer | jax.Array):
        return x
    ours, theirs = jax.typeof(x).sharding, jax.typeof(model).sharding
    is_off = theirs.mesh.explicit_axes and ours.spec != theirs.spec
    return jax.sharding.reshard(x, theirs) if is_off else x


class Shard(NamedTuple):
    """This device's part of an array, and how the array is split."""

    value: Any
    split: Split

    @classmethod
    def whole(cls, value: Any) -> "Shard":
        """An array that every device has all of."""
        return cls(value, ((),) * jax.typeof(value).ndim)

    @property
    def axes(self) -> frozenset[str]:
        """The mesh axes that split it."""
        return frozenset().union(*self.split)

    @property
    def whole_type(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the array."""
        kind = jax.typeof(self.value)
        shape = [n * shard_count(names) for n, names in zip(kind.shape, self.split, strict=True)]
        sharding = kind.sharding if any(kind.sharding.spec) else None
        return jax.ShapeDtypeStruct(shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

    def under(self, split: Split) -> Any:
        """This device's part if the array were split in another way."""
        x, changes = self.value, list(enumerate(zip(self.split, split, strict=True)))
        for axis, (old, new) in changes:
            if old and old != new:
                x = jax.lax.all_gather(varied(x, old), old, axis=axis, tiled=True, to="invarying")
        for axis, (old, new) in changes:
            if new and old != new:
                size = x.shape[axis] // shard_count(new)
                x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(new) * size, size, axis)
        return x


def beside(params: Tree, state: Any) -> Any:
    """`state`, with whatever was made on one device, such as a count, on the parameters' mesh.

    Left there it would cost a second compilation, and several processes could not save it.
    """

    def mesh_of(x: Any) -> Any:
        return getattr(x.sharding, "mesh", None) if _is_concrete(x) else None

    mesh = next(filter(None, map(mesh_of, jax.tree.leaves(params))), None)
    if mesh is None:
        return state
    everywhere = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda x: jax.device_put(x, everywhere) if _is_concrete(x) and not x.committed else x, state
    )


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
