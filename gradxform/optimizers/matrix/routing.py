"""Which leaves get a matrix method, and along which axes. It is decided on the whole model."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

from gradxform.extend import (
    Leaves,
    Mask,
    Refusal,
    Tree,
    bare,
    gradient_point,
    is_leaf,
    is_variable,
    layer_axes,
    leaf_paths,
    on_one_layer,
    require,
    shape_of,
    structure_of,
    whole_model,
)
from gradxform.optimizers.matrix.layouts import layout, shows_outputs_first
from gradxform.optimizers.matrix.places import places_of
from gradxform.optimizers.matrix.roles import Role, roles_of
from gradxform.optimizers.matrix.stacks import remove_stacked_axes
from gradxform.optimizers.matrix.views import MatrixAxes, MatrixParts, View, is_route

Route: TypeAlias = MatrixAxes | None


class Reading(NamedTuple):
    """What the model shows of one leaf.

    Attributes:
        path: Its keys, joined by slashes.
        shape: Its shape.
        axes: Its layout, or `None` if that is ambiguous.
        role: What it is for.
        is_vector: Whether it is a bias, a norm's scale or the like, or a stack of those.
    """

    path: str
    shape: tuple[int, ...]
    axes: Route
    role: Role
    is_vector: bool

    @property
    def is_matrix(self) -> bool:
        """Whether a matrix method should train it."""
        return self.role == "matrix"

    @property
    def route(self) -> Route:
        """Its axes, or `None` for AdamW."""
        return self.axes if self.is_matrix else None


def _read(model: Tree, with_nnx_names: bool) -> list[Reading]:
    root, leaves = places_of(model, with_nnx_names)
    remove_stacked_axes(root)
    # A square weight is taken to be in the same order as all the others of its name.
    orders: dict[str, set[bool | None]] = collections.defaultdict(set)
    for leaf in leaves:
        orders[leaf.name] |= {shows_outputs_first(leaf)} - {None}
    layouts = {leaf: layout(leaf, orders[leaf.name] == {True}) for leaf in leaves}
    roles, readings = roles_of(root, layouts), []
    for leaf, axes in layouts.items():
        shape, role = tuple(shape_of(leaf.value)), roles[leaf]
        view = View(shape, axes) if role == "matrix" and axes else None
        if role == "matrix" and (0 in shape or (view and min(view.inputs, view.outputs) == 1)):
            role = "vector"
        readings.append(Reading(leaf.path, shape, axes, role, leaf.is_vector))
    return readings


def _require_layouts(needed: Iterable[Reading], model: list[Reading], keyword: str) -> None:
    """Refuse the layouts that are ambiguous, and show the call that settles them all."""
    unclear = [leaf for leaf in needed if leaf.axes is None]
    if not unclear:
        return
    entries = {}
    for leaf in unclear:
        exact = f"^{re.escape(leaf.path)}$"
        any_layer = re.sub(r"\d+", "[0-9]+", exact)
        alike = {(x.axes, x.shape) for x in model if re.search(any_layer, x.path)}
        entries[any_layer if len(alike) == 1 else exact] = len(leaf.shape) - 1
    overrides = ", ".join(f"{key!r}: gx.MatrixAxes(0, {last})" for key, last in entries.items())
    raise Refusal(
        f"cannot tell which axes of {unclear[0].path!r}, of shape {unclear[0].shape}, are inputs, "
        "which are outputs, and which count layers. If the first is the inputs and the last the "
        f"outputs, pass `{keyword}=gx.matrix_routes(params, {{{overrides}}})`. Otherwise put the "
        "right axes, or tuples of axes, in `MatrixAxes(inputs, outputs)`."
    )


def matrix_routes(params: Tree, overrides: Mapping[str, Route | MatrixParts] | None = None) -> Tree:
    """Where `muon` and the other matrix methods send each leaf: its `MatrixAxes`, or `None`.

    `None` means AdamW, which gets embeddings, output heads and vectors, stacked ones too. The
    rest are matrices: a convolution's window joins its inputs, attention heads are joined, and
    experts and scanned layers stay apart. All this is read from Flax's axis names, and from the
    names and shapes of each leaf and its neighbours. A layout that stays ambiguous is refused.

    Args:
        params: The whole model's parameters, which may be abstract. Leave Flax's boxes on.
        overrides: Routes by regular expression, searched for in paths such as
            `"layers/0/mlp/kernel"`. The last that matches wins. Pass the result as `routes`.
    """
    model = gradient_point(params)
    readings, chosen = _read(model, with_nnx_names=True), dict[Reading, Any]()
    for pattern, route in (overrides or {}).items():
        found = [leaf for leaf in readings if re.search(pattern, leaf.path)]
        paths = [leaf.path for leaf in readings[:4]]
        require(bool(found), f"matrix_routes: {pattern!r} matches no path. They look like {paths}.")
        chosen |= dict.fromkeys(found, route)
    _require_layouts((x for x in readings if x.is_matrix and x not in chosen), readings, "routes")
    return Leaves(bare(model)).rebuild(chosen.get(leaf, leaf.route) for leaf in readings)


def param_roles(params: Tree) -> Tree:
    """Labels for `partition`: whether each leaf is a "matrix", "embedding", "head" or "vector".

    They are read as in `matrix_routes`, but without NNX's axis names, which `update` is not given.
    A filter for each channel counts as a vector.
    """
    part = Part(params)
    return part.leaves.rebuild(leaf.role for leaf in part.readings)


def is_function(routes: Any) -> bool:
    """An Equinox model is callable, and so is a tree of routes in its shape."""
    return callable(routes) and jax.tree_util.all_leaves([routes])


def _by_path(tree: Tree) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(bare(tree), is_leaf))


class Part:
    """The leaves that a stage is shown, as part of the whole model. A mask may hide the others.

    Each list that it returns has an entry for each of those leaves.
    """

    def __init__(self, tree: Tree) -> None:
        tree, whole = gradient_point(tree), whole_model()
        self.leaves, shown = Leaves(bare(tree)), _by_path(tree)
        self._model, self._indices = tree, list(range(len(shown)))
        known = {} if whole is None else _by_path(whole)
        # A wrapper inside the mask may have made other leaves of the parameters.
        if known and all(
            path in known
            and (x is None or known[path] is None or shape_of(x) == shape_of(known[path]))
            for path, x in shown.items()
        ):
            filled = (shown.get(path) if x is None else x for path, x in known.items())
            self._model = Leaves(whole).rebuild(filled)
            self._indices = [k for k, path in enumerate(known) if path in shown]

    @functools.cached_property
    def _model_readings(self) -> list[Reading]:
        return _read(self._model, with_nnx_names=False)

    @property
    def readings(self) -> list[Reading]:
        """What `init` and `update` can both tell of each leaf."""
        return [self._model_readings[k] for k in self._indices]

    def require_layouts(self, needed: Iterable[Reading], keyword: str) -> None:
        """Refuse if any of these is ambiguous. `keyword` is the argument that would settle it."""
        _require_layouts(needed, self._model_readings, keyword)

    def require_same_without_boxes(self, keyword: str) -> None:
        """Refuse routes that rest on NNX's axis names, which only `init` is given."""
        if not any(map(is_variable, jax.tree.leaves(self._model, is_variable))):
            return
        named = _read(self._model, with_nnx_names=True)
        for k, plain in zip(self._indices, self.readings, strict=True):
            if (named[k].is_matrix, named[k].route) != (plain.is_matrix, plain.route):
                raise Refusal(
                    f"only its axis names show how to treat {plain.path!r}, and NNX does not pass "
                    f"those to `update`. Pass `{keyword}=gx.matrix_routes(nnx.state(model, "
                    "nnx.Param))`."
                )

    def default_routes(self) -> list[Route]:
        """The routes that `matrix_routes` gives these leaves in the whole model."""
        self.require_same_without_boxes("routes")
        self.require_layouts((leaf for leaf in self.readings if leaf.is_matrix), "routes")
        return [leaf.route for leaf in self.readings]

    def given_routes(self, routes: Mask) -> list[Route]:
        """From a prefix of the whole model or of this part, or a function of the whole model."""
        model = bare(self._model)
        if is_function(routes) and any(layers := layer_axes(model)):
            # Like a mask, a function is shown one layer of each stack.
            own = on_one_layer(lambda layer: Part(layer).given_routes(routes), model)
            moved = list(map(_in_stack, own, layers, Leaves(model).values))
            return [moved[k] for k in self._indices]
        routes = bare(routes(model) if is_function(routes) else routes)
        for route in jax.tree.leaves(routes, is_route):
            require(is_route(route), f"a route must be a `MatrixAxes` or `None`, but is {route!r}.")
        if (each := _for_each_leaf(routes, model)) is not None:
            return [each[k] for k in self._indices]
        if (each := _for_each_leaf(routes, self.leaves.tree)) is not None:
            return each
        raise Refusal(
            f"the routes have the leaves {leaf_paths(routes, is_route)[:6]}, but the tree has "
            f"{leaf_paths(model)[:6]}. Start from `matrix_routes(params)`."
        )


def _in_stack(route: Any, layers: tuple[int, ...], leaf: Any) -> Route:
    """The route of one layer, with its axes counted as in the stack."""
    if route is None or not layers:
        return route
    free = [k for k in range(len(shape_of(leaf))) if k not in layers]
    view = View(tuple(shape_of(leaf)[k] for k in free), route)
    inputs, outputs = (tuple(free[k] for k in side) for side in view.sides)
    return route._replace(reduction_axis=inputs, output_axis=outputs)


def _for_each_leaf(routes: Tree, tree: Tree) -> list[Route] | None:
    try:
        subtrees = structure_of(routes, is_route).flatten_up_to(tree)
    except (ValueError, TypeError):
        return None
    pairs = zip(jax.tree.leaves(routes, is_route), subtrees, strict=True)
    return [route for route, subtree in pairs for _ in jax.tree.leaves(subtree, is_leaf)]


def moments_by_leaf(state: Any, leaves: Leaves) -> list[list[Any]]:
    """For each first moment in `state` that mirrors `leaves`, what it holds at each of them."""

    def has_moment(node: Any) -> bool:
        return "mu" in getattr(node, "_fields", ())

    found = []
    for node in filter(has_moment, jax.tree.leaves(state, has_moment)):
        with contextlib.suppress(ValueError, TypeError):  # It is packed, or another model's.
            found.append(leaves.structure.flatten_up_to(node.mu))
    return found


def model_of(updates: Tree, state: Any, params: Tree) -> Tree:
    """The parameters; or else the updates, with a shape from the state for each `None`."""
    leaves = Leaves(gradient_point(updates))
    if params is not None or all(g is not None for g in leaves.values):
        return updates if params is None else params

    def filled(g: Any, *moments: Any) -> Any:
        arrays = jax.tree.leaves(moments)  # Int8 has two, of which the codes are the larger.
        if g is not None or not arrays:
            return g
        return jax.ShapeDtypeStruct(max(arrays, key=lambda x: x.size).shape, "float32")

    columns = moments_by_leaf(state, Leaves(bare(leaves.tree)))
    return leaves.rebuild(map(filled, leaves.values, *columns))
