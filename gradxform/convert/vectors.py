"""Splitting the vectors that `flatten` packs into an entry for each leaf, and joining them."""

import math
from typing import Any

import jax.numpy as jnp

from gradxform.base.numerics import working_dtype
from gradxform.convert.arrays import values_of
from gradxform.convert.entries import Entry, Model, Part, Path
from gradxform.core.counts import CountedState
from gradxform.storage.packing import LARGEST_PACKED


def _shapes(entries: dict[Path, Entry]) -> dict[Path, tuple[int, ...]]:
    return {key: entry.shape for key, entry in entries.items()}


class Vectors:
    """The packed slots of a fresh state and of a saved one.

    Attributes:
        pieces: The entries that each vector has been split into.
        unreadable: Saved vectors whose length fits no leaves that we know of.
    """

    def __init__(self, parts: list[Part], unpacked: list[Part], model: Model) -> None:
        """`unpacked` is what `parts` would be without `flatten`."""
        # Whether a rule needs a count for rounding depends on the packing.
        rules = ([x for x in xs if type(x.node) is not CountedState] for xs in (parts, unpacked))
        self.unpacked, self.model = dict(zip(*rules, strict=True)), model
        self.pieces: dict[Entry, list[Entry]] = {}
        self.unreadable: list[Entry] = []
        self._whole: set[Entry] = set()

    def packed_fields(self, part: Part) -> list[str]:
        """The fields of a fresh part that are packed."""
        plain = self.unpacked.get(part, part)
        return [x for x in sorted(part.fields) if _shapes(part.field(x)) != _shapes(plain.field(x))]

    def is_vector(self, entry: Entry) -> bool:
        """Whether a fresh entry is of a field that stays packed."""
        return entry in self._whole

    def open(self, part: Part, partner: Part | None) -> None:
        """Split the vectors of a fresh part, but for those that `partner` has packed alike."""
        for field in self.packed_fields(part):
            entries = part.field(field)
            if partner is not None and _shapes(partner.field(field)) == _shapes(entries):
                self._whole.update(entries.values())
            else:
                self._split(part, field, self.unpacked[part].field(field))

    def open_saved(self, old: Part, field: str, part: Part) -> None:
        """Split the vectors of a saved field, which may hold `part`'s leaves or all."""
        vectors = self._vectors(old, field)
        every = {(field, *path): Entry(path, x) for path, x in self.model.params.items()}
        layouts = (self.unpacked.get(part, part).field(field), every)
        is_bare = () in self.model.params
        if vectors and not any(self._split(old, field, x) for x in layouts) and not is_bare:
            self.unreadable += vectors.values()

    def _vectors(self, part: Part, field: str) -> dict[Path, Entry]:
        return {
            key: entry
            for key, entry in part.field(field).items()
            if len(entry.shape) == 1
            and (len(key) == 1 or (key[1:-1] == ("packed",) and not self.model.owner(key)))
        }

    def _split(self, part: Part, field: str, leaves: dict[Path, Entry]) -> bool:
        """Give `part` an entry for each of `leaves`, if their sizes add up to its vectors'."""
        vectors = self._vectors(part, field)
        rest = {
            self.model.key((field, *key[2:])): entry
            for key, entry in part.field(field).items()
            if key not in vectors
        }
        small = {k: x for k, x in leaves.items() if math.prod(x.shape) <= LARGEST_PACKED}
        members = {
            name: [
                key
                for key, leaf in small.items()
                if key not in rest and name[2:] in ((), (self._dtype(key, leaf),))
            ]
            for name in vectors
        }
        sizes = {name: [math.prod(leaves[k].shape) for k in members[name]] for name in vectors}
        if any(vector.shape != (sum(sizes[name]),) for name, vector in vectors.items()):
            return False
        for key in part.field(field):
            del part.entries[key]
        part.entries.update(rest)
        for name, vector in vectors.items():
            values, start = values_of(vector.value), 0
            self.pieces[vector] = []
            for key, size in zip(members[name], sizes[name], strict=True):
                piece = values[start : start + size].reshape(leaves[key].shape)
                part.entries[key], start = Entry(part.place + key, piece), start + size
                self.pieces[vector].append(part.entries[key])
        return True

    def _dtype(self, key: Path, leaf: Entry) -> str:
        """The name of the vector that a leaf goes into."""
        return working_dtype(self.model.params.get(key[1:], jnp.zeros((), leaf.dtype))).name

    def opened(self, entries: list[Entry]) -> list[Any]:
        """`entries`, with the pieces of each vector in its place."""
        return [piece for entry in entries for piece in self.pieces.get(entry, [entry])]
