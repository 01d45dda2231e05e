"""Reading the learning rate, and the size of the update after each stage."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradxform.base.boxes import unboxed
from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.labels import showing_part_of
from gradxform.base.settings import using
from gradxform.base.trees import gradient_point, numeric_part
from gradxform.base.types import AnyTransformation, Array, Tree
from gradxform.base.variables import Variables
from gradxform.core.pair import stage, transformations_in
from gradxform.core.reductions import global_norm
from gradxform.core.traits import Member, Stage
from gradxform.inspection.opening import inputs_of, members_of


def stage_norms(
    tx: AnyTransformation, grads: Tree, state: Any, params: Tree = None, **extra: Any
) -> dict[str, Array]:
    """The global norm of the gradient, then of the update after each stage.

    It takes the arguments of `tx.update` and works under `jit`. Optimizers and wrappers are opened
    into their stages, which run as if `grads` were all that they get and none were skipped. A
    group's stages have its label in front. A member of a `named_chain` counts as one stage.
    """
    updates, params = numeric_part(grads), numeric_part(params)
    norms = collections.OrderedDict(gradient=global_norm(updates))
    model = gradient_point(updates if params is None else params)
    # A rule inside `flatten` is called on its own here, and knows packed state by its structure.
    with Variables().note(model).shown(), showing_part_of(model), using(packs=True):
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


def current_learning_rate(tx: AnyTransformation, state: Any) -> Any:
    """The learning rate that the next update will use. It works under `jit`.

    Along a chain, this is the product of the learning rate, `scale`, `scale_by_schedule` and
    `reduce_on_plateau`, without its sign, and without any factor that a later stage such as Adam's
    divides away. Prodigy's and Mechanic's estimates are in it. Where groups of leaves have
    optimizers of their own, it is a dictionary by label.
    """
    with blaming("current_learning_rate"):
        rate = _rate(stage(tx), unboxed(state), None)
        require(rate is not None, f"found no learning rate in {tx!r}.")
        return _known(rate)


class _Unknown(NamedTuple):
    """Stands for a rate that cannot be given, unless a later stage divides it away."""

    reason: str


class _ForSome(NamedTuple):
    """The rate of the leaves in a mask. It is the answer only if no other stage has one."""

    rate: Any


_SEVERAL = _Unknown("leaves get their rates from several masks. Use one `partition` instead.")


def _rate(tx: Stage, state: Any, earlier: Any) -> Any:
    """The rate after `tx`, given that of earlier stages: `None`, a number, or a dictionary."""
    traits, members = tx.traits, members_of(tx, state, None)
    if traits.in_sequence:
        for each in members:
            earlier = _rate(each.tx, each.state, earlier)
    elif any(each.label is not None for each in members) and not traits.shares_rate:
        rates = {x.label: _rate(x.tx, x.state, _group(earlier, x.label)) for x in members}
        earlier = {label: rate for label, rate in rates.items() if rate is not None} or None
    elif members and members[0].mask is not None and members[0].label is None:
        if (inside := _rate(members[0].tx, members[0].state, None)) is not None:
            earlier = _ForSome(inside) if earlier is None else _SEVERAL
    elif members:
        earlier = _rate(members[0].tx, members[0].state, earlier)
    elif traits.yields in ("direction", "zero"):
        earlier = None
    elif traits.rate is None and tx.arguments is None and traits.yields is None:
        earlier = _Unknown(f"cannot see inside {tx.name}: it is not ours.")
    elif (
        traits.rate is None
        and any(map(_may_have_rate, transformations_in(tx.arguments)))
        and traits.yields != "gradient"
    ):
        earlier = _Unknown(
            f"cannot see inside {tx.name}. Build it with `stage(inner).wrapped(...)`."
        )
    return earlier if traits.rate is None else _scaled(earlier, traits.rate(state))


def _may_have_rate(tx: Any) -> bool:
    return stage(tx).traits.yields not in ("gradient", "average", "direction")


def _scaled(rate: Any, factor: Any) -> Any:
    if isinstance(rate, dict):
        return {label: _scaled(each, factor) for label, each in rate.items()}
    if isinstance(rate, _ForSome | _Unknown):
        return _SEVERAL if isinstance(rate, _ForSome) else rate
    return factor if rate is None else rate * factor


def _known(rate: Any) -> Any:
    if isinstance(rate, _Unknown):
        raise Refusal(rate.reason)
    if isinstance(rate, dict):
        return {label: _known(each) for label, each in rate.items()}
    return _known(rate.rate) if isinstance(rate, _ForSome) else jnp.abs(jnp.asarray(rate, float))


def _group(rates: Any, label: Hashable) -> Any:
    if not isinstance(rates, dict):
        return rates
    require(label in rates, "leaves get their rates from several partitions. Use one.")
    return rates[label]
