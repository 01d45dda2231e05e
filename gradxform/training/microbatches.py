"""The gradient of a whole batch, from one piece of it at a time, in a single accumulator."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, require
from gradxform.base.numerics import cast, is_inexact, widen
from gradxform.base.shards import split_of, varied, varying_axes
from gradxform.base.trees import is_leaf, shape_of
from gradxform.base.types import Array, Tree
from gradxform.jaxpr import may_rewrite, update_in_backward
from gradxform.storage.sparse import is_sparse
from gradxform.training.objective import Objective, filled_from

Batch: TypeAlias = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Microbatched:
    """An `Objective` that sees `count` pieces of the batch in turn. Arguments are `train_step`'s.

    With `in_backward`, the last piece runs after the loop, where an update can join its pass.
    """

    objective: Objective
    count: int
    weight: Callable[..., Any] | None
    data_axes: tuple[str, ...]
    in_backward: bool

    def __call__(self, params: Tree, batch: Batch) -> tuple[Array, None]:
        """The value alone, for a stage that evaluates the loss again."""
        pieces = self._cut(batch)
        value = jax.checkpoint(lambda x: self.objective(params, filled_from(x, batch))[0])
        return _mean(jax.lax.map(value, pieces)[None], self._shares(pieces, batch, ())[None]), None

    def gradient(self, params: Tree, batch: Batch, factor: Any) -> tuple[Tree, Any]:
        """As `Objective.gradient`."""
        grads, (values, auxes), shares = self._on_mesh(params, batch, factor)
        grads = jax.tree.map(_in_dtype_of, grads, params, is_leaf=is_leaf)
        whole = auxes
        if any(x.ndim > 2 for x in jax.tree.leaves(auxes)):
            whole = jax.eval_shape(lambda: self.objective(params, batch)[1])
        aux = jax.tree.map(lambda x, like: _merged(x, like, shares), auxes, whole)
        return grads, (_mean(values, shares), aux)

    def _on_mesh(self, params: Tree, batch: Batch, factor: Any) -> tuple[Tree, Any, Array]:
        """`_summed`. Where devices have whole parameters, each sums its own pieces first."""
        examples, size = _examples(batch), self._size(batch)
        mesh = _mesh_of((examples, params))
        axes = self.data_axes or _explicit_data_axes(params, examples)
        if mesh.empty or not axes:
            return self._summed(params, batch, factor, ())
        require(
            set(axes) <= set(mesh.axis_names),
            f"`data_axes` is {axes}, but the mesh has the axes {mesh.axis_names}.",
        )

        def local(params: Tree, examples: Tree, factor: Any) -> Any:
            return self._summed(params, filled_from(examples, batch), factor, axes)

        split, whole = jax.P(axes), jax.P()
        specs: Any = {"in_specs": (whole, split, whole), "out_specs": (whole, split, split)}
        mapped = jax.shard_map(local, mesh=mesh, axis_names=set(axes), check_vma=False, **specs)
        devices = math.prod(mesh.shape[name] for name in axes)
        require(
            size % (devices * self.count) == 0,
            f"a batch of {size} does not divide into {self.count} micro-batches on each of "
            f"{devices} devices. Make it a multiple of {devices * self.count}.",
        )
        if self.data_axes:
            return mapped(params, examples, factor)
        # A loss that names those axes cannot run inside `shard_map`. Any other error comes again.
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            return mapped(params, examples, factor)
        return self._summed(params, batch, factor, ())

    def _summed(self, params: Tree, batch: Batch, factor: Any, axes: tuple[str, ...]) -> Any:
        """The gradient, and each piece's `(value, aux)` and share, in shape `(1, count, ...)`."""
        pieces = self._cut(batch)
        shares = self._shares(pieces, batch, axes)
        # Inside the caller's `shard_map`, JAX would sum the gradient of a replica at each piece.
        replicated = varying_axes(*jax.tree.leaves(pieces))
        local = jax.tree.map(lambda p: varied(p, replicated), params)

        def backward(piece: Tree, share: Array) -> tuple[Tree, Any]:
            scale = share if factor is None else share * factor
            grads, result = self.objective.gradient(local, filled_from(piece, batch), scale)
            if self.weight is not None:  # The mean over no tokens is NaN.
                grads = jax.tree.map(lambda g: _zero_unless(share != 0, g), grads)
            return _only(grads, sparse=False), (_only(grads, sparse=True), result)

        def added(total: Tree, grads: Tree, rest: Any) -> tuple[Tree, Any]:
            return jax.tree.map(lambda x, g: x + widen(g), total, grads), rest

        def add_piece(total: Tree, inputs: Any) -> tuple[Tree, Any]:
            if may_rewrite():
                return update_in_backward(lambda _: backward(*inputs), added, total)
            return added(total, *backward(*inputs))

        def zeros(p: Any, g: Any) -> Any:
            return None if g is None else jnp.zeros_like(widen(p))

        inputs = pieces, shares
        last = jax.tree.map(lambda x: x[-1], inputs)
        dense = jax.tree.map(lambda p: p if is_inexact(p) else None, local)
        if self.objective.tables is not None:
            dense = jax.eval_shape(backward, *last)[0]
        total = jax.tree.map(zeros, local, dense)
        if self.in_backward and not axes:
            total, rest = jax.lax.scan(add_piece, total, jax.tree.map(lambda x: x[:-1], inputs))
            total, final = added(total, *backward(*last))
            rest = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), rest, final)
        else:
            total, rest = jax.lax.scan(add_piece, total, inputs)

        def reduced(p: Any, g: Any, rows: Any) -> Any:
            over = (*axes, *sorted(replicated - varying_axes(p)))
            if rows is None:
                return jax.lax.psum(g, over) if over and g is not None else g
            return jax.lax.all_gather(rows, over, tiled=True) if over else rows

        grads = jax.tree.map(reduced, params, total, rest[0])
        return grads, *jax.tree.map(lambda x: x[None], (rest[1], shares))

    def _size(self, batch: Batch) -> int:
        leaves = jax.tree.leaves_with_path(_examples(batch))
        sizes = {f"batch{jax.tree_util.keystr(path)}": len(x) for path, x in leaves}
        require(
            len(set(sizes.values())) == 1,
            f"with `microbatches`, the batch needs arrays whose first axes have one length, but "
            f"the lengths are {sizes}. Scalars and typed random keys go whole to every piece; let "
            "the loss close over anything else that is shared.",
        )
        size = next(iter(sizes.values()))
        require(
            size and size % self.count == 0,
            f"a batch of {size} does not divide into {self.count} micro-batches. Pad it, and give "
            "the padding no `weight`.",
        )
        return size

    def _cut(self, batch: Batch) -> Tree:
        """Piece `i` has every `count`th example from `i` on, so none moves to another device."""

        def cut(x: Array) -> Array:
            return jnp.swapaxes(x.reshape(len(x) // self.count, self.count, *x.shape[1:]), 0, 1)

        return jax.tree.map(cut, _examples(batch))

    def _shares(self, pieces: Tree, batch: Batch, axes: tuple[str, ...]) -> Array:
        """Each piece's part in the mean."""
        weights, weight = jnp.ones(self.count), self.weight
        if weight is not None:
            weights = jax.lax.map(lambda x: jnp.asarray(weight(*filled_from(x, batch))), pieces)
            require(
                weights.ndim == 1,
                f"`weight` must return one number for a piece, but gave shape {weights.shape[1:]}.",
            )
            weights = weights.astype(float)
        total = jax.lax.psum(weights.sum(), axes)
        return weights / jnp.where(total == 0, 1, total)


def _examples(batch: Batch) -> Tree:
    """The arrays that run over examples, with `None` for the rest."""
    return jax.tree.map(lambda x: x if shape_of(x) else None, batch)


def _mesh_of(tree: Tree) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def _explicit_data_axes(params: Tree, examples: Tree) -> tuple[str, ...]:
    """The axes that split every array of the batch and no parameter, where types show that."""

    def splits(tree: Tree) -> list[tuple[tuple[str, ...], ...]]:
        return [split_of(jax.typeof(x).sharding.spec, x.ndim) for x in jax.tree.leaves(tree)]

    first, *others = {split[0] for split in splits(examples)}
    is_model_split = any(set(first) & set(names) for split in splits(params) for names in split)
    return () if others or is_model_split else first


def _only(grads: Tree, sparse: bool) -> Tree:
    return jax.tree.map(lambda g: g if is_sparse(g) == sparse else None, grads, is_leaf=is_leaf)


def _zero_unless(condition: Array, x: Any) -> Any:
    return jnp.where(condition, x, jnp.zeros((), x.dtype)) if is_inexact(x) else x


def _in_dtype_of(g: Any, p: Any) -> Any:
    return g if g is None or is_sparse(g) else cast(g, p.dtype)


def _mean(parts: Array, shares: Array) -> Array:
    shares = jnp.expand_dims(shares, range(2, parts.ndim))
    return cast((_zero_unless(shares != 0, widen(parts)) * shares).sum((0, 1)), parts.dtype)


def _merged(parts: Array, whole: Any, shares: Array) -> Array:
    """One leaf of `aux`, from that of each device's pieces. `whole` has its shape for the batch."""
    if grown := [k for k, size in enumerate(parts.shape[2:]) if size != whole.shape[k]]:
        axis, size = grown[0], parts.shape[2 + grown[0]]
        if grown[1:] or size * shares.size != whole.shape[axis]:
            raise Refusal(f"pieces of `aux` of shape {parts.shape[2:]} do not make {whole.shape}.")
        return jnp.moveaxis(parts, (0, 1), (axis, axis + 2)).reshape(whole.shape)
    if is_inexact(parts):
        return _mean(parts, shares)
    require(
        jax.dtypes.issubdtype(parts.dtype, jnp.integer),
        f"`aux` holds a {parts.dtype}, which has no mean or sum over micro-batches. Return a float "
        "to average, an integer to add up, or an entry for each example.",
    )
    return parts.sum((0, 1))
