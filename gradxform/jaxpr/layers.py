"""Running one operation on a single layer of arrays that stack many, and whether that is exact.

A layer keeps the stacking axis, cut to its share: `(32, 8, 8)` becomes `(1, 8, 8)`.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.shards import split_of
from gradxform.base.squares import scaled_squares
from gradxform.jaxpr.dataflow import is_sum_of_squares
from gradxform.jaxpr.primitives import Trait, has_trait
from gradxform.jaxpr.splittable_axes import Labels, labels_of
from gradxform.jaxpr.unstable import bind, context_of, has_side_effects

# For each operand of an equation and then each result, the axis that runs over layers, if any.
LayerAxes: TypeAlias = list[int | None]


def layer_axes(eqn: Any, place: int, axis: int, count: int) -> LayerAxes | None:
    """How an equation runs layer by layer if its array at `place` has `count` along `axis`.

    `None` means that it cannot. Results without an axis are to be `combined` over the layers.
    """
    types = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if has_side_effects(eqn) or not all(hasattr(each, "shape") for each in types):
        return None
    labels = _labels(eqn, [each.shape for each in types])
    label = labels[place][axis]
    if label is None:
        return None
    axes = [row.index(label) if label in row else None for row in labels]
    for each, k in zip(types, axes, strict=True):
        if k is not None and (each.shape[k] % count or split_of(each.sharding.spec, each.ndim)[k]):
            return None
    if None not in axes[len(eqn.invars) :]:
        # An axis that no operand has can be cut only where the equation states its length.
        is_new = set(axes[: len(eqn.invars)]) <= {None}
        return None if is_new and "shape" not in eqn.params else axes
    # Every layer's partial result is kept, so it has to be smaller than a layer.
    is_small = types[-1].size * count < types[place].size
    return axes if _combination(eqn) and is_small else None


def _labels(eqn: Any, shapes: list[tuple[int, ...]]) -> Labels:
    if is_sum_of_squares(eqn):
        kept = [k if size > 1 else None for k, size in enumerate(shapes[-1][1:])]
        return [list(range(len(shape))) for shape in shapes[:-1]] + [[None, *kept]]
    keeps_places = has_trait(eqn, Trait.KEEPS_VALUES) or has_trait(eqn, Trait.SUMS_DEVICES)
    if eqn.primitive.name == "iota" or (keeps_places and len(shapes) == 2):
        return [list(range(len(shape))) for shape in shapes]
    return labels_of(eqn)


def _combination(eqn: Any) -> Any:
    name = "reduce_sum" if is_sum_of_squares(eqn) else eqn.primitive.name
    extremes = {"reduce_max": jnp.max, "reduce_min": jnp.min}
    return jnp.sum if name in ("reduce_sum", "dot_general") else extremes.get(name)


def combined(eqn: Any, parts: Any) -> Any:
    """The result of an equation that reduces over layers, from each layer's, stacked."""
    with context_of(eqn):
        return _combination(eqn)(parts, 0).astype(parts.dtype)


def on_layer(eqn: Any, operands: list[Any], axes: LayerAxes, index: Any, count: int) -> list[Any]:
    """Layer `index` of an equation's results, from that layer of its operands."""
    if is_sum_of_squares(eqn):
        summed = tuple(k for k, size in enumerate(eqn.outvars[0].aval.shape[1:]) if size == 1)
        with context_of(eqn):
            return [scaled_squares(operands, summed)]
    params = dict(eqn.params)  # Those that state a shape must state the layer's.
    for key, place in (("shape", -1), ("new_sizes", -1), ("limit_indices", 0), ("slice_sizes", 0)):
        if key in params:
            sizes = enumerate(params[key])
            params[key] = tuple(size // count if k == axes[place] else size for k, size in sizes)
    results = bind(eqn.replace(params=params), operands)
    if eqn.primitive.name == "iota" and params["dimension"] == axes[-1]:
        return [results[0] + (index * params["shape"][axes[-1]]).astype(results[0].dtype)]
    return results


def take_layer(array: Any, axis: int, index: Any, count: int) -> Any:
    """Layer `index` of `count`."""
    starts = _starts(array, axis, index, count)
    sizes = [size // count if k == axis else size for k, size in enumerate(array.shape)]
    return jax.lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


def put_layer(array: Any, layer: Any, axis: int, index: Any, count: int) -> Any:
    """`array`, with another layer at `index`."""
    starts = _starts(array, axis, index, count)
    return jax.lax.dynamic_update_slice(array, layer, starts, allow_negative_indices=False)


def _starts(array: Any, axis: int, index: Any, count: int) -> list[Any]:
    start, zero = index * (array.shape[axis] // count), jnp.zeros_like(index)
    return [start if k == axis else zero for k in range(array.ndim)]
