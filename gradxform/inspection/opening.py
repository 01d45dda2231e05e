"""Opening a stage into the stages inside it, by what each declares."""

from typing import Any

from gradxform.base.labels import resolve_mask
from gradxform.base.trees import gradient_point
from gradxform.base.types import Tree
from gradxform.core.traits import Member, Stage
from gradxform.wrappers.masks import selected


def members_of(tx: Stage, state: Any, params: Tree) -> list[Member]:
    """The stages just inside `tx`. A factory that only returns a chain stands for that chain."""
    if tx.traits.members is None:
        return []
    return [
        each
        for each in tx.traits.members(state, params)
        if each.tx.name != "identity" or each.label is not None
    ]


def inputs_of(member: Member, updates: Tree, params: Tree) -> tuple[Tree, Tree]:
    """What a member is given, when the stage around it gets `updates` and `params`."""
    params = gradient_point(params)
    if member.feed is not None:
        return member.feed(updates, params)
    if member.mask is None:
        return updates, params
    keep = resolve_mask(member.mask, updates if params is None else params)
    return selected(keep, updates), None if params is None else selected(keep, params)
