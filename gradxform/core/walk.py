"""One walk over the leaves, applying several rules to each.

Neighbouring rules in a chain share a walk, and leaves of one shape share a trace, so tracing
costs one call for each leaf however long the chain is.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import blaming, require, require_parts, require_state
from gradxform.base.compiling import is_compiling, once_per_shape
from gradxform.base.keys import split_key
from gradxform.base.labels import leaf_mask
from gradxform.base.numerics import is_inexact, safe_increment, successor
from gradxform.base.rounding import Noise
from gradxform.base.settings import settings
from gradxform.base.stacks import layer_axes
from gradxform.base.trees import Leaves, gradient_point, slash_paths
from gradxform.base.types import Array, EmptyState, Tree
from gradxform.core.branching import where_open
from gradxform.core.counts import own_part, with_own_part
from gradxform.core.layers import for_stack
from gradxform.core.leaf import Leaf, step_leaf
from gradxform.core.rule import Rule, missing_argument
from gradxform.core.totals import AllLeaves
from gradxform.jaxpr import computed_after, may_rewrite
from gradxform.storage.blocks import as_blocks
from gradxform.storage.packing import Packing
from gradxform.storage.slots import any_rounded
from gradxform.storage.sparse import stored_values


def walk(
    rules: Any, updates: Tree, state: Any, params: Tree, extra: dict[str, Any], gate: Any = None
) -> tuple[Tree, Any]:
    """The update of a stage whose `rules` are nested as its `state` is.

    Where `gate` is false, the state stays as it is, and the updates are not to be used.
    """
    pairs, new = list(_pairs(rules, state)), list[Any]()
    # A rule that measures the whole tree has to wait until those before it have treated every leaf.
    starts = [k for k, (rule, _) in enumerate(pairs) if k == 0 or rule.measures]
    for start, end in itertools.pairwise([*starts, len(pairs)]):
        started = [begin_step(*pair, updates, params, extra, gate) for pair in pairs[start:end]]
        updates, own = _walk_packed(started, updates, params, gate)
        new += (
            with_own_part(old, x, gate) for (_, old), x in zip(pairs[start:], own, strict=False)
        )
    return updates, _nested(rules, state, iter(new))


def _pairs(rules: Any, state: Any) -> Iterator[tuple[Rule, Any]]:
    """Each rule with its part of the state."""
    if isinstance(rules, Rule):
        yield rules, state
    elif rules:
        require_parts(state, len(rules))
        for rule, part in zip(rules, state, strict=True):
            yield from _pairs(rule, part)


def _nested(rules: Any, state: Any, parts: Iterator[Any]) -> Any:
    """`state`, with the next of `parts` for each rule."""
    if isinstance(rules, Rule):
        return next(parts)
    nested = [_nested(rule, part, parts) for rule, part in zip(rules, state or (), strict=False)]
    return getattr(state, "_make", type(state))(nested) if rules else state


def begin_step(
    rule: Rule, state: Any, updates: Tree, params: Tree, extra: dict[str, Any], gate: Any
) -> tuple[Rule, Any]:
    """Work out what all leaves share: the rule with its keywords, and its state but for slots."""
    with blaming(rule.name):
        old, count = own_part(state)
        if rule.state._fields:
            require_state(old, rule.state)
        for name, is_needed in rule.extra_names.items():
            if is_needed and name not in extra:
                raise missing_argument(name)
        changes, t = {}, None
        if rule.counter in rule.state._fields:
            changes[rule.counter] = t = count = safe_increment(getattr(old, rule.counter))
        given = extra | {"t": t, "scalars": None, "state": old}
        if rule.seed is not None:
            changes["rng_key"], (given["key"],) = split_key(old.rng_key, rule.seed, 1)
        if rule.measures:
            given["leaves"] = AllLeaves(rule, old, updates, params)
        if rule.scalars is not None:
            result = rule.scalars(t, **{k: given[k] for k in given.keys() & rule.step_keywords})
            given["scalars"], shared = result if "state" in rule.step_keywords else (result, {})
            for name, value in shared.items():
                require(name in rule.shared, f"`scalars` set {name!r}, which is not in `shared`.")
                changes[name] = successor(value, getattr(old, name))
            if rule.measures and rule.slots:
                given["scalars"] = _after(changes, given["scalars"])
    noise, slots = None, [getattr(old, name) for name in rule.slots]
    if any_rounded(slots):
        noise = _noise_without_count(slots, updates) if count is None else Noise.fresh(count)
    changes = {name: where_open(gate, x, getattr(old, name)) for name, x in changes.items()}
    keywords = {name: given[name] for name in given.keys() & rule.keywords}
    return dataclasses.replace(rule, given=keywords, noise=noise), _replaced(old, changes)


def _noise_without_count(slots: Tree, updates: Tree) -> Noise:
    """For state from another library or an earlier release, which may lack one."""
    gradients = filter(is_inexact, stored_values(updates))
    return Noise.from_data([*jax.tree.leaves(slots), *gradients])


def _after(totals: Tree, scalars: Tree) -> Tree:
    """`scalars`, but only once the sums are done, so that the step can overwrite what they read."""
    earlier = [x for x in jax.tree.leaves(totals) if isinstance(x, jax.Array) and is_inexact(x)]
    if not (earlier and is_compiling() and may_rewrite()):
        return scalars
    return jax.tree.map(lambda x: computed_after(earlier, jnp.asarray(x)), scalars)


def _replaced(state: Any, changes: dict[str, Any]) -> Any:
    return state._replace(**changes) if changes else state


def suits_packing(rule: Rule, packing: Packing) -> bool:
    """Whether a rule gives the same result on the packed vectors as on their leaves."""
    if not packing.groups or rule.mask is not None:
        return False
    return all(rule.is_elementwise(*each) for each in packing.shapes())


def _walk_packed(
    started: list[tuple[Rule, Any]], updates: Tree, params: Tree, gate: Any
) -> tuple[Tree, list[Any]]:
    """`_walk_leaves`; under `flatten`, on packed vectors for the rules whose slots are packed."""
    if not settings().packs:
        return _walk_leaves(started, updates, params, gate)
    params, states = gradient_point(params), []
    packing = Packing(updates if params is None else params)

    def is_packed(pair: tuple[Rule, Any]) -> bool:
        slots = (getattr(pair[1], name) for name in pair[0].slots)
        return all(map(packing.is_packed, slots)) and suits_packing(pair[0], packing)

    for packs, group in itertools.groupby(started, is_packed):
        run = list(group)
        # Without slots there is nothing to gain: XLA fuses such rules into their neighbours.
        if packs and any(rule.slots for rule, _ in run):
            point = None if params is None else packing.pack(params)
            packed, new = _walk_leaves(run, packing.pack(updates), point, gate)
            updates = packing.unpack(packed)
        else:
            updates, new = _walk_leaves(run, updates, params, gate)
        states += new
    return updates, states


def _walk_leaves(
    started: list[tuple[Rule, Any]], updates: Tree, params: Tree, gate: Any
) -> tuple[Tree, list[Any]]:
    leaves, rules = Leaves(updates), [rule for rule, _ in started]
    points, columns, rebuilds = leaves.align_params(params), [], []
    for rule, state in started:
        for name in rule.slots:
            with blaming(rule.name):
                column, rebuild = leaves.align_state(getattr(state, name), f"`state.{name}`")
            columns.append(list(map(as_blocks, column)))
            rebuilds.append(rebuild)
    masks = [leaf_mask(rule.mask, updates, params) for rule in rules]
    paths: list[Any] = [None] * len(points)
    if any("path" in rule.keywords for rule in rules):
        paths = slash_paths(updates)
    count = sum(g is not None for g in leaves.values)
    drawn = {k: rule.given["key"] for k, rule in enumerate(rules) if "key" in rule.given}
    keys = {k: iter(jax.random.split(key, count)) for k, key in drawn.items()}
    is_rounded = any(rule.noise for rule in rules)
    stacks = layer_axes(updates)

    def step(chosen: tuple[int, ...], axes: tuple[int, ...], path: str | None, leaf: Leaf) -> Any:
        return step_leaf({k: for_stack(rules[k], axes) for k in chosen}, leaf, path, gate)

    step = once_per_shape(step, static_argnums=(0, 1, 2))

    def treat(g: Any, p: Any, index: int, path: str | None, *held: Any) -> tuple[Any, list[Any]]:
        if g is None:
            return g, list(held)
        chosen = tuple(k for k, mask in enumerate(masks) if mask is None or mask[index])
        own_keys = {k: next(each) for k, each in keys.items()}
        leaf = Leaf(g, p, list(held), index if is_rounded else None, own_keys)
        return step(chosen, stacks[index], path, leaf)

    rows = leaves.map(treat, points, range(len(points)), paths, *columns)
    slots = (rebuild(new[k] for _, new in rows) for k, rebuild in enumerate(rebuilds))
    states = [_replaced(x, {name: next(slots) for name in rule.slots}) for rule, x in started]
    return leaves.rebuild(update for update, _ in rows), states


def map_updates(rule: Any, updates: Tree, params: Tree, scalars: Any = None) -> Tree:
    """Apply a rule without slots to each trained leaf, with `scalars` from outside."""
    return walk(Rule(rule, scalars=lambda t: scalars), updates, EmptyState(), params, {})[0]


def checked_updates(updates: Tree, params: Tree) -> Tree:
    """The updates in working precision, checked against the parameters if those are given."""
    return map_updates(lambda g: g, updates, params)


def multiply(g: Array, *, scalars: Any) -> Array:
    """The rule of a stage that multiplies every leaf by one factor."""
    return scalars * g
