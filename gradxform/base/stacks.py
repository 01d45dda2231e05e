"""The axes that count layers, as `stacked` declares them to the stages inside it."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.numerics import dtype_of
from gradxform.base.settings import settings, using
from gradxform.base.shards import spec_of, split_of
from gradxform.base.trees import Leaves, shape_of, slash_paths
from gradxform.base.types import Tree


def layer_axes(tree: Tree) -> list[tuple[int, ...]]:
    """For each of `Leaves(tree)`, the axes that count its layers, in order. Most have none."""
    stacks = dict(settings().stacks)
    if not stacks:
        return [()] * len(Leaves(tree).values)

    def find(path: str) -> tuple[int, ...]:
        # A wrapper may have made several leaves of one, such as its real and imaginary part.
        while path and path not in stacks:
            path = path.rpartition("/")[0]
        return stacks.get(path, ())

    return list(map(find, slash_paths(tree)))


def one_layer_of(tree: Tree) -> Tree:
    """`tree`, with an abstract array of one layer's shape in the place of each stacked leaf."""
    if not settings().stacks:
        return tree

    def layer(leaf: Any, axes: tuple[int, ...]) -> Any:
        shape = [size for k, size in enumerate(shape_of(leaf)) if k not in axes]
        return jax.ShapeDtypeStruct(shape, dtype_of(leaf)) if axes and leaf is not None else leaf

    leaves = Leaves(tree)
    return leaves.rebuild(map(layer, leaves.values, layer_axes(tree)))


def on_one_layer(function: Callable[[Tree], Any], model: Tree) -> Any:
    """`function(one_layer_of(model))`, which takes that for a whole model without stacks."""
    layer = one_layer_of(model)
    with using(stacks=frozenset(), model=None):
        return function(layer)


def over_layers(function: Callable[..., Tree], axes: tuple[int, ...]) -> Callable[..., Tree]:
    """`function` of one layer's arrays, as a function of their stacks. It is traced once.

    An array with too few axes for the layers' place, such as a norm for each, has them last.
    """
    if not axes:
        return function
    within, axis = over_layers(function, axes[:-1]), axes[-1]

    def place(x: Any) -> int:
        return min(axis, x.ndim - 1)

    def mapped(*stacks: Tree) -> Tree:
        first = jax.tree.leaves(stacks)[0]
        stacks = jax.tree.map(lambda x: _layers_split_like(x, place(x), first, axis), stacks)
        places, results = jax.tree.map(place, stacks), 0
        with using(layer_maps=settings().layer_maps + 1), _on_mesh_of(first, axis):
            if axis:  # Left where they lie, the layers need no transposes.
                results = jax.tree.map(place, jax.eval_shape(jax.vmap(within, places), *stacks))
            return jax.vmap(within, places, results)(*stacks)

    return mapped


def _on_mesh_of(x: Any, axis: int) -> Any:
    """A context in which `vmap` can split a constant along with the layers of `x`."""
    sharding = jax.typeof(x).sharding
    is_split = split_of(sharding.spec, x.ndim)[axis]
    return jax.sharding.use_abstract_mesh(sharding.mesh) if is_split else contextlib.nullcontext()


def _layers_split_like(x: Any, axis: int, model: Any, its_axis: int) -> Any:
    """On Explicit mesh axes, `vmap` needs the layers of all its arguments on the same devices."""
    sharding = jax.typeof(model).sharding
    names = split_of(sharding.spec, model.ndim)[its_axis]
    split = split_of(jax.typeof(x).sharding.spec, x.ndim)
    if split[axis] == names:
        return x
    rest = [tuple(name for name in own if name not in names) for own in split]
    spec = spec_of((*rest[:axis], names, *rest[axis + 1 :]))
    return jax.sharding.reshard(x, sharding.update(spec=spec))
