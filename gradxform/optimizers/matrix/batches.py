"""Running a rule on all the matrices of one shape at once."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Leaves,
    Refusal,
    Tree,
    bare,
    cast,
    gradient_point,
    is_inexact,
    is_trained,
    require_whole,
    shape_of,
    working_dtype,
)
from gradxform.optimizers.matrix.dividing import divided, mesh_of, on_any_axes, spread
from gradxform.optimizers.matrix.layouts import Place, layout
from gradxform.optimizers.matrix.routing import route_of_each
from gradxform.optimizers.matrix.views import View


class Matrices:
    """The trained, non-empty leaves of a tree, each with its `View`, by index.

    `axes` is a prefix of the tree, or a function that makes one. Where it holds `None`, the layout
    is read from the leaf's name and shape.
    """

    def __init__(self, tree: Tree, params: Tree, axes: Tree, block_size: int | None = None) -> None:
        self.leaves = Leaves(gradient_point(tree))
        points = self.leaves.align_params(params)
        model = bare(gradient_point(tree if params is None else params))
        self.bare, self.views = Leaves(model), {}
        rows = zip(self.leaves.values, points, route_of_each(axes, model), strict=True)
        places = Place(model).leaves
        for k, (g, p, route) in enumerate(rows):
            if is_trained(g, p) and is_inexact(g) and 0 not in shape_of(g):
                try:
                    require_whole(g)
                    self.views[k] = View(shape_of(g), route or layout(places[k]), block_size)
                except Refusal as refusal:
                    raise refusal.at(self.leaves.label(k)) from None

    def start(self, first: Callable[[int, int, int, Any], Tree]) -> Tree:
        """A tree of `first(matrices, inputs, outputs, dtype)`: state with a row for each matrix."""
        values, held = self.leaves.values, {}
        place = functools.partial(spread, mesh=mesh_of([values[k] for k in self.views]))
        for k, view in self.views.items():
            count, inputs, outputs = view.batch_shape
            held[k] = jax.tree.map(place, first(count, inputs, outputs, working_dtype(values[k])))
        return self.bare.rebuild(map(held.get, range(len(values))))

    def each(self, rule: Callable[..., Array], *others: Tree) -> Tree:
        """`rule(view, leaf, *other_leaves)` for each leaf in its own shape."""
        values, columns = self.leaves.values, [self.leaves.align(x, "the rest") for x in others]
        return self.leaves.rebuild(
            rule(self.views[k], *row) if k in self.views else row[0]
            for k, row in enumerate(zip(values, *columns, strict=True))
        )

    def map(
        self, rule: Callable[..., Any], *others: Tree, held: Tree = None, **shared: Any
    ) -> tuple[Tree, Tree]:
        """The updates and the new state, from `rule(batch, *other_batches, held, **shared)`.

        `others` are shaped like the tree, and `held` is from `start`. Whatever may be traced must
        come through `shared`: on Explicit axes, the rule cannot close over it.
        """
        arrays = {key: x for key, x in shared.items() if isinstance(x, jax.Array)}
        rule = functools.partial(rule, **shared)
        values = list(self.leaves.values)
        columns = [values, *(self.leaves.align(x, "the rest") for x in others)]
        states = [None] * len(values) if held is None else self._states(held)
        groups = collections.defaultdict(list)
        for k, view in self.views.items():
            dtype = working_dtype(values[k], *jax.tree.leaves(states[k]))
            groups[view.batch_shape[1:], dtype].append(k)
        for (_, dtype), group in groups.items():
            rows = [([cast(x[k], dtype) for x in columns], states[k]) for k in group]
            like = [(self.bare.values[k], states[k]) for k in group]
            mesh = mesh_of(rows)
            run = functools.partial(_run, rule, [self.views[k] for k in group], mesh)
            for k, result in zip(group, on_any_axes(run, rows, arrays, like, mesh), strict=True):
                values[k], states[k] = result
        return self.leaves.rebuild(values), None if held is None else self.bare.rebuild(states)

    def _states(self, held: Tree) -> list[Any]:
        try:
            return self.bare.structure.flatten_up_to(held)
        except (ValueError, TypeError):
            raise Refusal("`state` is another model's. Pass the state from `init`.") from None


def _run(rule: Any, views: Sequence[View], mesh: Any, rows: Any, shared: Any) -> list[Any]:
    """Join the leaves of one group, apply the rule, and part them again."""
    parts = [(*map(view.batch, xs), held) for view, (xs, held) in zip(views, rows, strict=True)]
    joined = divided(rule, jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts), shared, mesh)
    ends = itertools.pairwise(itertools.accumulate((v.batch_shape[0] for v in views), initial=0))
    results = []
    for view, (start, stop), (_, old) in zip(views, ends, rows, strict=True):
        part = functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop)
        update, new = jax.tree.map(part, joined)
        results.append((view.leaf(update), jax.tree.map(lambda x, y: cast(x, y.dtype), new, old)))
    return results
