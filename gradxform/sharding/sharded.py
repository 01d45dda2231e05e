"""One model whose leaves are split among the devices of a `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, require
from gradxform.base.settings import settings, using
from gradxform.base.shards import Shard, Split, manual_axes, split_of, varying_axes
from gradxform.base.trees import (
    Leaves,
    all_numeric,
    for_each_copy,
    gradient_point,
    leaf_paths,
    structure_of,
)
from gradxform.base.types import AnyTransformation, GradientTransformation, Tree
from gradxform.core.finishing import finished, half_precision_steps
from gradxform.core.pair import stage, transformation
from gradxform.core.roles import LeafRole, leaf_roles
from gradxform.jaxpr import on_shards
from gradxform.sharding.placing import bare_paths, per_leaf, state_types
from gradxform.storage.sparse import is_sparse


class _Layout:
    """How the parameters, and the trees that go with them, are split in this `shard_map`."""

    def __init__(self, specs: Tree, params: Tree, init: Callable[[Tree], Any]) -> None:
        mesh = jax.sharding.get_abstract_mesh()
        unknown = sorted(_named_axes(specs) - set(mesh.axis_names))
        require(not unknown, f"`specs` name {unknown}, but the mesh has {mesh.axis_names}.")
        self.specs, self.axes = specs, _named_axes(specs) & set(mesh.manual_axes)
        self.params = self.checked(params, self.splits(params), "params")
        splits = [x.split for x in jax.tree.leaves(self.params, _is_shard)]
        self.state = state_types(init, _whole(self.params), splits, mesh)

    def split(self, spec: Any, ndim: int) -> Split:
        """A spec, less the axes that the compiler still looks after."""
        split = split_of(spec or (), ndim)
        require(not any(split[ndim:]), f"a leaf has {ndim} axes, too few for its spec {spec}.")
        return tuple(tuple(x for x in names if x in self.axes) for names in split[:ndim])

    def splits(self, tree: Tree) -> list[Split]:
        """The split of each leaf of a tree like the parameters."""
        specs = for_each_copy(tree, gradient_point(self.specs))
        pairs = zip(per_leaf(specs, tree, "specs"), jax.tree.leaves(tree), strict=True)
        return [self.split(spec, jnp.ndim(x)) for spec, x in pairs]

    def checked(self, tree: Tree, splits: list[Split], name: str) -> Tree:
        """`tree` with a `Shard` for each leaf. Refuses replicas that may differ."""
        shards = list(map(Shard, jax.tree.leaves(tree), splits))
        for k, shard in enumerate(shards):
            if stray := sorted((varying_axes(shard.value) & self.axes) - shard.axes):
                raise Refusal(
                    f"`{name}{leaf_paths(tree)[k]}` varies over {stray[0]!r}, but by `specs` it is "
                    f"not split there. Correct its spec, or add up or average its replicas, as in "
                    f"`jax.lax.pmean(x, {stray[0]!r})`."
                )
        return structure_of(tree).unflatten(shards)

    def gradients(self, updates: Tree, name: str) -> Tree:
        """The shards of gradients. A leading axis of examples is whole."""
        leaves, splits = Leaves(updates, name), []
        for k, (g, p) in enumerate(
            zip(leaves.values, leaves.align_params(self.params), strict=True)
        ):
            if is_sparse(g) and p.axes:
                raise Refusal(
                    "SparseRows cannot update a table that `shard_map` has split. Call `update` "
                    "outside `shard_map`, under `jit`, or pass `leaf.to_dense()`."
                ).at(leaves.label(k))
            for x in jax.tree.leaves(g):
                padded = ((),) * jnp.ndim(x) + p.split
                splits.append(padded[len(p.split) :])
        return self.checked(updates, splits, name)

    def argument(self, name: str, value: Any, updates: Tree) -> Tree:
        """The shards of an extra argument, which is split only if it is like the gradients."""
        if structure_of(value) == structure_of(updates) and _shapes(value) == _shapes(updates):
            return self.gradients(value, name)
        return self.checked(value, [Shard.whole(x).split for x in jax.tree.leaves(value)], name)

    def state_shards(self, state: Any) -> Any:
        """The shards of the state. A leaf may also be whole on every device."""
        splits = []
        for path, x in zip(bare_paths(state), jax.tree.leaves(state), strict=True):
            shard, kind = Shard.whole(x), self.state.get(path)
            if kind is not None and len(kind.shape) == jnp.ndim(x):
                if kind.shape != jnp.shape(x) or varying_axes(x) & self.axes:
                    shard = Shard(x, self.split(kind.sharding.spec, jnp.ndim(x)))
                require(
                    shard.whole_type.shape == kind.shape or path.endswith(".scales"),
                    f"`state{path}` should be a shard of shape {kind.shape} under "
                    f"{kind.sharding.spec}, but has shape {jnp.shape(x)}. Take its spec from "
                    "`state_shardings` of this transformation.",
                )
            splits.append(shard.split)
        return self.checked(state, splits, "state")

    def run(self, function: Any, shards: Any, splits: Callable[[Any], list[Split]]) -> Any:
        """`function(*shards)` as on whole arrays. `splits` says how to split what it returns."""
        with using(shards=_named_axes(self.specs)):
            program, results = jax.make_jaxpr(function, return_shape=True)(*_whole(shards))
            if stray := sorted(varying_axes(*program.consts) & self.axes):
                raise Refusal(f"a hyperparameter varies over {stray[0]!r}, which splits one model.")
            values = on_shards(program, jax.tree.leaves(shards, _is_shard), splits(results))
        return structure_of(results).unflatten(values)


def _are_leaves_whole() -> bool:
    """Whether this is outside `shard_map`, or an outer `sharded` has seen to the shards."""
    return not manual_axes() or settings().shards is not None


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def _whole(shards: Tree) -> Tree:
    return jax.tree.map(lambda x: x.whole_type, shards, is_leaf=_is_shard)


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [jnp.shape(x) for x in jax.tree.leaves(tree)]


def _named_axes(specs: Tree) -> frozenset[str]:
    return frozenset().union(*(x for spec in jax.tree.leaves(specs) for x in split_of(spec, 0)))


def _uncallable(name: str, value: Any) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise Refusal(
            f"cannot call `{name}` inside `shard_map`: it takes shards, and the members of "
            "`sharded` see whole leaves. Call `update` outside `shard_map`, under `jit`."
        )

    return refuse if callable(value) else value


@transformation
def sharded(inner: AnyTransformation, specs: Tree) -> GradientTransformation:
    """Inside `shard_map`, give each device its shard of what `inner` gives on the whole model.

    Norms, factored moments, finiteness checks, noise and orthogonalisation become global, also in
    members from other libraries. Make it the outermost wrapper. The state is split as
    `state_shardings` says. Outside `shard_map` it changes no numbers.

    Args:
        inner: The transformation.
        specs: The parameters' partition specs, in their structure or a prefix of it. Along a mesh
            axis that none names, devices work on their own: `jax.P()` is a model for each.
    """
    require(
        all(isinstance(spec, jax.P) for spec in jax.tree.leaves(specs)),
        f"`specs` must be partition specs, such as `jax.P('model')`, but is {specs!r}.",
    )
    member, axes = stage(inner), _named_axes(specs)

    def whole_init(params: Tree) -> Any:
        with using(shards=settings().shards or axes):
            return member.init(params)

    def init(params: Tree) -> Any:
        if _are_leaves_whole():
            return whole_init(params)
        layout = _Layout(specs, params, whole_init)

        def splits(state: Any) -> list[Split]:
            kinds = [layout.state[path] for path in bare_paths(state)]
            return [layout.split(kind.sharding.spec, len(kind.shape)) for kind in kinds]

        return layout.run(whole_init, (layout.params,), splits)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if _are_leaves_whole():
            with using(shards=settings().shards or axes):
                return member.update(updates, state, params, **extra)
        model = updates if params is None else params
        require(
            params is not None or not any(map(is_sparse, Leaves(updates).values)),
            "needs the parameters beside SparseRows: call `update(grads, state, params)`.",
        )
        layout = _Layout(specs, model, whole_init)
        arrays = {k: layout.argument(k, x, updates) for k, x in extra.items() if all_numeric(x)}
        others = {k: _uncallable(k, x) for k, x in extra.items() if k not in arrays}
        held = layout.state_shards(state)

        def step(updates: Tree, state: Any, params: Tree, arrays: Any) -> tuple[Tree, Any]:
            new, state = member.update(updates, state, params, **arrays, **others)
            if steps := half_precision_steps(member.traits, state, updates, params).inexact:
                # Rounding noise needs each entry's place in the whole leaf.
                new = finished(new, state, params, updates, steps)
            require(
                params is not None or _shapes(new) == _shapes(updates),
                "needs the parameters for these gradients: call `update(grads, state, params)`.",
            )
            return new, state

        def splits(results: Any) -> list[Split]:
            return layout.splits(results[0]) + [x.split for x in jax.tree.leaves(held, _is_shard)]

        point = None if params is None else layout.params
        return layout.run(step, (layout.gradients(updates, "updates"), held, point, arrays), splits)

    def roles(params: Tree) -> dict[str, LeafRole]:
        own = leaf_roles(member.traits.yields, params)
        if _are_leaves_whole():
            return own
        return {path: "exact step" if role == "step" else role for path, role in own.items()}

    return member.wrapped(init, update, yields=roles, takes_sparse_rows=True)
