"""Which leaves get a matrix method, and which get AdamW."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import jax

from gradxform.extend import (
    GradientTransformation,
    Leaves,
    Mask,
    Rate,
    Refusal,
    Stage,
    Tree,
    bare,
    chain,
    gradient_point,
    is_inexact,
    leaf_paths,
    require,
    stage,
    structure_of,
    transformation,
)
from gradxform.optimizers.matrix.layouts import Place, layout
from gradxform.optimizers.matrix.views import MatrixAxes, View, is_route
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights
from gradxform.wrappers.masks import partition

P = ParamSpec("P")

_EMBEDDING = r"(.*_)?(embed\w*|embs?|wte|wpe|table|pos|positions?|tokens?|cls)(_?\d+)?"
_HEAD = r"(.*_)?(head|logits\w*|classifier|unembed\w*|readout)"
_LAST = r"fc|decoder|(dense_|linear_|fc_|w_)?(out|output|final)(_layer|_proj|_dense|_linear)?"


def _heads(matrices: dict[Place, View], tables: list[Place]) -> list[Place]:
    """The output layers: by name, else by an embedding's shape, else as the last outer layer."""
    if named := [leaf for leaf in matrices if leaf.is_a(_HEAD)]:
        return named
    single = {leaf: view for leaf, view in matrices.items() if len(leaf.shape) == 2}
    for table in tables:
        mirrors = [x for x, view in single.items() if (view.outputs, view.inputs) == table.shape]
        if len(mirrors) == 1 and not re.search("pos|wpe", table.path.lower()):
            return mirrors
    if len(matrices) < 2:
        return []
    depths = {leaf: leaf.layer.path.count("/") for leaf in matrices}
    outermost = min(depths.values())
    outer = [leaf for leaf in single if depths[leaf] == outermost]
    if any(leaf.is_a("w?_?(q|qkv|query)(_proj)?") for leaf in outer):
        return []  # These are the parts of an attention layer.
    if named := [leaf for leaf in outer if leaf.is_a(_LAST)]:
        return named
    numbers = {x: re.fullmatch(r"\D*(\d+)", x.layer.path) for x in outer if x.layer is not x}
    numbered = {leaf: int(number[1]) for leaf, number in numbers.items() if number}
    return [max(numbered, key=numbered.__getitem__)] if numbered else []


def matrix_routes(params: Tree, overrides: Mapping[str, MatrixAxes | None] | None = None) -> Tree:
    """Where `muon` and the other matrix methods send each leaf: its `MatrixAxes`, or `None`.

    `None` means AdamW, which gets embeddings, output heads and vectors, stacked ones too. The
    rest are matrices: a convolution's window joins its inputs, attention heads are joined, and
    layers stacked for `scan` stay apart. This is a guess from names and shapes, so look at it.

    Args:
        params: The parameters, which may be abstract.
        overrides: Routes by regular expression, searched for in paths such as
            `"layers/0/mlp/kernel"`. The last that matches wins. Pass the result as `routes`.
    """
    tree = bare(gradient_point(params))
    leaves = Place(tree).leaves
    trained = [leaf for leaf in leaves if is_inexact(leaf.value) and not leaf.is_vector]
    tables = [leaf for leaf in trained if leaf.is_a(_EMBEDDING)]
    views = {leaf: View(leaf.shape, layout(leaf)) for leaf in trained if leaf not in tables}
    heads = _heads(views, tables)
    routes: dict[Place, MatrixAxes | None] = {
        leaf: layout(leaf)
        for leaf, view in views.items()
        if leaf not in heads and view.count and min(view.inputs, view.outputs) > 1
    }
    for pattern, route in (overrides or {}).items():
        found = [leaf for leaf in leaves if re.search(pattern, leaf.path)]
        paths = [leaf.path for leaf in leaves[:4]]
        require(bool(found), f"matrix_routes: {pattern!r} matches no path. They look like {paths}.")
        routes |= dict.fromkeys(found, route)
    return Leaves(tree).rebuild(map(routes.get, leaves))


def _is_function(routes: Any) -> bool:
    """An Equinox model is callable, and so is a tree of routes in its shape."""
    return callable(routes) and jax.tree_util.all_leaves([routes])


def route_of_each(routes: Mask, tree: Tree) -> list[MatrixAxes | None]:
    """A route for each leaf of a bare tree, from a prefix of it or a function that makes one."""
    routes = bare(routes(tree) if _is_function(routes) else routes)
    try:
        subtrees = structure_of(routes, is_route).flatten_up_to(tree)
    except (ValueError, TypeError):
        raise Refusal(
            f"the routes have the leaves {leaf_paths(routes, is_route)[:6]}, but the tree has "
            f"{leaf_paths(tree)[:6]}. Start from `matrix_routes(params)`."
        ) from None
    each = []
    for route, subtree in zip(jax.tree.leaves(routes, is_route), subtrees, strict=True):
        require(is_route(route), f"a route must be a `MatrixAxes` or `None`, but is {route!r}.")
        each += [route] * len(Leaves(subtree).values)
    return each


def _with_routes(build: Callable[[Tree], GradientTransformation], routes: Mask) -> Stage:
    """`build(routes)`, once the parameters are known and `routes` has a leaf for each of them."""

    def built(tree: Tree) -> GradientTransformation:
        tree = bare(gradient_point(tree))
        if routes is None:
            return stage(build(matrix_routes(tree)))
        return stage(build(Leaves(tree).rebuild(route_of_each(routes, tree))))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        return built(updates if params is None else params).update(updates, state, params)

    return Stage(lambda params: built(params).init(params), update, takes_sparse_rows=True)


def resolving_axes(
    factory: Callable[P, GradientTransformation],
) -> Callable[P, GradientTransformation]:
    """Call a function given as `axes` first, so that the rest of the update is still compiled."""
    recorded: Any = transformation(factory)

    @functools.wraps(factory)
    def resolving(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
        built = factory(*args, **kwargs)
        if not _is_function(kwargs["axes"]):
            return built
        return _with_routes(lambda axes: recorded(*args, **kwargs | {"axes": axes}), kwargs["axes"])

    return resolving


def routed(
    name: str,
    directions: Callable[[Tree], list[GradientTransformation]],
    learning_rate: Rate,
    weight_decay: Rate,
    weight_decay_mask: Mask,
    rest: GradientTransformation,
    routes: Mask,
) -> GradientTransformation:
    """Step along `directions(axes)` in leaves with a route, labelled `name`; else use `rest`."""
    decay = add_decayed_weights(weight_decay, weight_decay_mask)
    directions(None)  # Their refusals come now, not at the first step.

    def build(axes: Tree) -> GradientTransformation:
        labels = jax.tree.map(lambda x: "adam" if x is None else name, axes, is_leaf=is_route)
        matrices = chain(*directions(axes), decay, scale_by_learning_rate(learning_rate))
        return partition({name: matrices, "adam": rest}, labels)

    return _with_routes(build, routes).declaring(yields="step")
