"""Sums and norms over the whole tree, for a rule's `scalars`."""

from collections.abc import Callable
from typing import Any

import jax

from gradxform.base.compiling import once_per_shape
from gradxform.base.numerics import cast, successor, widen, working_dtype
from gradxform.base.settings import settings
from gradxform.base.stacks import layer_axes
from gradxform.base.trees import Leaves, gradient_point, is_trained, require_params, require_shape
from gradxform.base.types import Array, Tree
from gradxform.core.layers import for_stack, layer_by_layer
from gradxform.core.leaf import require_fit
from gradxform.core.reductions import ScaledNorm, global_sum, scaled_global_norm
from gradxform.core.rule import Rule, keywords_of
from gradxform.storage.blocks import as_blocks
from gradxform.storage.packing import Packing
from gradxform.storage.slots import is_stored_array, load
from gradxform.storage.sparse import dense_only, is_sparse

Term = Callable[..., Array]


class AllLeaves:
    """Every trained leaf at one step, before the rule has changed any.

    A `term` has the rule's own arguments: `term(g, *slots)`, with a keyword `param` if it needs it.
    """

    def __init__(self, rule: Rule, state: Any, updates: Tree, params: Tree) -> None:
        self._rule, self._state, self._leaves, self._params = rule, state, Leaves(updates), params

    def sum(self, term: Term) -> Array:
        """The sum of `term` over all entries of all leaves, capped short of overflow."""
        total = global_sum(self._terms(term))
        return successor(total, total)

    def norm(self, term: Term | None = None) -> Array:
        """The Euclidean norm of `term`; by default, of the incoming updates."""
        return self.scaled_norm(term).unscaled()

    def scaled_norm(self, term: Term | None = None) -> ScaledNorm:
        """The same as a value and a scale, which hold even a norm beyond the dtype's range."""
        terms = self._leaves.trained(self._params) if term is None else self._terms(term)
        return scaled_global_norm(terms)

    def _terms(self, term: Term) -> list[Any]:
        rule, leaves, takes_param = self._rule, self._leaves, "param" in keywords_of(term)

        def one(axes: tuple[int, ...], g: Any, p: Any, *held: Any) -> Array | None:
            if not is_trained(g, p):
                return None
            if is_sparse(g):
                raise dense_only()
            require_fit(for_stack(rule, axes), g, p, list(held))
            if p is not None:
                require_shape(g, p, "`params`")
            old = jax.tree.map(lambda x: widen(load(x)), list(held), is_leaf=is_stored_array)
            g, old = rule.capped(cast(g, working_dtype(g, p)), old)
            own = {"param": widen(require_params(p))} if takes_param else {}
            return layer_by_layer(term, axes)(g, *old, **own)

        one = once_per_shape(one, static_argnums=0)
        columns = leaves.align_params(self._params), *map(self._slot, rule.slots)
        return leaves.map(lambda g, axes, *x: one(axes, g, *x), layer_axes(leaves.tree), *columns)

    def _slot(self, name: str) -> list[Any]:
        values, tree = getattr(self._state, name), self._leaves.tree
        if settings().packs:
            packing = Packing(tree if self._params is None else gradient_point(self._params))
            if packing.is_packed(values):
                values = packing.unpack(values)
        return list(map(as_blocks, self._leaves.align_state(values, f"`state.{name}`")[0]))
