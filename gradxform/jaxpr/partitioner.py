"""Running a function of whole arrays on their shards, inside `shard_map`.

The function is traced at the whole shapes, so it need know nothing of shards. Each operation
then runs on the shards where `splittable_axes.py` says that it can, with a `psum` if it reduces.
Any other gathers its operands first, so an unknown one costs communication but is never wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from gradxform.base.checks import Refusal
from gradxform.base.numerics import is_inexact
from gradxform.base.shards import Shard, Split, model_axes, shard_count, varied, varying_axes
from gradxform.base.types import Tree
from gradxform.jaxpr.availability import require_reading
from gradxform.jaxpr.interpreter import evaluate
from gradxform.jaxpr.primitives import Trait, called_jaxpr, has_trait, scan_counts
from gradxform.jaxpr.splittable_axes import labels_of
from gradxform.jaxpr.unstable import bind


def on_shards(closed: Any, inputs: Sequence[Shard], splits: Sequence[Split]) -> list[Any]:
    """The results of a jaxpr of whole arrays, each split as `splits` says."""
    require_reading("to run an optimizer on shards")
    inputs = [*map(Shard.whole, closed.consts), *inputs]
    floats = [k for k, x in enumerate(inputs) if is_inexact(x.value)]
    results = [k for k, aval in enumerate(closed.out_avals) if is_inexact(aval)]

    def run(program: Any, shards: list[Shard], splits: Sequence[Split]) -> list[Any]:
        return list(map(Shard.under, _evaluate(program, shards), splits))

    def as_shards(values: Sequence[Any], places: Any) -> list[Shard]:
        return [Shard(values[k], inputs[k].split) for k in places]

    @jax.custom_jvp
    def call(*values: Any) -> list[Any]:
        shards, count = as_shards(values, range(len(values))), len(closed.consts)
        return list(map(Shard.under, _evaluate(closed, shards[count:], shards[:count]), splits))

    @call.defjvp
    def call_jvp(values: Any, tangents: Any) -> Any:
        # Differentiate first and split afterwards, or custom derivatives would be lost.
        def whole(*args: Any) -> list[Any]:
            def of_floats(*moved: Any) -> Any:
                given = dict(zip(floats, moved, strict=True))
                every = [given.get(k, x) for k, x in enumerate(args[: len(values)])]
                count = len(closed.consts)
                outs = evaluate(closed, every[count:], consts=every[:count])
                return [outs[k] for k in results]

            return jax.jvp(of_floats, [args[k] for k in floats], list(args[len(values) :]))[1]

        shards = as_shards(values, range(len(values))) + as_shards(tangents, floats)
        program = jax.make_jaxpr(whole)(*(x.whole_type for x in shards))
        derivatives = dict(
            zip(results, run(program, shards, [splits[k] for k in results]), strict=True)
        )
        outs = call(*values)
        return outs, [
            varied(derivatives[k], varying_axes(x)) if k in derivatives else zero_from_primal(x)
            for k, x in enumerate(outs)
        ]

    return call(*(x.value for x in inputs))


@jax.jit
def _split_first_axis(batch: Any) -> Any:
    """A mark in the trace, which `_equation` finds by its name."""
    return batch


def by_first_axis(function: Callable[..., Tree], batches: Tree) -> Tree:
    """`function(*batches)`. Under `sharded`, each device takes its share of their first axis."""
    axes = model_axes()
    if not axes:
        return function(*batches)
    count = len(batches[0])

    def padded_and_split(x: Any) -> Any:
        return _split_first_axis(
            jnp.concatenate([x, jnp.zeros((-count % shard_count(axes), *x.shape[1:]), x.dtype)])
        )

    return jax.tree.map(lambda x: x[:count], function(*jax.tree.map(padded_and_split, batches)))


def _evaluate(
    program: Any, inputs: Sequence[Shard], consts: Sequence[Shard] | None = None
) -> list[Shard]:
    return evaluate(program, inputs, _equation, Shard.whole, consts)


def _equation(eqn: Any, inputs: list[Shard]) -> list[Shard]:
    name = eqn.primitive.name
    if name in ("pvary", "optimization_barrier"):
        return inputs
    if eqn.params.get("name") == "_split_first_axis":
        split = (model_axes(), *Shard.whole(inputs[0].value).split[1:])
        return [Shard(inputs[0].under(split), split)]
    if not any(x.axes or varying_axes(x.value) for x in inputs):
        return list(map(Shard.whole, bind(eqn, [x.value for x in inputs])))
    if has_trait(eqn, Trait.CALLS):
        return _evaluate(called_jaxpr(eqn), inputs)
    return _CONTROL.get(name, _operation)(eqn, inputs)


def _operation(eqn: Any, inputs: list[Shard]) -> list[Shard]:
    """Run one primitive, keeping each operand's split wherever the primitive allows it."""
    labels, variables = labels_of(eqn), [*eqn.invars, *eqn.outvars]
    lengths = [
        pair
        for row, v in zip(labels, variables, strict=True)
        for pair in zip(row, v.aval.shape, strict=True)
    ]
    chosen: dict[Any, tuple[str, ...]] = {}  # The mesh axes that split each label.
    for row, shard in zip(labels, inputs, strict=False):
        for label, names in zip(row, shard.split, strict=True):
            is_free = label not in (None, *chosen) and not set(names) & set().union(
                *chosen.values()
            )
            if (
                names
                and is_free
                and all(n % shard_count(names) == 0 for x, n in lengths if x == label)
            ):
                chosen[label] = names
    splits = [tuple(chosen.get(label, ()) for label in row) for row in labels]

    values = list(map(Shard.under, inputs, splits))
    axes = varying_axes(*values).union(*chosen.values())
    if _mesh_axes(eqn):
        if split := _mesh_axes(eqn) & frozenset().union(*(x.axes for x in inputs)):
            raise Refusal(
                f"a member calls `{eqn.primitive.name}` over {sorted(split)}, which splits the "
                "parameters. Members see whole leaves, so leave that collective out."
            )
        axes |= _mesh_axes(eqn)
    params = dict(eqn.params)  # Those that state a shape must state the shard's.
    for key, k in (("shape", -1), ("new_sizes", -1), ("limit_indices", 0), ("slice_sizes", 0)):
        if chosen and key in params:
            params[key] = tuple(
                n // shard_count(x) for n, x in zip(params[key], splits[k], strict=True)
            )
    results = bind(eqn.replace(params=params), [varied(x, axes) for x in values])

    reduced = tuple(name for x, names in chosen.items() if x not in labels[-1] for name in names)
    if reduced:
        results = [_reduced(eqn.primitive.name, results[0], reduced)]
    return list(map(Shard, results, splits[len(inputs) :]))


def _mesh_axes(eqn: Any) -> set[str]:
    """The axes of a collective."""
    named = jax.tree.leaves([eqn.params.get("axes"), eqn.params.get("axis_name")])
    return {name for name in named if isinstance(name, str)}


def _reduced(name: str, partial: Any, axes: tuple[str, ...]) -> Any:
    if name not in ("reduce_max", "reduce_min"):
        return jax.lax.psum(partial, axes)
    # `pmax` has no derivative, and may drop a NaN.
    parts = jax.lax.all_gather(partial, axes, to="invarying")
    return parts.max(0) if name == "reduce_max" else parts.min(0)


def _type_matcher(inputs: list[Shard]) -> Callable[[Sequence[Shard], Sequence[Split]], list[Any]]:
    """Gives values the one type that all branches, or all iterations of a loop, must agree on."""
    own = frozenset().union(*(varying_axes(x.value) - x.axes for x in inputs))
    return lambda shards, splits: [
        varied(x.under(split), own.union(*split)) for x, split in zip(shards, splits, strict=True)
    ]


def _cond(eqn: Any, inputs: list[Shard]) -> list[Shard]:
    def traced(branch: Any) -> tuple[Any, list[Split]]:
        splits: list[Split] = []

        def run() -> list[Any]:
            results = _evaluate(branch, inputs[1:])
            splits.extend(x.split for x in results)
            return [x.value for x in results]

        return jax.make_jaxpr(run)(), splits

    branches, match_types = list(map(traced, eqn.params["branches"])), _type_matcher(inputs)
    options = zip(*(splits for _, splits in branches), strict=True)
    finest = [max(each, key=lambda split: sum(map(len, split))) for each in options]

    def with_matching_types(closed: Any, splits: list[Split]) -> Callable[[], list[Any]]:
        return lambda: match_types(list(map(Shard, evaluate(closed, []), splits)), finest)

    return list(
        map(
            Shard,
            jax.lax.switch(inputs[0].value, [with_matching_types(*b) for b in branches]),
            finest,
        )
    )


def _while(eqn: Any, inputs: list[Shard]) -> list[Shard]:
    params, match_types = eqn.params, _type_matcher(inputs)
    i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    splits = [x.split for x in inputs[j:]]

    def condition(carry: list[Any]) -> Any:
        return _evaluate(params["cond_jaxpr"], [*inputs[:i], *map(Shard, carry, splits)])[0].value

    def body(carry: list[Any]) -> list[Any]:
        shards = [*inputs[i:j], *map(Shard, carry, splits)]
        return match_types(_evaluate(params["body_jaxpr"], shards), splits)

    return list(
        map(Shard, jax.lax.while_loop(condition, body, match_types(inputs[j:], splits)), splits)
    )


def _scan(eqn: Any, inputs: list[Shard]) -> list[Shard]:
    params, match_types = eqn.params, _type_matcher(inputs)
    i, count = scan_counts(eqn)
    carry, rows = inputs[i : i + count], inputs[i + count :]
    splits, row_splits = [x.split for x in carry], [x.split[1:] for x in rows]
    stacked: list[Split] = []

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        shards = [*inputs[:i], *map(Shard, carry + row, splits + row_splits)]
        results = _evaluate(params["jaxpr"], shards)
        stacked[:] = [((), *x.split) for x in results[count:]]
        return match_types(results[:count], splits), [x.value for x in results[count:]]

    xs = [x.under(((), *x.split[1:])) for x in rows]
    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    last, ys = jax.lax.scan(body, match_types(carry, splits), xs, **options)
    return list(map(Shard, last + ys, splits + stacked))


_CONTROL = {"cond": _cond, "while": _while, "scan": _scan}
