"""Which saved entry each entry of a fresh state continues.

A stage is known by its fields, and not by its position, which any new stage or wrapper shifts.
"""

import collections
import itertools
from typing import Any

import jax.numpy as jnp

from gradxform.base.checks import require
from gradxform.base.trees import shape_of
from gradxform.convert.entries import Entry, Part, Path, Saved
from gradxform.convert.vectors import Vectors
from gradxform.core.counts import ScaleByScheduleState


def _is_same_kind(part: Part, fields: set[str]) -> bool:
    """Whether a saved node with these `fields` is the state of a stage like `part`'s."""
    own = {key[0] for key in part.entries if key}
    if own == {"count"} or part.node is None:
        return fields - {"rounding"} == part.fields - {"rounding"}
    return own <= fields <= set(part.node._fields)


def _shares_moments(fields: set[str]) -> bool:
    """Adam, Muon and their kin all mean the same by `count`, `mu` and `nu`."""
    return {"count", "mu"} <= fields


def _in_order(part: Part) -> list[str]:
    return [key.zfill(9) for key in part.place]


def _common_end(a: Path, b: Path) -> int:
    pairs = zip(reversed(a), reversed(b), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


class Matching:
    """The saved entry for each fresh one that has any, in `sources`."""

    def __init__(self, parts: list[Part], saved: Saved, vectors: Vectors) -> None:
        self.saved, self.model, self.vectors = saved, saved.model, vectors
        self.sources: dict[Entry, Entry] = {}
        self.used: set[Entry] = set()
        self.partners: dict[Part, Part] = {}
        self.donors: dict[Part, collections.Counter[Part]] = {
            part: collections.Counter() for part in parts
        }
        self.alike = {part: self._saved(lambda x, p=part: _is_same_kind(p, x)) for part in parts}
        parts = sorted(parts, key=_in_order)
        with_slots = [part for part in parts if self.slots(part) or vectors.packed_fields(part)]
        others = [part for part in parts if part not in with_slots]

        self._pair_within_groups(with_slots)
        for part in with_slots:
            vectors.open(part, self.partners.get(part))
        self._carry_slots(with_slots)
        self._pair_within_groups(others)
        self._pair_across_groups([part for part in others if part not in self.partners])
        for part in parts:
            self._carry_shared(part)

    def is_slot(self, key: Path, entry: Entry) -> bool:
        """Whether an entry belongs to parameters, unlike a count or a hyperparameter."""
        owner = self.model.owner(key)
        if owner == ():  # The parameters are one bare array, so paths say nothing.
            return bool(entry.shape)
        return owner is not None or self.vectors.is_vector(entry)

    def slots(self, part: Part) -> dict[Path, Entry]:
        """The entries of `part` that belong to parameters."""
        return {key: entry for key, entry in part.entries.items() if self.is_slot(key, entry)}

    def _saved(self, accepts: Any) -> list[Part]:
        places = [place for place, fields in self.saved.fields.items() if accepts(fields)]
        return sorted(map(self.saved.part, places), key=_in_order)

    def _pair_within_groups(self, parts: list[Part]) -> None:
        """As many stages of a kind as before pair up in order. Otherwise, the likeliest do."""
        rivals = collections.defaultdict(list)
        for part in parts:
            rivals[tuple(old for old in self.alike[part] if old.group == part.group)].append(part)
        for olds, news in rivals.items():
            if len(olds) == len(news):
                self.partners.update(zip(news, olds, strict=True))
            else:
                self._pair_likeliest(list(itertools.product(news, olds)))

    def _pair_across_groups(self, parts: list[Part]) -> None:
        """A schedule goes on in each group that its leaves have moved to."""
        moves = {(new.group, old.group) for new, olds in self.donors.items() for old in olds}
        taken = set(self.partners.values())

        def follows(new: Path, old: Path) -> bool:
            return (new, old) in moves or new[: len(old)] == old[: len(new)]

        self._pair_likeliest(
            [
                (new, old)
                for new in parts
                for old in self.alike[new]
                if old not in taken and follows(new.group, old.group)
            ]
        )

    def _pair_likeliest(self, pairs: list[tuple[Part, Part]]) -> None:
        moves = {(new.place, old.place) for new, olds in self.donors.items() for old in olds}
        chains = {(a[:-1], b[:-1]) for a, b in moves}
        wrappers = {(a[:-n], b[:-n]) for a, b in moves for n in range(1, _common_end(a, b) + 1)}

        def likeness(pair: tuple[Part, Part]) -> tuple[int, ...]:
            new, old = pair
            return (
                len(new.entries.keys() & old.entries.keys()),
                type(new.node).__name__ == type(old.node).__name__,
                (new.place, old.place) in wrappers,  # They wrap the same stage.
                (new.place[:-1], old.place[:-1]) in chains,  # They stand beside the same stage.
                isinstance(new.node, ScaleByScheduleState) or new.place[-1:] == ("learning_rate",),
                _common_end(new.place, old.place),
            )

        taken = set()
        for new, old in sorted(pairs, key=likeness, reverse=True):
            if new not in self.partners and (new.group, old) not in taken:
                self.partners[new] = old
                taken.add((new.group, old))

    def _carry_slots(self, parts: list[Part]) -> None:
        """From a stage's partner; then from any stage of its kind; then from a related one."""
        for part, partner in self.partners.items():
            self._take(part, partner, self.slots(part))
        for part in parts:
            for old in self.alike[part]:
                self._take(part, old, self.slots(part))
        related = self._saved(_shares_moments)
        for part in filter(lambda part: _shares_moments(part.fields), parts):
            moments = {key: x for key, x in self.slots(part).items() if key[0] in ("mu", "nu")}
            for old in related:
                self._take(part, old, moments, may_grow=False)
        for entry in self.vectors.unreadable:
            require(
                entry in self.used,
                f"`flatten` packed `{'/'.join(entry.path)}` for other leaves than these, so it "
                "cannot be split. Convert in two steps: first to the old optimizer without "
                "`flatten`, with the old parameters, which may be abstract.",
            )

    def _take(self, part: Part, old: Part, slots: dict[Path, Entry], may_grow: bool = True) -> None:
        wanted = {key: entry for key, entry in slots.items() if entry not in self.sources}
        for field in {key[0] for key, x in wanted.items() if not self.vectors.is_vector(x)}:
            self.vectors.open_saved(old, field, part)
        # Slots that do not have their parameter's shape, such as factors, only make sense together.
        bundles = collections.defaultdict(list)
        for key, entry in wanted.items():
            source, owner = old.entries.get(key), self.model.owner(key)
            shape = shape_of(self.model.params.get(owner))  # type: ignore[arg-type]
            if source is not None and source not in self.used:
                is_alone = owner is None or (key[1:] == owner and entry.shape == shape)
                bundles[entry if is_alone else owner].append((source, entry, shape))
        for bundle in bundles.values():
            misfits = [each for each in bundle if not _fits(*each[:2])]
            if not misfits or (may_grow and len(misfits) == 1 and _has_grown(*misfits[0])):
                for source, entry, _ in bundle:
                    self.sources[entry] = source
                    self.used.add(source)
                    self.donors[part][old] += 1

    def _carry_shared(self, part: Part) -> None:
        """Counts go with the slots. If all of those are new, bias correction starts over too."""
        slots = self.slots(part)
        olds = [old for old, _ in self.donors[part].most_common()]
        if (olds or not slots) and part in self.partners:
            olds.append(self.partners[part])
        for key, entry in part.entries.items():
            for old in olds if key not in slots else ():
                source = old.entries.get(key)
                means_the_same = old in self.alike[part] or key == ("count",)
                if source is not None and means_the_same and _fits(source, entry):
                    self.sources[entry] = source
                    self.used.add(source)
                    break


def _kind(entry: Entry) -> list[bool]:
    return [jnp.issubdtype(entry.dtype, kind) for kind in (jnp.floating, jnp.complexfloating)]


def _fits(old: Entry, new: Entry) -> bool:
    return old.shape == new.shape and _kind(old) == _kind(new)


def _has_grown(old: Entry, new: Entry, param_shape: tuple[int, ...]) -> bool:
    """Whether a slot is longer along one axis, which is an axis of its parameter."""
    if len(old.shape) != len(new.shape) or _kind(old) != _kind(new):
        return False
    (before, after), *others = [x for x in zip(old.shape, new.shape, strict=True) if x[0] != x[1]]
    # Adafactor's factors change places when a square matrix grows.
    is_same_axis = new.shape == param_shape or before not in param_shape
    return not others and before < after and after in param_shape and is_same_axis
