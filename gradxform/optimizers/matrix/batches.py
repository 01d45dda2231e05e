"""Running a rule on all the matrices of one shape at once."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Leaves,
    Refusal,
    Tree,
    cast,
    divided,
    gradient_point,
    is_inexact,
    is_trained,
    layer_axes,
    mesh_of,
    model_axes,
    on_any_axes,
    require,
    require_whole,
    settings,
    shape_of,
    spread,
    working_dtype,
)
from gradxform.optimizers.matrix.routing import Part, model_of
from gradxform.optimizers.matrix.views import View

# The first state of a batch, from the numbers of its matrices, inputs and outputs, and its dtype.
First: TypeAlias = Callable[[int, int, int, Any], Tree]

_MANY = 16  # With more leaves of one shape than this, their compile time starts to matter.


class Matrices:
    """The trained, non-empty leaves of a tree, each with its `View`, by index.

    `axes` is a prefix of the tree, or a function that makes one. Where it holds `None`, the layout
    is read from the model. Without `params`, `state` shows the leaves that have no gradient.
    """

    def __init__(
        self, tree: Tree, params: Tree, axes: Tree, block_size: int | None = None, state: Any = None
    ) -> None:
        self.leaves = Leaves(gradient_point(tree))
        part = Part(model_of(tree, state, params))
        self.bare, self.views = part.leaves, {}
        pairs = enumerate(zip(self.leaves.values, self.leaves.align_params(params), strict=True))
        trained = [
            k for k, (g, p) in pairs if is_trained(g, p) and is_inexact(g) and 0 not in shape_of(g)
        ]
        routes = part.given_routes(axes)
        if unrouted := [k for k in trained if routes[k] is None]:
            readings = part.readings
            if axes is None:
                part.require_same_without_boxes("axes")
            part.require_layouts((readings[k] for k in unrouted), "axes")
            routes = [route or leaf.axes for route, leaf in zip(routes, readings, strict=True)]
        layers = layer_axes(self.leaves.tree)
        for k in trained:
            try:
                require_whole(self.leaves.values[k])
                self.views[k] = View(shape_of(self.leaves.values[k]), routes[k], block_size)
                require(
                    not {*layers[k]} & {*self.views[k].matrix_axes},
                    f"{routes[k]} would mix layers. A route counts the stacked axis too.",
                )
            except Refusal as refusal:
                raise refusal.at(self.leaves.label(k)) from None

    def start(self, first: First) -> Tree:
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
        self,
        rule: Callable[..., Any],
        *others: Tree,
        held: Tree = None,
        first: First | None = None,
        **shared: Any,
    ) -> tuple[Tree, Tree]:
        """The updates and the new state, from `rule(batch, *other_batches, held, **shared)`.

        `others` are shaped like the tree, and `held` is from `start(first)`. Whatever may be traced
        must come through `shared`: on Explicit axes, the rule cannot close over it.
        """
        arrays = {key: x for key, x in shared.items() if isinstance(x, jax.Array)}
        rule = functools.partial(rule, **shared)
        values = list(self.leaves.values)
        columns = [values, *(self.leaves.align(x, "the rest") for x in others)]
        states = [None] * len(values) if first is None else self._states(held, first)
        groups = collections.defaultdict(list)
        for k, view in self.views.items():
            dtype = working_dtype(values[k], *jax.tree.leaves(states[k]))
            # Joining leaves only saves time, and hides their layers from `train_step`.
            groups[view.batch_shape[1:], dtype, settings().rewrites or (k,)].append(k)
        for (_, dtype, _), group in groups.items():
            rows = [([cast(x[k], dtype) for x in columns], states[k]) for k in group]
            like = [(self.bare.values[k], states[k]) for k in group]
            mesh = mesh_of(rows)
            run = functools.partial(_run, rule, [self.views[k] for k in group], mesh)
            for k, result in zip(group, on_any_axes(run, rows, arrays, like, mesh), strict=True):
                values[k], states[k] = result
        return self.leaves.rebuild(values), None if held is None else self.bare.rebuild(states)

    def _states(self, held: Tree, first: First) -> list[Any]:
        """Each leaf's part of `held`. Refuses any that was made for other matrices."""
        try:
            states = self.bare.structure.flatten_up_to(held)
        except (ValueError, TypeError):
            raise Refusal("`state` is another model's. Pass the state from `init`.") from None

        @functools.cache
        def fitting(count: int, inputs: int, outputs: int) -> Tree:
            return jax.eval_shape(lambda: first(count, inputs, outputs, jnp.float32))

        for k, view in self.views.items():
            found, wanted = (
                [*map(shape_of, jax.tree.leaves(x))]
                for x in (states[k], fitting(*view.batch_shape))
            )
            if found != wanted:
                raise Refusal(
                    f"it is read as {view.count} of {view.inputs} x {view.outputs}, whose state "
                    f"has the shapes {wanted}, not {found}. Pass the axes that `state` was made "
                    "with, as `routes=` or `axes=`, or carry it over with "
                    "`convert_state(state, tx, params)`."
                ).at(self.leaves.label(k))
        return states


def _run(rule: Any, views: Sequence[View], mesh: Any, rows: Any, shared: Any) -> list[Any]:
    """Join the leaves of one group, apply the rule, and part them again."""
    parts = [(*map(view.batch, xs), held) for view, (xs, held) in zip(views, rows, strict=True)]
    joined = divided(rule, jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts), shared, mesh)
    ends = itertools.pairwise(itertools.accumulate((v.batch_shape[0] for v in views), initial=0))
    results = []
    for view, (start, stop), (_, old) in zip(views, ends, rows, strict=True):
        part = _slicer(start, stop, is_one_of_many=mesh is None and len(views) > _MANY)
        update, new = jax.tree.map(part, joined)
        results.append((view.leaf(update), jax.tree.map(lambda x, y: cast(x, y.dtype), new, old)))
    return results


def _slicer(start: int, stop: int, is_one_of_many: bool) -> Callable[[Array], Array]:
    """A function that takes one leaf's rows out of a batch."""
    if not is_one_of_many or model_axes() or jax.default_backend() != "cpu":
        return lambda x: x[start:stop]
    # XLA would compile a kernel for each offset. With the offset hidden, the leaves share one.
    offset = jax.lax.optimization_barrier(jnp.uint32(start))
    return lambda x: jax.lax.dynamic_slice_in_dim(x, offset, stop - start)
