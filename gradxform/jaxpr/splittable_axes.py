"""Along which axes an operation can run shard by shard, for the partitioner.

The answer is written as in `einsum`: a label for each axis of each operand and result. Axes that
share a label are split alike, `None` must be whole, and a label that no result has is reduced.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from gradxform.jaxpr.primitives import Trait, has_trait

Labels: TypeAlias = list[list[Any]]
Shapes: TypeAlias = Sequence[tuple[int, ...]]


def labels_of(eqn: Any) -> Labels:
    """The labels of the operands, then those of the results."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
    whole: Labels = [[None] * len(shape) for shape in shapes]
    if not any(shapes):
        return whole
    first, last = range(len(shapes[0])), range(len(shapes[-1]))
    if name == "bitcast_convert_type" and shapes[0] != shapes[1]:
        return whole
    if has_trait(eqn, Trait.ELEMENTWISE):
        return [[k if n == shapes[-1][k] else None for k, n in enumerate(s)] for s in shapes]
    if has_trait(eqn, Trait.SLICES):
        same = {k for k in first if len({s[k] for s in shapes if s}) == 1} - {params.get("axis")}
        kept = [k if k in same else None for k in first]
        return [kept if shape else [] for shape in shapes]
    if has_trait(eqn, Trait.REDUCES) or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        return [list(first), [k for k in first if k not in gone]]
    if name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], shapes[0], strict=True)
        return [[k if n == shapes[1][k] else None for k, n in pairs], list(last)]
    if name == "transpose":
        return [list(first), list(params["permutation"])]
    if name == "stack":
        return [[k for k in last if k != params["axis"]]] * len(eqn.invars) + [list(last)]
    if name == "unstack":
        kept = [None if k == params["axis"] else k for k in first]
        return [kept] + [[k for k in kept if k is not None]] * len(eqn.outvars)
    if name == "reshape" and params["dimensions"] is None:
        # Two axes start at the same place if the same number of entries lies before them.
        starts = [[math.prod(s[:k]) if n > 1 else None for k, n in enumerate(s)] for s in shapes]
        return [[x if x in starts[0] and x in starts[1] else None for x in row] for row in starts]
    if name in ("eigh", "qr", "svd"):
        return [[k if k < len(first) - 2 else None for k in range(len(s))] for s in shapes]
    if name == "dot_general":
        return _matrix_product(shapes, *params["dimension_numbers"])
    if name in ("gather", "scatter", "scatter-add"):
        return _indexing(name, params["dimension_numbers"], shapes, whole)
    return whole


def _matrix_product(shapes: Shapes, summed: Any, batch: Any) -> Labels:
    def label(side: int, axis: int) -> tuple[str, int]:
        for kind, axes in (("summed", summed[side]), ("batch", batch[side])):
            if axis in axes:
                return kind, axes.index(axis)
        return f"free {side}", axis

    left, right = ([label(side, k) for k in range(len(shapes[side]))] for side in (0, 1))
    free = [each for each in left + right if each[0].startswith("free")]
    return [left, right, [left[k] for k in batch[0]] + free]


def _indexing(name: str, numbers: Any, shapes: Shapes, labels: Labels) -> Labels:
    """A table's axes that are taken in full, such as the columns of the rows that are listed."""
    is_read = name == "gather"
    dropped = numbers.collapsed_slice_dims if is_read else numbers.inserted_window_dims
    indexed = numbers.start_index_map if is_read else numbers.scatter_dims_to_operand_dims
    window = numbers.offset_dims if is_read else numbers.update_window_dims
    spanned = [
        k for k in range(len(shapes[0])) if k not in (*dropped, *numbers.operand_batching_dims)
    ]
    for axis, place in zip(spanned, window, strict=True):
        if axis not in indexed and shapes[0][axis] == shapes[2][place]:
            labels[0][axis] = labels[2][place] = axis
    return labels if is_read else [*labels[:3], labels[0]]
