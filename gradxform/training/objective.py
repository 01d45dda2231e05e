"""The user's loss, as a function of the arrays among the parameters, and its gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import require
from gradxform.base.numerics import is_inexact, widen
from gradxform.base.trees import is_leaf, is_numeric, structure_of
from gradxform.base.types import Array, Mask, Tree
from gradxform.sparse_grad import sparse_value_and_grad


def arrays_of(tree: Tree) -> Tree:
    """`tree`, with `None` for what is not an array, such as a function or a Python number."""
    return jax.tree.map(lambda x: x if hasattr(x, "shape") else None, tree)


def filled_from(arrays: Tree, whole: Tree) -> Tree:
    """The inverse of `arrays_of(whole)`."""
    return jax.tree.map(lambda x, y: y if x is None else x, arrays, whole, is_leaf=is_leaf)


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss(params, *batch)`, where `model` has the leaves of `params` that are not arrays."""

    loss: Callable[..., Any]
    has_aux: bool
    tables: Mask
    model: Tree

    def __call__(self, params: Tree, batch: tuple[Any, ...]) -> tuple[Array, Any]:
        """The value, and the auxiliary result or `None`."""
        result = self.loss(filled_from(params, self.model), *batch)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        require(is_pair or not self.has_aux, "with `has_aux`, the loss must return `(value, aux)`.")
        value, aux = result if self.has_aux else (result, None)
        require(
            is_numeric(value),
            f"the loss must return a real scalar, but returned a {type(value).__name__}. If that "
            "is `(value, aux)`, pass `has_aux=True`.",
        )
        require(
            np.shape(value) == () and jnp.issubdtype(jnp.result_type(value), jnp.floating),
            f"the loss must return a real scalar, but returned {jax.typeof(value).str_short()}. "
            "Return a mean over the batch, as a float.",
        )
        return jnp.asarray(value), aux

    def gradient(self, params: Tree, batch: tuple[Any, ...], factor: Any) -> tuple[Tree, Any]:
        """The gradient of `factor` times the loss, and the plain `(value, aux)`.

        A leaf that is not trained gets `None`, and a complex one its direction of steepest ascent.
        """

        def scaled(params: Tree) -> tuple[Array, Any]:
            value, aux = self(params, batch)
            return value if factor is None else widen(value) * factor, (value, aux)

        if self.tables is None:
            trained = jax.tree.map(lambda x: x if is_inexact(x) else None, params)
            grads, result = jax.grad(lambda x: scaled(filled_from(x, params)), has_aux=True)(
                trained
            )
        else:
            (_, result), grads = sparse_value_and_grad(scaled, self._tables(params), True)(params)
        return jax.tree.map(lambda g: g.conj() if is_inexact(g) else g, grads), result

    def _tables(self, params: Tree) -> Mask:
        """`tables`, without its entries for the leaves that `arrays_of` has dropped."""
        if structure_of(self.tables) != structure_of(self.model):
            return self.tables
        return jax.tree.map(
            lambda x, flag: None if x is None else flag, params, self.tables, is_leaf=is_leaf
        )
