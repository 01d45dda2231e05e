"""Reading and replacing parts of a state by name.

A key matches a dictionary's key, a field, or the class name of a `NamedTuple`. The optional
`filtering(path, value)` then says which matches count.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax

from gradxform.base.trees import is_named_tuple
from gradxform.base.types import Tree
from gradxform.storage.sparse import is_sparse

Path: TypeAlias = tuple[Any, ...]
Filter: TypeAlias = Callable[[Path, Any], bool] | None


@dataclasses.dataclass(frozen=True)
class NamedTupleKey:
    """A step in a path: the field `name` of a `NamedTuple` whose class is called `tuple_name`."""

    tuple_name: str
    name: str

    def __str__(self) -> str:
        return f"{self.tuple_name}.{self.name}"


def children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """The key and value of each child, and the structure to rebuild from; `None` for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, lambda x: x is not node or is_sparse(x))
    if pairs and not pairs[0][0]:
        return [], None

    def key(entry: Any) -> Any:
        is_field = is_named_tuple(node) and hasattr(entry, "name")
        return NamedTupleKey(type(node).__name__, entry.name) if is_field else entry

    return [(key(path[0]), child) for path, child in pairs], structure


def nodes(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every node and leaf with its path, parents first."""
    yield path, tree
    for entry, child in children(tree)[0]:
        yield from nodes(child, (*path, entry))


def _matches(path: Path, node: Any, key: Any, filtering: Filter) -> bool:
    names = [type(node).__name__] if is_named_tuple(node) else []
    if path and isinstance(path[-1], jax.tree_util.DictKey):
        names.append(path[-1].key)
    elif path and hasattr(path[-1], "name"):
        names.append(path[-1].name)
    return key in names and (filtering is None or filtering(path, node))


def get_all_with_path(tree: Tree, key: Any, filtering: Filter = None) -> list[tuple[Path, Any]]:
    """The path and value of everything called `key`."""
    return [(path, node) for path, node in nodes(tree) if _matches(path, node, key, filtering)]


def get(tree: Tree, key: Any, default: Any = None, filtering: Filter = None) -> Any:
    """The one value called `key`, or `default`. Raises `KeyError` if there are several."""
    found = get_all_with_path(tree, key, filtering)
    if len(found) > 1:
        paths = ", ".join(jax.tree_util.keystr(path) for path, _ in found)
        raise KeyError(f"Found multiple values for {key!r}: {paths}. Pick one with `filtering`.")
    return found[0][1] if found else default


def set(tree: Tree, filtering: Filter = None, /, **kwargs: Any) -> Tree:
    """`tree` with everything called by a keyword replaced. Raises `KeyError` if nothing is."""
    for key in kwargs:
        if not get_all_with_path(tree, key, filtering):
            hint = "" if filtering is None else " that `filtering` accepts"
            raise KeyError(f"Found no values matching {key!r}{hint}.")

    def replaced(path: Path, node: Any) -> Any:
        for key, value in kwargs.items():
            if _matches(path, node, key, filtering):
                return value
        pairs, structure = children(node)
        if structure is None:
            return node
        return structure.unflatten(replaced((*path, entry), child) for entry, child in pairs)

    return replaced((), tree)
