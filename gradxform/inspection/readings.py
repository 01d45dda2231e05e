"""Reading the learning rate, and the size of the update after each stage."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.boxes import unboxed
from gradxform.base.checks import blaming, require
from gradxform.base.labels import showing_part_of
from gradxform.base.settings import using
from gradxform.base.trees import gradient_point, numeric_part
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.pair import stage
from gradxform.core.reductions import global_norm
from gradxform.core.traits import Member, Stage
from gradxform.inspection.opening import holds_transformations, inputs_of, members_of


def stage_norms(
    tx: GradientTransformation, grads: Tree, state: Any, params: Tree = None, **extra: Any
) -> dict[str, Array]:
    """The global norm of the gradient, then of the update after each stage.

    It takes the arguments of `tx.update` and works under `jit`. Optimizers and wrappers are opened
    into their stages, which run as if `grads` were all that they get and none were skipped. A
    group's stages have its label in front. A member of a `named_chain` counts as one stage.
    """
    updates, params = numeric_part(grads), numeric_part(params)
    norms = collections.OrderedDict(gradient=global_norm(updates))
    # A rule inside `flatten` is called on its own here, and knows packed state by its structure.
    with showing_part_of(gradient_point(updates if params is None else params)), using(packs=True):
        rows = _norms(
            Member(stage(tx), unboxed(state)), unboxed(updates), unboxed(params), extra, ""
        )
        for number, (name, norm) in enumerate(rows, 1):
            norms[f"{number} {name}"] = norm
    return norms


def _norms(
    member: Member, updates: Tree, params: Tree, extra: Any, prefix: str
) -> Iterator[tuple[str, Array]]:
    tx, state = member.tx, member.state
    members = members_of(tx, state, params)
    for each in members:
        given, point = inputs_of(each, updates, params)
        if each.label is not None and tx.traits.in_sequence:
            updates = each.tx.update(given, each.state, point, **extra)[0]
            yield f"{prefix}{each.label}", global_norm(updates)
            continue
        own = prefix if each.label is None else f"{prefix}{each.label}/"
        yield from _norms(each, given, point, extra, own)
        if tx.traits.in_sequence:
            updates = each.tx.update(given, each.state, point, **extra)[0]
    if not (members and tx.traits.in_sequence):
        yield f"{prefix}{tx.name}", global_norm(tx.update(updates, state, params, **extra)[0])


def current_learning_rate(tx: GradientTransformation, state: Any) -> Any:
    """The learning rate that the next update will use. It works under `jit`.

    Along a chain, this is the product of the learning rate, `scale`, `scale_by_schedule` and
    `reduce_on_plateau`, without its sign, and without any factor that a later stage such as Adam's
    divides away. Prodigy's and Mechanic's estimates are in it. Where groups of leaves have
    optimizers of their own, it is a dictionary by label.
    """
    with blaming("current_learning_rate"):
        rate = _rate(stage(tx), unboxed(state), None)
        require(rate is not None, f"found no learning rate in {tx!r}.")
    return jax.tree.map(lambda value: jnp.abs(jnp.asarray(value, float)), rate)


def _rate(tx: Stage, state: Any, earlier: Any) -> Any:
    """The rate after `tx`, given that of earlier stages: `None`, a number, or a dictionary."""
    traits, members = tx.traits, members_of(tx, state, None)
    require(
        bool(members) or tx.arguments is not None or traits.yields is not None,
        f"cannot see inside {tx.name}: it is not ours.",
    )
    require(
        bool(members) or not holds_transformations(tx.arguments) or traits.yields is not None,
        f"cannot see inside {tx.name}. Build that wrapper with `stage(inner).wrapped(...)`.",
    )
    if traits.in_sequence:
        masks = [each for each in members if _is_masked_rate(each)]
        require(len(masks) < 2, "leaves get their rates from several masks. Use one `partition`.")
        for each in members:
            earlier = _rate(each.tx, each.state, earlier)
    elif any(each.label is not None for each in members) and not traits.shares_rate:
        rates = {x.label: _rate(x.tx, x.state, _group(earlier, x.label)) for x in members}
        earlier = {label: rate for label, rate in rates.items() if rate is not None} or None
    elif members:
        inside = _rate(members[0].tx, members[0].state, earlier)
        earlier = earlier if inside is None and members[0].mask is not None else inside
    elif traits.yields in ("direction", "zero"):
        earlier = None
    if traits.rate is None:
        return earlier
    factor = traits.rate(state)
    return factor if earlier is None else jax.tree.map(lambda rate: rate * factor, earlier)


def _group(rates: Any, label: Hashable) -> Any:
    if not isinstance(rates, dict):
        return rates
    require(label in rates, "leaves get their rates from several partitions. Use one.")
    return rates[label]


def _is_masked_rate(member: Member) -> bool:
    inside = members_of(member.tx, member.state, None)
    is_masked = len(inside) == 1 and inside[0].mask is not None
    return is_masked and _rate(member.tx, member.state, None) is not None
