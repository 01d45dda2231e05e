"""One number for a whole tree. Half precision is accumulated, and returned, in float32."""

import builtins
import math
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal
from gradxform.base.numerics import cast, dtype_of, is_inexact, square, working_dtype
from gradxform.base.trees import Leaves, shape_of
from gradxform.base.types import Array, Tree
from gradxform.core.reductions import global_norm, global_sum, largest
from gradxform.storage.sparse import densified, is_sparse, stored_values
from gradxform.tree.leafwise import unwrap_random_key_data


class _WrongShape(Refusal, AssertionError):
    """Also an `AssertionError`, as in Optax."""


def _has_value(leaf: Any) -> bool:
    """All but `None`, keys, and the `float0` gradients of integers."""
    return leaf is not None and (
        jnp.issubdtype(dtype_of(leaf), jnp.number) or dtype_of(leaf) == jnp.bool_
    )


def _numbers(tree: Tree) -> list[Array]:
    return [jnp.asarray(leaf) for leaf in stored_values(tree) if _has_value(leaf)]


def _floats(tree: Tree) -> list[Array]:
    leaves = _numbers(tree)
    dtype = working_dtype(*leaves)
    return [cast(leaf, dtype) for leaf in leaves]


def size(tree: Tree) -> int:
    """The number of entries."""
    return builtins.sum(math.prod(shape_of(leaf)) for leaf in jax.tree.leaves(tree, is_sparse))


def sum(tree: Tree, associative_reduction: bool = False) -> Array:
    """The sum of all entries; an exact integer if they are all integers or booleans.

    The leaves' sums are always added in one operation, whatever `associative_reduction` says.
    """
    leaves = _numbers(tree)
    if leaves and not any(map(is_inexact, leaves)):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.stack([leaf.sum() for leaf in leaves]).sum()
    return global_sum(_floats(leaves))


def max(tree: Tree) -> Array:
    """The largest entry; minus infinity if there is none."""
    peaks = [largest(leaf) for leaf in _floats(densified(tree))]
    return jnp.stack(peaks).max() if peaks else jnp.float32(-jnp.inf)


def min(tree: Tree) -> Array:
    """The smallest entry; infinity if there is none."""
    return -max([-leaf for leaf in _floats(densified(tree))])


def _in_common(x: Any, y: Any) -> tuple[Any, Any]:
    """Two leaves without the rows that a sparse one of them does not list."""
    if is_sparse(x):
        rows = x.summed()
        return rows.values, rows.holding(rows.take(densified(y))).values
    return _in_common(y, x)[::-1] if is_sparse(y) else (x, y)


def vdot(tree_x: Tree, tree_y: Tree) -> Array:
    """`Σ conj(x) y` over all entries. Leaves must match in shape."""
    leaves, products = Leaves(tree_x, "tree_x"), []
    for index, (x, y) in enumerate(
        zip(leaves.values, leaves.align(tree_y, "`tree_y`"), strict=True)
    ):
        if _has_value(x) and _has_value(y):
            if shape_of(x) != shape_of(y):
                reason = f"the shape is {shape_of(x)}, but `tree_y` has {shape_of(y)}."
                raise _WrongShape(reason).at(leaves.label(index))
            x, y = _floats(_in_common(x, y))
            products.append(x.conj() * y)
    return sum(products)


def norm(tree: Tree, ord: int | float | str | None = None, squared: bool = False) -> Array:
    """The norm of all entries as one vector, of order 2 (`None`), 1 or infinity.

    It does not overflow unless the result does, and its gradient at zero is finite.
    """
    leaves = _floats(tree)
    if ord in (None, 2):
        return global_sum([square(x) for x in leaves]) if squared else global_norm(leaves)
    sizes = [jnp.abs(leaf) for leaf in leaves]
    if ord == 1:
        value = global_sum(sizes)
    elif ord in (jnp.inf, "inf", "infinity"):
        value = max(sizes) if size(sizes) else global_sum(sizes)
    else:
        raise Refusal(f"`ord` must be None, 1, 2 or 'inf', but is {ord!r}.")
    return value * value if squared else value


def allclose(
    a: Tree, b: Tree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `|a - b| <= atol + rtol |b|` everywhere. Keys must be equal."""

    def agrees(x: Any, y: Any) -> Array:
        if _has_value(x):
            x, y = _floats((x, y))
            return jnp.allclose(x, y, rtol, atol, equal_nan)
        return jnp.array_equal(*unwrap_random_key_data((x, y)))

    return jnp.array(jax.tree.leaves(jax.tree.map(agrees, *densified((a, b)))), bool).all()
