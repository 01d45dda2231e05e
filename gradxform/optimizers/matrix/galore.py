"""Optimizer state in a low-rank subspace of each matrix."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.extend import (
    AnyTransformation,
    Array,
    Count,
    GradientTransformation,
    Leaves,
    Mask,
    NonNegative,
    Rate,
    Refusal,
    Stage,
    Tree,
    bare,
    bounded_or_nan,
    cast,
    chain,
    checked_updates,
    gradient_point,
    is_inexact,
    is_leaf,
    is_trained,
    layer_axes,
    mesh_of,
    replicated,
    require,
    require_state,
    require_whole,
    safe_increment,
    shape_of,
    spread,
    square_limit,
    stage,
    transformation,
    unboxed,
    unless_chosen,
    when,
    widen,
    working_dtype,
    zero_count,
)
from gradxform.optimizers.adaptive.adam import scale_by_adam
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights

Side: TypeAlias = Literal["shorter", "longer"]


class GaLoreDimensionNumbers(NamedTuple):
    """Which axes of a leaf make up a matrix's rows, and which its columns. They cover all axes."""

    reduction_axis: int | Sequence[int] = 0
    output_axis: int | Sequence[int] = 1


class GaLoreState(NamedTuple):
    """The step count, the base's state, and each matrix's basis; a zero for any other leaf."""

    count: Array  # type: ignore[assignment]
    base_optimizer_state: Any
    projector: Tree


def _whole(x: Array) -> Any:
    """On Explicit mesh axes, the sharding that gives every device all of an array."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def _gathered(x: Array) -> Array:
    return replicated(x if _whole(x) is None else jax.sharding.reshard(x, _whole(x)))


def _spread(small: Array, leaf: Array) -> Array:
    """A matrix of state, split over the mesh that `leaf` is on."""
    mesh = mesh_of(leaf)
    return small if mesh is None else spread(small[None], mesh)[0]


class _Matrix(NamedTuple):
    """A leaf as a matrix. Only the small factors are reshaped, so the leaf stays sharded."""

    shape: tuple[int, ...]
    rows: list[int]
    columns: list[int]
    is_left: bool
    rank: int

    def _sizes(self, axes: list[int]) -> list[int]:
        return [self.shape[axis] for axis in axes]

    @property
    def basis_shape(self) -> tuple[int, int]:
        return math.prod(self._sizes(self.rows if self.is_left else self.columns)), self.rank

    @property
    def low_shape(self) -> tuple[int, int]:
        other = math.prod(self._sizes(self.columns if self.is_left else self.rows))
        return (self.rank, other) if self.is_left else (other, self.rank)

    def _unfolded(self, basis: Array) -> tuple[Array, list[int], list[int], list[int]]:
        """The basis with axes as in the leaf, its labels, and the small labels and shape."""
        label, side = len(self.shape), self.rows if self.is_left else self.columns
        low = [label, *self.columns] if self.is_left else [*self.rows, label]
        shape = [(*self.shape, self.rank)[axis] for axis in low]
        return basis.reshape(*self._sizes(side), self.rank), [*side, label], low, shape

    def basis(self, g: Array) -> Array:
        """The leading singular vectors, as columns."""
        g = _gathered(bounded_or_nan(jax.lax.stop_gradient(g)))
        matrix = g.transpose(self.rows + self.columns).reshape(
            math.prod(self._sizes(self.rows)), -1
        )
        left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
        return left[:, : self.rank] if self.is_left else right[: self.rank].T

    def project(self, g: Array, basis: Array) -> Array:
        basis, side, low, _ = self._unfolded(basis)
        axes = list(range(g.ndim))
        # A shrunken basis keeps the sums finite. Capping `g` instead would take a copy of it.
        room = 2.0 ** (self.basis_shape[0].bit_length() // 2 + 2)
        product = _einsum(basis.conj() / room, side, g, axes, low, out_sharding=_whole(g))
        product = bounded_or_nan(product, square_limit(g) / room) * room
        return _spread(replicated(product.reshape(self.low_shape)), g)

    def restore(self, small: Array, basis: Array, like: Array) -> Array:
        basis, side, low, shape = self._unfolded(basis)
        sharding = None if _whole(like) is None else jax.typeof(like).sharding
        axes = list(range(like.ndim))
        return _einsum(
            basis, side, _gathered(small).reshape(shape), low, axes, out_sharding=sharding
        )


def _einsum(*operands: Any, out_sharding: Any) -> Array:
    return jnp.einsum(*operands, precision=unless_chosen("highest"), out_sharding=out_sharding)


def _matrix(leaf: Any, numbers: Any, rank: int, side: Side) -> _Matrix | None:
    shape = shape_of(leaf)
    if numbers is None or not is_inexact(leaf) or len(shape) < 2 or 0 in shape:
        return None
    require_whole(leaf)
    rows, columns = ([int(a + len(shape) * (a < 0)) for a in np.ravel(axes)] for axes in numbers)
    require(
        bool(rows and columns) and sorted(rows + columns) == list(range(len(shape))),
        f"{numbers} must name each axis of the shape {shape} once. Give this leaf its own "
        "`weight_dimension_numbers`, or `None`.",
    )
    height, width = (math.prod(shape[axis] for axis in axes) for axes in (rows, columns))
    is_left = height <= width if side == "shorter" else height >= width
    return _Matrix(shape, rows, columns, is_left, min(int(rank), height, width))


def _is_numbers(node: Any) -> bool:
    return node is None or getattr(node, "_fields", ()) == GaLoreDimensionNumbers._fields


def _numbers_by_leaf(numbers: Any, tree: Tree) -> list[Any]:
    tree = unboxed(tree)
    if numbers is None:
        leaves = Leaves(tree).values
        return [GaLoreDimensionNumbers() if len(shape_of(x)) == 2 else None for x in leaves]
    if callable(numbers) and type(numbers) is not type(tree):
        numbers = numbers(tree)
    specs, structure = (
        jax.tree.leaves(numbers, _is_numbers),
        jax.tree.structure(numbers, _is_numbers),
    )
    reason = (
        "`weight_dimension_numbers` must hold a `GaLoreDimensionNumbers` or `None` for each "
        "parameter, or for a prefix of their tree."
    )
    require(all(map(_is_numbers, specs)), reason)
    try:
        subtrees = structure.flatten_up_to(tree)  # type: ignore[attr-defined]
    except (ValueError, TypeError):
        raise Refusal(reason) from None
    pairs = zip(specs, subtrees, strict=True)
    return [spec for spec, subtree in pairs for _ in jax.tree.leaves(subtree, is_leaf)]


@transformation
def scale_by_galore(
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: NonNegative = 1.0,
    base_optimizer: AnyTransformation | None = None,
    weight_dimension_numbers: Any = None,
    *,
    side: Side = "shorter",
) -> GradientTransformation:
    """Run a base transformation on each matrix's gradient within its leading singular subspace.

        P = the first `rank` left singular vectors of G        renewed every update_proj_gap steps
        update = scale P base(Pᵀ G)

    A tall matrix is projected from the right instead. Other leaves go to the base as they are.

    Zhao et al., "GaLore: memory-efficient LLM training by gradient low-rank projection", 2024.

    Args:
        rank: The subspace's dimension, at most the matrix's shorter side.
        update_proj_gap: The number of steps from one singular value decomposition to the next.
        scale: Multiplies the updates of projected leaves.
        base_optimizer: A stage that does not read the parameters; by default, `scale_by_adam()`.
        weight_dimension_numbers: A `GaLoreDimensionNumbers`, or `None` to leave a leaf out, in the
            parameters' structure or a prefix of it; or a function that makes them from the
            parameters. By default, the leaves with two axes are projected.
        side: Which side of a matrix is reduced to `rank`. `"longer"` keeps smaller moments.
    """
    base = stage(scale_by_adam() if base_optimizer is None else base_optimizer)

    def matrices(leaves: Leaves) -> list[_Matrix | None]:
        pairs = zip(leaves.values, layer_axes(leaves.tree), strict=True)
        require(
            not any(axes and len(shape_of(leaf)) > len(axes) + 1 for leaf, axes in pairs),
            "cannot project a stack of matrices. Give those another optimizer, with `groups`.",
        )
        numbers = _numbers_by_leaf(weight_dimension_numbers, leaves.tree)
        return leaves.map(lambda leaf, own: _matrix(leaf, own, rank, side), numbers)

    def init(params: Tree) -> GaLoreState:
        leaves, lows, bases = Leaves(gradient_point(params), "params"), [], []
        plain = Leaves(bare(leaves.tree))  # Flax's boxes describe axes that the state lacks.
        for p, matrix in zip(leaves.values, matrices(leaves), strict=True):
            if matrix is None:
                lows.append(widen(p) if is_inexact(p) else p)
                bases.append(None if p is None else jnp.zeros((), working_dtype(p)))
                continue
            lows.append(_spread(jnp.zeros(matrix.low_shape, working_dtype(p)), p))
            bases.append(_spread(jnp.zeros(matrix.basis_shape, working_dtype(p)), p))
        return GaLoreState(zero_count(), base.init(plain.rebuild(lows)), plain.rebuild(bases))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, GaLoreState)
        leaves = Leaves(checked_updates(updates, params))
        grads, points = leaves.values, leaves.align_params(params)
        plain = Leaves(bare(leaves.tree))
        bases = plain.align(state.projector, "`state.projector`")
        views = {
            k: m for k, m in enumerate(matrices(leaves)) if m and is_trained(grads[k], points[k])
        }
        for k, matrix in views.items():
            if shape_of(bases[k]) != matrix.basis_shape:
                raise Refusal(
                    f"the projector has shape {shape_of(bases[k])}, not {matrix.basis_shape}. Pass "
                    "this model's state, made with the same `rank` and `side`."
                ).at(leaves.label(k))
        fresh = when(
            state.count % int(update_proj_gap) == 0,
            lambda: {k: cast(m.basis(grads[k]), bases[k].dtype) for k, m in views.items()},
            {k: _gathered(bases[k]) for k in views},
        )
        lows = [views[k].project(g, fresh[k]) if k in views else g for k, g in enumerate(grads)]
        steps, base_state = base.update(plain.rebuild(lows), state.base_optimizer_state, **extra)
        steps = plain.align(steps, "the base's updates")
        for k, matrix in views.items():
            steps[k], bases[k] = (
                matrix.restore(scale * steps[k], fresh[k], grads[k]),
                _spread(replicated(fresh[k]), grads[k]),
            )
        new = GaLoreState(safe_increment(state.count), base_state, plain.rebuild(bases))
        return leaves.rebuild(steps), new

    return Stage(init, update, yields=base.traits.yields)


@transformation
def galore(
    learning_rate: Rate,
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: NonNegative = 1.0,
    base_optimizer: AnyTransformation | None = None,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    weight_dimension_numbers: Any = None,
    *,
    side: Side = "shorter",
) -> GradientTransformation:
    """GaLore: `scale_by_galore`, decoupled weight decay at full rank, then the learning rate."""
    return chain(
        scale_by_galore(
            rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers, side=side
        ),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
