"""A table of a transformation's stages."""

from collections.abc import Iterator
from typing import Any

import jax

from gradxform.base.trees import numeric_part
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.pair import stage
from gradxform.core.schedule import RecordedSchedule
from gradxform.core.visits import Visit, survey
from gradxform.inspection.table import Table


def describe(tx: GradientTransformation, params: Tree, *, max_leaves: int = 3) -> Table:
    """The stages of `tx`, their hyperparameters, the leaves each touches, and their state's size.

    Nothing is allocated, and `params` may be abstract. The result shows as text in a terminal and
    as a table in a notebook. A stage that touches only some leaves names up to `max_leaves`.
    """
    root = survey(stage(tx).init, numeric_part(params))
    rows = [
        [
            "  " * depth + visit.name,
            _hyperparameters(visit),
            _leaves(_touched(visit), len(root.paths), max_leaves),
            f"{visit.state_bytes:,}",
        ]
        for depth, visit in _shown(root, 0)
    ]
    return Table(["stage", "hyperparameters", "leaves", "state bytes"], rows, text_columns=3)


def _touched(visit: Visit) -> list[str]:
    """The leaves that it was given, less those that a mask keeps from its only member."""
    is_mask = len(visit.members) == 1 and "masked" in (visit.name, visit.members[0].name)
    return _touched(visit.members[0]) if is_mask else visit.paths


def _holds_transformations(value: Any) -> bool:
    nodes = jax.tree.leaves(value, lambda node: hasattr(node, "update") and hasattr(node, "init"))
    return any(hasattr(node, "init") for node in nodes)


def _shown(visit: Visit, depth: int) -> Iterator[tuple[int, Visit]]:
    """The visits worth a row. A factory that only returns another stage stands for it."""
    yield depth, visit
    while len(visit.members) == 1:
        is_wrapper = _holds_transformations(visit.arguments) or visit.name == "inject_hyperparams"
        if is_wrapper and visit.name != "named_chain":
            break
        visit = visit.members[0]
    for member in visit.members:
        if member.name != "identity":
            yield from _shown(member, depth + 1)


def _hyperparameters(visit: Visit) -> str:
    def shown(value: Any) -> str | None:
        if isinstance(value, RecordedSchedule):
            return f"{value.name}(...)"
        if isinstance(value, float):
            return f"{value:.7g}"
        if value is True or type(value) in (int, str):
            return repr(value)
        return getattr(value, "__name__", None)

    # An optimizer's arguments are shown once, at the stages that they go to.
    members = [member for _, member in _shown(visit, 0)][1:]
    if len(members) > 1 and not _holds_transformations(visit.arguments):
        return ""
    texts = {name: shown(value) for name, value in (visit.arguments or {}).items()}
    return ", ".join(f"{name}={text}" for name, text in texts.items() if text)


def _leaves(paths: list[str], total: int, limit: int) -> str:
    if len(paths) == total:
        return f"all {total}"
    names = [*paths[:limit], "..."] if len(paths) > limit else paths
    return f"{len(paths)} of {total}" + (f": {', '.join(names)}" if names else "")
