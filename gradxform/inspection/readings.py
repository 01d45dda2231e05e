"""Reading the learning rate, and the size of the update after each stage."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.numerics import value_at
from gradxform.base.trees import numeric_part
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.pair import Recorded, stage
from gradxform.core.reductions import global_norm
from gradxform.transforms.scaling import ScaleByScheduleState
from gradxform.wrappers.injectable import as_stateful

# Where a wrapper keeps the state of the transformation inside it.
_INNER_FIELDS = (
    "inner_state",
    "inner_opt_state",
    "base_optimizer_state",
    "fast_state",
    "opt_state",
)


def _stages(tx: Any, state: Any, opens: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, transformation and state of each stage, with nested chains laid end to end."""
    if not isinstance(tx, Recorded):
        yield "foreign", tx, state
        return
    name, arguments, body = tx.update.name, tx.update.arguments, tx.update.build()
    if name == "chain":
        for member, part in zip(arguments["args"], state, strict=True):
            yield from _stages(member, part, opens)
    elif name == "named_chain":
        yield from ((label, member, state[label]) for label, member in arguments["args"])
    elif isinstance(body, Recorded) and opens(tx, body):
        yield from _stages(body, state, opens)
    elif name != "identity":
        yield name, tx, state


def stage_norms(
    tx: GradientTransformation, grads: Tree, state: Any, params: Tree = None, **extra: Any
) -> dict[str, Array]:
    """The global norm of the gradient, then of the update after each stage of a chain.

    It takes the arguments of `tx.update` and works under `jit`. Optimizers are opened into their
    stages; a wrapper or a member of a `named_chain` counts as one.
    """
    updates, params = numeric_part(grads), numeric_part(params)
    norms = collections.OrderedDict(gradient=global_norm(updates))
    stages = _stages(tx, state, lambda tx, body: body.update.name == "chain")
    for number, (name, member, part) in enumerate(stages, 1):
        updates, _ = stage(member).update(updates, part, params, **extra)
        norms[f"{number} {name}"] = global_norm(updates)
    return norms


def current_learning_rate(tx: GradientTransformation, state: Any) -> Any:
    """The learning rate that the next update will use. It works under `jit`.

    Along a chain, this is the product of the learning rate, `scale`, `scale_by_schedule` and
    `reduce_on_plateau`, without its sign. For a `partition`, it is a dictionary by label.
    """
    with blaming("current_learning_rate"):
        rate = _rate(tx, state)
        require(rate is not None, f"found no learning rate in {tx!r}.")
    return jax.tree.map(lambda value: jnp.abs(jnp.asarray(value, float)), rate)


def _rate(tx: Any, state: Any) -> Any:
    def opens(tx: Recorded, body: Recorded) -> bool:
        return "learning_rate" not in tx.update.arguments

    factors = []
    for _, member, part in _stages(tx, state, opens):
        is_whole = member is tx or not isinstance(member, Recorded)
        factor = _stage_rate(member, part) if is_whole else _rate(member, part)
        factors += [] if factor is None else [(member, factor)]
    masked = [member for member, _ in factors if member.update.name == "masked"]
    groups = [factor for _, factor in factors if isinstance(factor, dict)]
    if len(groups) > 1 or (masked and len(factors) > 1):
        raise Refusal("leaves get their rates from several masks. Use one `partition` instead.")
    common = math.prod(factor for _, factor in factors if not isinstance(factor, dict))
    if groups:
        return jax.tree.map(lambda rate: common * rate, groups[0])
    return common if factors else None


def _stage_rate(tx: Any, state: Any) -> Any:
    require(isinstance(tx, Recorded), f"cannot see inside {type(tx).__name__}: it is not ours.")
    name, arguments = tx.update.name, tx.update.arguments
    for key in ("learning_rate", "step_size", "step_size_fn"):
        if key in arguments:
            return value_at(arguments[key], callable(arguments[key]) and _count(state))
    if name == "reduce_on_plateau":
        return state.scale
    if name == "partition":
        parts = arguments["transforms"].items()
        rates = {key: _rate(part, state.inner_states[key].inner_state) for key, part in parts}
        return {key: rate for key, rate in rates.items() if rate is not None} or None
    if name == "inject_hyperparams":
        (call,), values = arguments["calls"], dict(state.hyperparams)
        for key, part in state.hyperparams_states.items():
            values[key] = as_stateful(call.arguments[key])(part)
        return _rate(call.make({key: values[key] for key in call.injected}), state.inner_state)
    inner = next((value for value in arguments.values() if hasattr(value, "init")), None)
    fields = [getattr(state, field) for field in _INNER_FIELDS if hasattr(state, field)]
    return None if inner is None else _rate(inner, fields[0] if fields else state)


def _count(state: Any) -> Array:
    """The count that a schedule in `state` is read at."""

    def counts(node: Any) -> bool:
        return "count" in getattr(node, "_fields", ()) or hasattr(node, "step_count")

    nodes = [node for node in jax.tree.leaves(state, counts) if counts(node)]
    own = [n for n in nodes if isinstance(n, ScaleByScheduleState)]
    require(bool(nodes), "the state holds no step count. Pass the state of this transformation.")
    node: Any = (own or nodes)[0]
    return node.step_count - 1 if hasattr(node, "step_count") else node.count
