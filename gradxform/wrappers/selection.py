"""Choosing leaves by their paths."""

import difflib
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Annotated, Any, TypeAlias

import jax

from gradxform.base.boxes import bare
from gradxform.base.checks import NonNegative, Refusal, argument_check, blaming, require
from gradxform.base.labels import whole_model
from gradxform.base.trees import Leaves, gradient_point, is_leaf, is_trained, slash_paths
from gradxform.base.types import AnyTransformation, GradientTransformation, Tree
from gradxform.base.variables import on_variables
from gradxform.core.chain import init_empty_state
from gradxform.core.pair import transformation
from gradxform.core.recipe import IN_ORDER, Recipe, recording
from gradxform.core.traits import Stage
from gradxform.core.walk import checked_updates
from gradxform.storage.sparse import is_sparse
from gradxform.wrappers.masks import partition

# A regular expression, a filter of NNX, the result of `select`, or a tuple of those.
Pattern: TypeAlias = Any


class Selection(Recipe, is_leaf=True):  # Optax knows a mask function by its being a callable leaf.
    """What `select` returns: a function from the parameters to a mask, which is also a value."""

    def __call__(self, params: Tree) -> Tree:
        with blaming(self.name):
            return _tree_of(params, self.build()(params))

    @functools.cached_property
    def is_traceable(self) -> bool:
        """Whether it holds only patterns. A filter of NNX may be any function."""
        return all(
            x.is_traceable if isinstance(x, Selection) else isinstance(x, str)
            for x in self.blueprint.leaves
        )


def _selection(factory: Callable[..., Any]) -> Callable[..., Selection]:
    return recording(factory, Selection, lambda recipe: recipe)


@_selection
def select(pattern: Pattern, exclude: Pattern = None) -> Any:
    """A mask of the leaves that match `pattern` and do not match `exclude`.

        adamw(1e-3, mask=select("kernel", exclude="^head/"))

    A string is a regular expression, searched for in paths such as `"block/mlp/kernel"`. Those are
    the same for dictionaries, Linen, NNX and Equinox. A filter of NNX, such as `nnx.LoRAParam`,
    works too, and a tuple means any of its members. A pattern that matches nothing is refused.
    """
    _require_valid([pattern] if exclude is None else [pattern, exclude])

    def flags(tree: Tree) -> list[bool]:
        pairs = zip(_matches(pattern, tree), _matches(exclude or (), tree), strict=True)
        return [is_in and not is_out for is_in, is_out in pairs]

    return flags


def _require_valid(patterns: Iterable[Pattern]) -> None:
    for pattern in patterns:
        if isinstance(pattern, tuple | list):
            _require_valid(pattern)
        elif isinstance(pattern, str | re.Pattern):
            try:
                re.compile(pattern)
            except re.error as error:
                raise Refusal(f"{pattern!r} is not a regular expression: {error}.") from None
        elif not (callable(pattern) or pattern is ...):
            raise Refusal(f"expected a regular expression or a filter of NNX, but got {pattern!r}.")


def _matches(pattern: Pattern, tree: Tree) -> list[bool]:
    """Whether each of `Leaves(tree)` matches. Refuses if no leaf of the whole model does."""
    if isinstance(pattern, Selection):
        return pattern.build()(tree)
    if isinstance(pattern, tuple | list):
        columns = [_matches(each, tree) for each in pattern]
        return [any(flags) for _, *flags in zip(Leaves(tree).values, *columns, strict=True)]
    flags, whole = _search(pattern, tree), whole_model()
    if any(flags) or (whole is not None and any(_search(pattern, whole))):
        return flags
    model = tree if whole is None else whole
    if not jax.tree.leaves(model):  # Such as the placeholder of `tree_map_params`.
        return flags
    text = str(getattr(pattern, "pattern", pattern))

    def likeness(path: str) -> float:
        parts = [path, *path.split("/")]
        return max(difflib.SequenceMatcher(None, text.lower(), x.lower()).ratio() for x in parts)

    nearest = sorted(slash_paths(model), key=likeness, reverse=True)[:4]
    raise Refusal(f"{pattern!r} matches no leaf. The nearest paths are {nearest}.")


def _search(pattern: Pattern, tree: Tree) -> list[bool]:
    if isinstance(pattern, str | re.Pattern) or pattern is ...:
        text = "" if pattern is ... else pattern
        return [bool(re.search(text, path)) for path in slash_paths(tree)]
    paths = [tuple(map(_key, path)) for path, _ in jax.tree.leaves_with_path(bare(tree), is_leaf)]

    def flags(variables: Tree) -> list[bool]:
        pairs = zip(paths, Leaves(variables).values, strict=True)
        is_type = isinstance(pattern, type)
        return [isinstance(x, pattern) if is_type else bool(pattern(path, x)) for path, x in pairs]

    return on_variables(flags, tree)


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _tree_of(params: Tree, labels: Iterable[Any]) -> Tree:
    """A label for each of `Leaves(params)`, as a tree. Where `params` has `None`, so has this."""
    leaves = Leaves(bare(params))
    pairs = zip(leaves.values, labels, strict=True)
    return leaves.rebuild(None if leaf is None else label for leaf, label in pairs)


def _first_matches(table: Mapping[Pattern, Any], tree: Tree, default: Any) -> list[Any]:
    """For each of `Leaves(tree)`, the entry of the first pattern that it matches."""
    found = [default] * len(Leaves(tree).values)
    for pattern, entry in reversed(list(table.items())):
        found = [entry if x else old for x, old in zip(_matches(pattern, tree), found, strict=True)]
    return found


@transformation
def groups(
    transforms: Annotated[Mapping[Pattern, AnyTransformation], IN_ORDER],
    default: AnyTransformation | None = None,
) -> GradientTransformation:
    """Give each leaf to the transformation of the first pattern that it matches.

        groups({"lora_": adamw(1e-4)}, default=set_to_zero())

    Args:
        transforms: A transformation for each pattern of `select`. The patterns also name the
            groups, in the state and in `current_learning_rate`.
        default: For the leaves that match none. Without it, those are refused.
    """
    require(isinstance(transforms, Mapping), "`transforms` must map patterns to transformations.")
    _require_valid(transforms)
    names = {
        x: x if isinstance(x, str) and x != "default" else f"group {k}"
        for k, x in enumerate(transforms)
    }
    members: dict[Hashable, Any] = {names[pattern]: tx for pattern, tx in transforms.items()}

    def labels(params: Tree) -> Tree:
        found = _first_matches(names, params, "default")
        rows = zip(slash_paths(params), Leaves(params).values, found, strict=True)
        left = [path for path, leaf, label in rows if label == "default" and leaf is not None]
        require(
            default is not None or not left,
            f"no pattern matches {left[:4]}. Give them an optimizer as `default=`, or freeze them "
            "with `default=set_to_zero()`.",
        )
        return _tree_of(params, found)

    return partition(members if default is None else members | {"default": default}, labels)


@transformation
def scale_by_path(factors: Annotated[Mapping[Pattern, Any], IN_ORDER]) -> GradientTransformation:
    """Multiply each leaf by the factor of the first pattern of `select` that it matches.

    Other leaves stay as they are. For layer-wise learning rates or muP, put it after the optimizer:
    before Adam, a factor is divided away. `current_learning_rate` leaves these factors out.
    """
    require(isinstance(factors, Mapping), "`factors` must map patterns to numbers.")
    _require_valid(factors)
    for pattern, factor in factors.items():
        if check := argument_check(f"factors[{pattern!r}]", NonNegative):
            check(factor)

    def init(params: Tree) -> Any:
        _first_matches(factors, gradient_point(params), None)  # Refuses a pattern without leaves.
        return init_empty_state(params)

    def scaled(g: Any, param: Any, factor: Any) -> Any:
        if factor is None or not is_trained(g, param):
            return g
        values = g.values if is_sparse(g) else g
        values = (factor * values).astype(values.dtype)
        return g.holding(values) if is_sparse(g) else values

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        leaves = Leaves(checked_updates(updates, params))
        own = _first_matches(factors, updates if params is None else gradient_point(params), None)
        return leaves.rebuild(leaves.map(scaled, leaves.align_params(params), own)), state

    return Stage(init, update, yields="gradient", takes_sparse_rows=True, takes_gate=True)
