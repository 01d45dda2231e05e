"""Dividing a batch of matrices among the devices of a mesh, so that none repeats another's work."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.numerics import cast
from gradxform.base.settings import settings
from gradxform.base.types import Array, Tree
from gradxform.jaxpr import by_first_axis


def mesh_of(tree: Tree) -> Any:
    """The abstract mesh that the arrays are on, if it has several devices to divide work among."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if _devices(mesh) > 1), None)


def _free_axes(mesh: Any) -> tuple[str, ...]:
    names = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    # State made for `sharded` may only be split over the axes that its specs name.
    return tuple(name for name in names if name in (settings().shards or names))


def _devices(mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in _free_axes(mesh))


def on_any_axes(
    function: Callable[..., list[Any]], rows: list[Any], shared: Tree, like: list[Any], mesh: Any
) -> list[Any]:
    """`function(rows, shared)`, free to reshape, with its results sharded as `like` is.

    A row is `(leaves, state)`, and a result is `(leaf, state)`. On Explicit axes, where shardings
    are known, a result is split as its row's first leaf and its state are, whatever `like` is.
    """
    if mesh is None:
        return function(rows, shared)

    def insulated(x: Array) -> Array:
        # On Auto axes a leaf's sharding is unknown, and ours would spread to the parameters and
        # their moments. Only gathering the leaf stops that.
        return jax.lax.with_sharding_constraint(x, jax.P()) if mesh.auto_axes else x

    def settled(x: Array, model: Array) -> Array:
        return jnp.where(False, cast(model, x.dtype), insulated(x))

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            given = [(leaves[0], state) for leaves, state in rows]
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, given)
            function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
        if settings().rewrites:
            rows = [(list(map(insulated, xs)), state) for xs, state in rows]
        results = function(rows, shared)
        if not mesh.auto_axes:
            return results
        return [
            (settled(x, model), jax.tree.map(lambda y: _constrained(y, mesh), state))
            for (x, state), (model, _) in zip(results, like, strict=True)
        ]


def _splits(shape: tuple[int, ...], mesh: Any) -> dict[str, int]:
    """Which of a batch's rows (1) and columns (2) each mesh axis splits, if it divides either."""
    sizes, splits = list(shape), {}
    for name in _free_axes(mesh):
        if fitting := [k for k in (1, 2) if sizes[k] % mesh.shape[name] == 0]:
            splits[name] = fitting[0]
            sizes[fitting[0]] //= mesh.shape[name]
    return splits


def _spec(splits: dict[str, int], names: tuple[str, ...]) -> Any:
    return jax.P(
        *(tuple(name for name in names if splits.get(name) == k) or None for k in range(3))
    )


def _constrained(x: Array, mesh: Any) -> Array:
    """State split over the Auto axes, unless there are Explicit ones to split it over."""
    spec = _spec(_splits(x.shape, mesh), () if mesh.explicit_axes else mesh.auto_axes)
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def spread(x: Array, mesh: Any) -> Array:
    """New state with a row for each matrix, split over the mesh as `divided` reads it."""
    if mesh is not None and mesh.explicit_axes:
        spec = _spec(_splits(x.shape, mesh), mesh.explicit_axes)
        x = jax.sharding.reshard(x, jax.NamedSharding(mesh, spec))
    return _constrained(x, mesh) if mesh is not None and mesh.auto_axes else x


def _whole_matrices(x: Array, splits: dict[str, int], names: tuple[str, ...]) -> Array:
    """From a piece of every matrix, to all of this device's share of them."""
    for name in reversed(names):
        if name in splits:
            x = jax.lax.all_to_all(x, name, 0, splits[name], tiled=True)
        else:
            share = len(x) // jax.lax.axis_size(name)
            x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(name) * share, share)
    return x


def _pieces(x: Array, splits: dict[str, int], names: tuple[str, ...]) -> Array:
    """The inverse of `_whole_matrices`."""
    for name in names:
        if name in splits:
            x = jax.lax.all_to_all(x, name, splits[name], 0, tiled=True)
        else:
            x = jax.lax.all_gather(x, name, tiled=True)
    return x


def divided(rule: Callable[..., Tree], batches: Tree, shared: dict[str, Array], mesh: Any) -> Tree:
    """`rule(*batches, **shared)`, each device taking whole matrices from every batch.

    The rule returns arrays shaped like its first and last arguments. The exchange is spelled out
    because the compiler would gather the batch, and run a QR or an `eigh` whole on every device.
    Without rewrites it is left to the compiler, so that `train_step` can take a layer at a time.
    """
    if mesh is None or not settings().rewrites:
        return by_first_axis(functools.partial(rule, **shared), batches)
    count, names = len(batches[0]), _free_axes(mesh)
    splits = jax.tree.map(lambda x: _splits(x.shape, mesh), batches)
    specs = jax.tree.map(lambda _, split: _spec(split, names), batches, splits)

    def local(batches: Tree, shared: dict[str, Array]) -> Tree:
        def taken(x: Array, split: dict[str, int]) -> Array:
            padded = jnp.pad(x, [(0, -count % _devices(mesh)), (0, 0), (0, 0)])
            return _whole_matrices(padded, split, names)

        results = rule(*jax.tree.map(taken, batches, splits), **shared)
        return jax.tree.map(
            lambda x, split: _pieces(x, split, names)[:count], results, (splits[0], splits[-1])
        )

    return jax.shard_map(
        local,
        in_specs=(specs, jax.P()),
        out_specs=(specs[0], specs[-1]),
        axis_names=set(names),
        check_vma=False,
    )(batches, shared)
