"""A state as arrays by path, which reads the same whichever library saved and restored it."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from gradxform.base.boxes import bare
from gradxform.base.numerics import dtype_of
from gradxform.base.trees import is_named_tuple, is_numeric, shape_of
from gradxform.base.types import Tree
from gradxform.storage.blocks import Int8Blocks
from gradxform.storage.slots import is_stored_array
from gradxform.tree.lookup import children, nodes

Path: TypeAlias = tuple[str, ...]

_BOX = "value"  # The key under which Flax's boxes hold their array.


@dataclasses.dataclass(eq=False)
class Entry:
    """One array of a state, or one `Int8Blocks`. `path` leads to it from the state's root."""

    path: Path
    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that it stands for."""
        return shape_of(self.value.codes if is_stored_array(self.value) else self.value)

    @property
    def dtype(self) -> Any:
        """The dtype of the values that it stands for."""
        return np.dtype(np.float32) if is_stored_array(self.value) else dtype_of(self.value)


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one stage, without that of any stage inside it.

    Attributes:
        place: Its path in the whole state.
        entries: Its arrays by their path from there, such as `("mu", "dense", "kernel")`.
        fields: Its fields that hold an array, or a stage that has one.
        node: The `NamedTuple` itself, unless it was restored as a dictionary.
    """

    place: Path
    entries: dict[Path, Entry]
    fields: set[str]
    node: Any = None

    @property
    def group(self) -> Path:
        """The labels of the `partition`s that it is in."""
        pairs = zip(self.place, self.place[1:], strict=False)
        return tuple(label for field, label in pairs if field == "inner_states")

    def field(self, name: str) -> dict[Path, Entry]:
        """The entries of one field."""
        return {key: entry for key, entry in self.entries.items() if key[:1] == (name,)}


class Model:
    """The parameters by path."""

    def __init__(self, params: Tree) -> None:
        self.params = {path_of(at): x for at, x in jax.tree.leaves_with_path(bare(params))}
        self.classes = {type(node) for _, node in nodes(params)}

    def owner(self, key: Path) -> Path | None:
        """The path of the parameter that an entry of a `Part` belongs to, if any."""
        return next((key[1:n] for n in range(len(key), 0, -1) if key[1:n] in self.params), None)

    def key(self, path: Path) -> Path:
        """A path within a `Part`, without the keys of boxes."""
        owner = self.owner(path)
        if owner is None:
            return path[:1] + _unboxed(path[1:])
        return path[:1] + owner + tuple(key for key in path[1 + len(owner) :] if key != _BOX)


def path_of(keys: Iterable[Any]) -> Path:
    """JAX's path as strings. An index, a field and a dictionary's key then look alike."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _unboxed(path: Path) -> Path:
    return _unboxed(path[:-1]) if path[-1:] == (_BOX,) else path


def entries_of(state: Any) -> list[Entry]:
    """Every array, in the order of the leaves. Codes and their scales make one entry."""
    found = [Entry(path_of(at), x) for at, x in jax.tree.leaves_with_path(state) if is_numeric(x)]
    halves: dict[Path, dict[str, Entry]] = collections.defaultdict(dict)
    for entry in found:
        path = _unboxed(entry.path)
        if path and path[-1] in Int8Blocks._fields and entry.dtype in ("int8", "uint8", "int16"):
            halves[path[:-1]][path[-1]] = entry
    for path, pair in halves.items():
        if len(pair) == 2:
            codes, scales = pair["codes"], pair["scales"]
            codes.path, codes.value = path, Int8Blocks(codes.value, scales.value)
            scales.value = None
    return [entry for entry in found if entry.value is not None]


def stage_nodes(node: Any, model: Model, path: Path = (), start: int = 0) -> Iterator[Any]:
    """The path and `NamedTuple` of each stage. `path[start:]` is the path within a field."""
    if is_named_tuple(node):
        # One parameter's slot may be a `NamedTuple` too, as `Int8Blocks` is.
        is_slot = start and _unboxed(path[start:]) in model.params
        if type(node) in model.classes or (is_slot and not type(node).__name__.endswith("State")):
            return
        yield path, node
        for name, child in zip(node._fields, node, strict=True):
            yield from stage_nodes(child, model, (*path, name), len(path) + 1)
    else:
        for key, child in children(node)[0]:
            yield from stage_nodes(child, model, path + path_of([key]), start)


def parts_of(state: Any, entries: list[Entry], model: Model) -> list[Part]:
    """Share out the entries of a state that `init` made among its stages."""
    stages = dict(stage_nodes(state, model))
    stages = {place: node for place, node in stages.items() if not is_stored_array(node)}
    parts = {place: Part(place, {}, set(), node) for place, node in stages.items()}
    for entry in entries:
        path = entry.path
        around = [path[:n] for n in range(len(path)) if path[:n] in stages]
        if not around:  # Another library's stage, whose state may be any tree.
            depth = next((n for n, key in enumerate(path) if not key.isdigit()), len(path))
            around = [path[: max(0, min(depth, len(path) - 1))]]
            parts.setdefault(around[0], Part(around[0], {}, set()))
        for place in around:
            parts[place].fields.update(path[len(place) :][:1])
        parts[around[-1]].entries[model.key(path[len(around[-1]) :])] = entry
    return [part for part in parts.values() if part.entries]


class Saved:
    """A saved state. It may have lost its classes, so any of its nodes could be a stage's."""

    def __init__(self, state: Any, model: Model) -> None:
        self.model, self.entries = model, entries_of(state)
        self.nodes = dict(stage_nodes(state, model))
        self.fields: dict[Path, set[str]] = collections.defaultdict(set, {(): set()})
        for entry in self.entries:
            for n, key in enumerate(entry.path):
                self.fields[entry.path[:n]].add(key)
        self._parts: dict[Path, Part] = {}

    def part(self, place: Path) -> Part:
        """The node at `place`, read as a stage's state."""
        if place not in self._parts:
            n = len(place)
            entries = {self.model.key(x.path[n:]): x for x in self.entries if x.path[:n] == place}
            self._parts[place] = Part(place, entries, self.fields[place], self.nodes.get(place))
        return self._parts[place]
