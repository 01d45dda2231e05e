"""Where the state belongs, given where the parameters are."""

import math
from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.boxes import unboxed
from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.shards import Split, spec_of, split_of
from gradxform.base.trees import leaf_paths, numeric_part, structure_of
from gradxform.base.types import GradientTransformation, Tree


def per_leaf(prefix: Tree, tree: Tree, name: str) -> list[Any]:
    """For each of `jax.tree.leaves(tree)`, the spec or sharding that `prefix` has above it."""

    def is_entry(node: Any) -> bool:
        return node is None or isinstance(node, jax.P)

    prefix, tree = unboxed(prefix), unboxed(tree)
    try:
        subtrees = structure_of(prefix, is_entry).flatten_up_to(tree)
    except (ValueError, TypeError):
        raise Refusal(
            f"`{name}` must have the parameters' structure or a prefix of it, but is "
            f"{structure_of(prefix, is_entry)}, and they are {structure_of(tree)}."
        ) from None
    pairs = zip(jax.tree.leaves(prefix, is_entry), subtrees, strict=True)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def bare_paths(state: Any) -> list[str]:
    """The path of each leaf, whether or not Flax NNX has boxed it."""
    return leaf_paths(unboxed(state))


def state_types(
    init: Callable[[Tree], Any], params: Tree, splits: list[Split], mesh: Any
) -> dict[str, Any]:
    """The shape and sharding of each leaf of the state, as JAX works them out on Explicit axes."""
    kinds = (jax.sharding.AxisType.Explicit,) * len(mesh.axis_names)
    mesh = jax.sharding.AbstractMesh(mesh.axis_sizes, mesh.axis_names, kinds)
    placed = structure_of(params).unflatten(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec_of(split)))
        for x, split in zip(jax.tree.leaves(params), splits, strict=True)
    )
    found: dict[str, Any] = {}

    def trace(params: Tree) -> None:
        state = init(params)
        found.update(zip(bare_paths(state), map(jax.typeof, jax.tree.leaves(state)), strict=True))

    with jax.sharding.use_abstract_mesh(mesh):
        jax.eval_shape(trace, placed)
    return found


def _count(names: tuple[str, ...], mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _also_split(split: Split, shape: tuple[int, ...], name: str, mesh: Any) -> Split:
    """`split`, with the mesh axis `name` on the first axis that it divides."""
    if not any(name in names for names in split):
        for k, names in enumerate(split):
            if shape[k] % _count((*names, name), mesh) == 0:
                return (*split[:k], (*names, name), *split[k + 1 :])
    return split


def state_shardings(
    tx: GradientTransformation,
    params: Tree,
    shardings: Tree = None,
    *,
    split_over: str | tuple[str, ...] = (),
) -> Any:
    """A `NamedSharding` for each leaf of `tx.init(params)`, which is not allocated.

    Moments are split like their parameter, factored moments and block scales take the matching
    part of its split, and step counts are replicated.

    Args:
        tx: The transformation.
        params: Arrays, or `jax.ShapeDtypeStruct`s.
        shardings: `NamedSharding`s in the parameters' structure or a prefix; by default, their own.
        split_over: Mesh axes that split the state even where they do not split the parameter, as
            in ZeRO-1 (Rajbhandari et al., 2020). Each takes the first axis that it divides.
    """
    with blaming("state_shardings"):
        params = numeric_part(params)
        leaves = jax.tree.leaves(params)
        given = [getattr(x, "sharding", None) for x in leaves]
        given = given if shardings is None else per_leaf(shardings, params, "shardings")
        meshes = {each.mesh for each in given if isinstance(each, jax.NamedSharding)}
        require(
            len(meshes) == 1,
            f"the parameters must be on one mesh, but are on {len(meshes)}. Give them "
            "`NamedSharding`s, or pass those as `shardings`. Call this outside `jit`.",
        )
        (mesh,), extra = meshes, split_of([split_over], 1)[0]
        require(
            set(extra) <= set(mesh.axis_names),
            f"`split_over` is {split_over!r}, but the mesh has the axes {mesh.axis_names}.",
        )

    shapes, splits = [], []
    for leaf, sharding in zip(leaves, given, strict=True):
        shape, spec = jax.numpy.shape(leaf), getattr(sharding, "spec", jax.P())
        dtype, split = jax.numpy.result_type(leaf), split_of(spec, len(shape))
        for name in extra:
            split = _also_split(split, shape, name, mesh)
        shapes.append(jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec)))
        splits.append(split)
    params = structure_of(params).unflatten(shapes)
    found = state_types(tx.init, params, splits, mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.eval_shape(tx.init, params)

    def sharding_of(path: Any, x: Any) -> Any:
        # How `init` packs and blocks depends on the mesh, so its real shapes have the last word.
        spec = found[path].sharding.spec if path in found else ()
        split = [
            names if size % _count(names, mesh) == 0 else ()
            for names, size in zip(split_of(spec, 0), x.shape, strict=False)
        ]
        is_offloaded = path in found and found[path].memory_space == jax.memory.Space.Host
        kind = "pinned_host" if is_offloaded else None
        return jax.NamedSharding(mesh, spec_of(tuple(split)), memory_kind=kind)

    return structure_of(state).unflatten(
        map(sharding_of, bare_paths(state), jax.tree.leaves(state))
    )
