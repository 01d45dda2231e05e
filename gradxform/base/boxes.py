"""The boxes that Flax puts around parameters: NNX's `Variable`, and Linen's `Partitioned`.

A box is a pytree node with one array in it, and metadata that names that array's axes. Flax is not
imported, so a box is known by its methods.
"""

from typing import Any

import jax

from gradxform.base.types import Tree

_AXIS_NAMES = ("out_sharding", "optimizer_sharding", "sharding_names")


def is_variable(node: Any) -> bool:
    """Whether `node` is a box of NNX, which `nnx.Optimizer` gives to `init` but not to `update`."""
    return hasattr(type(node), "get_metadata")


def is_box(node: Any) -> bool:
    """Whether `node` is a box of either kind."""
    return is_variable(node) or hasattr(type(node), "unbox")


def content(box: Any) -> Any:
    """What a box holds."""
    return next(iter(jax.tree.leaves(box, lambda node: node is not box)), None)


def bare(tree: Tree) -> Tree:
    """`tree` without any boxes."""
    return jax.tree.map(lambda x: content(x) if is_box(x) else x, tree, is_leaf=is_box)


def unboxed(tree: Tree) -> Tree:
    """`tree` without NNX's boxes: the form in which it is the same in `init` and `update`."""
    return jax.tree.map(lambda x: content(x) if is_variable(x) else x, tree, is_leaf=is_variable)


def boxed_like(box: Any, value: Any) -> Any:
    """`value` in a copy of `box`, if it has as many axes. Those of another length lose their name.

    A host splits an array along each named axis, which a shorter axis might not allow.
    """
    shape = jax.numpy.shape(content(box))
    if getattr(value, "ndim", None) != len(shape):
        return value
    new = jax.tree.map(lambda _: value, box)
    if value.shape == shape:
        return new

    def kept(names: Any) -> tuple[Any, ...]:
        return tuple(
            x if a == b else None for x, a, b in zip(names, shape, value.shape, strict=False)
        )

    if not is_variable(box):
        return new.replace(names=kept(new.names)) if hasattr(new, "names") else value
    for key, names in box.get_metadata().items():
        if key in _AXIS_NAMES and names is not None:
            new.set_metadata(key, kept(getattr(names, "spec", names)))
    return new
