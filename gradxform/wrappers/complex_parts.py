"""Treating a complex parameter as two real ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import require_state
from gradxform.base.numerics import is_inexact
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Member
from gradxform.core.walk import checked_updates


class SplitRealAndImaginaryArrays(NamedTuple):
    """What the inner transformation sees in place of a complex leaf."""

    real: Array
    imaginary: Array


class SplitRealAndImaginaryState(NamedTuple):
    """The state of the inner transformation."""

    inner_state: Any


def _split(tree: Tree) -> Tree:
    def split(x: Any) -> Any:
        is_complex = is_inexact(x) and jnp.iscomplexobj(x)
        return SplitRealAndImaginaryArrays(jnp.real(x), jnp.imag(x)) if is_complex else x

    return jax.tree.map(split, tree)


def _is_split(node: Any) -> bool:
    return isinstance(node, SplitRealAndImaginaryArrays)


def merged_parts(tree: Tree) -> Tree:
    """`tree` with its complex leaves whole again."""
    return jax.tree.map(
        lambda x: jax.lax.complex(*x) if _is_split(x) else x, tree, is_leaf=_is_split
    )


@transformation
def split_real_and_imaginary(inner: AnyTransformation) -> GradientTransformation:
    """Give `inner` the real and imaginary part of each complex leaf as two real leaves.

    Adam then keeps a second moment for each part, not one for the modulus.
    """
    inner = stage(inner)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, SplitRealAndImaginaryState)
        parts = _split(checked_updates(updates, params))
        parts, inner_state = inner.update(parts, state.inner_state, _split(params), **extra)
        return merged_parts(parts), SplitRealAndImaginaryState(inner_state)

    def init(params: Tree) -> SplitRealAndImaginaryState:
        return SplitRealAndImaginaryState(inner.init(_split(params)))

    def members(state: Any, params: Tree) -> list[Member]:
        return [Member(inner, state.inner_state, feed=lambda *trees: _split(trees))]

    return inner.wrapped(init, update, members=members)
