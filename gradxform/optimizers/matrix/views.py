"""One leaf as a batch of matrices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradxform.extend import Array, require, unless_chosen


class MatrixAxes(NamedTuple):
    """Which axes of a leaf make the matrix `W` of `y = x W`. The others count separate matrices.

    Attributes:
        reduction_axis: The axis or axes that are summed against the input.
        output_axis: The axis or axes of the output.
    """

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


class MatrixParts(NamedTuple):
    """`MatrixAxes` for a fused kernel, which is cut into equal matrices.

    Attributes:
        reduction_axis: As in `MatrixAxes`, like `output_axis`.
        output_parts: Into how many the outputs are cut: 3 for queries, keys and values, 2 for a
            gate, or the number of heads.
        input_parts: The same for the inputs, as in the projection out of the heads.
    """

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1
    output_parts: int = 1
    input_parts: int = 1


def is_route(node: Any) -> bool:
    """Whether `node` is `None` or has the axes of `MatrixAxes`, as Optax's class does."""
    return node is None or getattr(node, "_fields", ())[:2] == MatrixAxes._fields[:2]


def product(a: Array, b: Array) -> Array:
    """`a @ b` in full precision."""
    return jnp.matmul(a, b, precision=unless_chosen("highest"))


def rough_product(a: Array, b: Array) -> Array:
    """`a @ b` to three digits or more, which a GPU's matrix units do several times faster."""
    return jnp.matmul(a, b, precision=unless_chosen("high"))


def adjoint(x: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return x.mT.conj()


class View:
    """Converts between a leaf and an array of shape `(matrices, inputs, outputs)`.

    With `block_size`, each matrix is cut into equal blocks no larger, padded with zeros.
    """

    def __init__(self, shape: tuple[int, ...], axes: Any, block_size: int | None = None) -> None:
        rank = len(shape)
        sides = [np.array(side, int).reshape(-1).tolist() for side in axes[:2]]
        given = sides[0] + sides[1]
        require(
            all(-rank <= k < rank for k in given) and len({k % rank for k in given}) == len(given),
            f"{axes} must name different axes of the shape {shape}. For AdamW, give `None`.",
        )
        self.sides = rows, columns = [[k % rank for k in side] for side in sides]
        stacked = [k for k in range(rank) if k not in rows + columns]
        self.shape, self.order, self.matrix_axes = shape, stacked + rows + columns, rows + columns
        count, inputs, outputs = (math.prod(shape[k] for k in x) for x in (stacked, rows, columns))
        self.parts = i, j = getattr(axes, "input_parts", 1), getattr(axes, "output_parts", 1)
        require(
            all(type(n) is int and n > 0 for n in self.parts) and not (inputs % i or outputs % j),
            f"{axes} must cut {inputs} inputs and {outputs} outputs into equal parts.",
        )
        self.count, self.inputs, self.outputs = count * i * j, inputs // i, outputs // j
        sizes = self.inputs, self.outputs
        self.cuts = [max(math.ceil(size / block_size), 1) if block_size else 1 for size in sizes]
        self.block = [math.ceil(size / cuts) for size, cuts in zip(sizes, self.cuts, strict=True)]
        self.is_cut = self.cuts != [1, 1]
        self.batch_shape = (self.count * math.prod(self.cuts), *self.block)

    def batch(self, leaf: Array) -> Array:
        """The leaf's matrices."""
        (i, j), (m, n) = self.parts, self.block
        x = leaf.transpose(self.order)
        x = _cut(x.reshape(self.count // (i * j), i * self.inputs, j * self.outputs), i, j)
        if not self.is_cut:
            return x
        i, j = self.cuts
        return _cut(jnp.pad(x, [(0, 0), (0, i * m - self.inputs), (0, j * n - self.outputs)]), i, j)

    def leaf(self, x: Array) -> Array:
        """The inverse of `batch`."""
        if self.is_cut:
            x = _joined(x, *self.cuts)[:, : self.inputs, : self.outputs]
        x = _joined(x, *self.parts).reshape([self.shape[k] for k in self.order])
        return x.transpose(np.argsort(self.order).tolist())


def _cut(x: Array, i: int, j: int) -> Array:
    """Each matrix of a batch as `i` by `j` blocks."""
    count, m, n = len(x), x.shape[1] // i, x.shape[2] // j
    return x if i == j == 1 else x.reshape(count, i, m, j, n).swapaxes(2, 3).reshape(-1, m, n)


def _joined(x: Array, i: int, j: int) -> Array:
    """The inverse of `_cut`."""
    _, m, n = x.shape
    return x if i == j == 1 else x.reshape(-1, i, j, m, n).swapaxes(2, 3).reshape(-1, i * m, j * n)
