"""`convert_state`, and its account of what it did."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gradxform.base.checks import blaming, require
from gradxform.base.settings import using
from gradxform.base.trees import gradient_point, is_numeric, numeric_part, structure_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.convert import pytorch
from gradxform.convert.arrays import grown, joined, placed_like, plain, stored_as, values_of
from gradxform.convert.entries import Entry, Model, Part, Saved, entries_of, parts_of
from gradxform.convert.matching import Matching
from gradxform.convert.vectors import Vectors
from gradxform.core.counts import CountedState, RoundingState


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `convert_state` did, by paths such as `"0/mu/dense/kernel"`.

    Counts that only seed rounding noise are not listed when they come or go.

    Attributes:
        carried: The entries of the new state that continue saved ones.
        grown: Those that continue a shorter one, and end as `init` made them.
        reset: Those that start afresh.
        uncorrected: Of those, the ones whose stage keeps its step count. Bias correction is over
            for them, so their first steps are too large.
        dropped: The entries of the saved state that have no place in the new one.
    """

    carried: tuple[str, ...]
    grown: tuple[str, ...]
    reset: tuple[str, ...]
    uncorrected: tuple[str, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(
            f"{name} {len(paths)}: {', '.join(paths[:4])}{', ...' * (len(paths) > 4)}"
            for name, paths in vars(self).items()
            if paths
        )


def convert_state(
    state: Any,
    tx: GradientTransformation,
    params: Tree,
    *,
    names: Sequence[pytorch.Name] | None = None,
    report: Callable[[Conversion], Any] | None = None,
) -> Any:
    """A saved `state`, with the structure, shapes, dtypes and placement of `tx.init(params)`.

    Stages are matched by their fields, and their slots by the parameters' paths. So stages,
    wrappers, groups and layers may have come or gone, a table may have grown, and the storage may
    differ. What is new starts as `init` makes it.

    Args:
        state: Ours or Optax's, as it was or as the nested dictionaries that Orbax and Flax restore
            without a target; or the `state_dict` of PyTorch's Adam, AdamW or SGD.
        tx: The transformation to go on with.
        params: The parameters to go on with. They may be abstract.
        names: For a `state_dict`, the path in `params` of each of its tensors, in order. `None`
            leaves one out, and `(path, function)` says how to rearrange one.
        report: Called with the `Conversion`; `print` will do. Without it, a warning is logged if
            anything is dropped or uncorrected, and a state that would lose every slot is refused.
    """
    with blaming("convert_state"):
        params = numeric_part(params)
        model, fresh = Model(gradient_point(params)), tx.init(params)
        if pytorch.is_state_dict(state):
            state = pytorch.from_state_dict(state, names, model)
        else:
            require(names is None, "`names` is only for the `state_dict` of a PyTorch optimizer.")
        if isinstance(state, Mapping) and {"step", "opt_state"} <= set(state):
            state = state["opt_state"]  # Of a `TrainState` or an `nnx.Optimizer`.
        saved, data = Saved(jax.tree.map(plain, state), model), jax.tree.map(plain, fresh)
        entries = entries_of(data)
        parts = parts_of(data, entries, model)
        with using(packs=False):
            shapes = jax.eval_shape(lambda p: jax.tree.map(plain, tx.init(p)), params)
        vectors = Vectors(parts, parts_of(shapes, entries_of(shapes), model), model)
        matching = Matching(parts, saved, vectors)
        (report or (lambda x: _object_to_losses(x, matching)))(_account(parts, matching))

    arrays = iter(jax.tree.leaves(_filled(entries, parts, matching)))
    leaves = [placed_like(next(arrays), x) if is_numeric(x) else x for x in jax.tree.leaves(fresh)]
    return structure_of(fresh).unflatten(leaves)


def _filled(entries: list[Entry], parts: list[Part], matching: Matching) -> list[Any]:
    """The new value of each of `entries`."""
    sources, seeds = matching.sources, {}
    for part in parts:
        for key, nu in part.field("nu").items():
            mu = part.entries.get(("mu", *key[1:]))
            if nu not in sources and mu in sources and sources[mu].shape == nu.shape:
                # Divided by a second moment of zero, the carried momentum would be a huge step.
                seeds[nu] = abs(values_of(sources[mu].value)) ** 2

    def value(entry: Entry) -> Any:
        if pieces := matching.vectors.pieces.get(entry):
            return joined([values_of(value(piece)).reshape(-1) for piece in pieces])
        if entry not in sources:
            return seeds.get(entry, entry.value)
        source = sources[entry]
        return source.value if source.shape == entry.shape else grown(source.value, entry.value)

    return [stored_as(value(entry), entry.value, k) for k, entry in enumerate(entries)]


def _account(parts: list[Part], matching: Matching) -> Conversion:
    lists: dict[str, list[str]] = {field.name: [] for field in dataclasses.fields(Conversion)}
    sources, saved = matching.sources, matching.saved
    for part in parts:
        slots = matching.slots(part)
        is_counting = any(part.entries.get((name,)) in sources for name in ("count", "t"))
        for key, entry in part.entries.items():
            name = "/".join(part.place + key)
            if entry in sources:
                lists["carried" if sources[entry].shape == entry.shape else "grown"].append(name)
            elif not isinstance(part.node, CountedState | RoundingState):
                lists["reset"].append(name)
                if is_counting and key in slots and "inner_state" not in part.node._fields:
                    lists["uncorrected"].append(name)

    def is_bookkeeping(entry: Entry) -> bool:
        counts = [entry.path[:n] for n, key in enumerate(entry.path) if key == "count"]
        return (
            "descents" in entry.path[-2:]
            or entry.path == (pytorch.SCHEDULE, "count")
            or any(saved.fields[place] == set(CountedState._fields) for place in counts)
        )

    for entry in matching.vectors.opened(saved.entries):
        if entry not in matching.used and not is_bookkeeping(entry):
            lists["dropped"].append("/".join(entry.path))
    return Conversion(**{name: tuple(paths) for name, paths in lists.items()})


def _object_to_losses(conversion: Conversion, matching: Matching) -> None:
    has_slots = any(x.shape and x.dtype != "uint32" for x in matching.saved.entries)  # Not keys.
    require(
        not (conversion.dropped and has_slots) or any(matching.donors.values()),
        "none of the saved slots fits. `state` must come from the same optimizer as `tx`, or a "
        f"related one, and its paths must be those of `params`.\n{conversion}\n"
        "To go on all the same, pass `report=print`.",
    )
    if conversion.dropped or conversion.uncorrected:
        logging.getLogger("gradxform").warning(
            "convert_state dropped saved state, or added moments too late for bias correction. "
            "Pass `report=` to take this over.\n%s",
            conversion,
        )
