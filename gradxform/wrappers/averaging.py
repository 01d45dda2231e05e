"""A moving average of the parameters, to evaluate in their place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.base.checks import DecayOrSchedule, require_state
from gradxform.base.compiling import is_compiling
from gradxform.base.numerics import is_inexact, safe_increment, value_at, zero_count
from gradxform.base.trees import Leaves, gradient_point, require_params
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.branching import where_open
from gradxform.core.lift import lift
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import scaled_global_norm
from gradxform.core.traits import Stage
from gradxform.jaxpr import computed_after, has_large_leaves, may_rewrite
from gradxform.storage.slots import Slot
from gradxform.storage.sparse import is_sparse


class AverageParamsState(NamedTuple):
    """The steps made, the average before the last of them, and the inner state.

    `newest_share` is the share that the current parameters have yet to get in that average. They
    join it at the next call, when it is known what rounding and later stages have made of the step.
    """

    count: Array  # type: ignore[assignment]
    earlier_average: Tree
    newest_share: Array
    inner_state: Any


class _Average(NamedTuple):
    earlier_average: Tree


def _joined(_: Array, average: Array, *, param: Array, share: Array) -> tuple[Array, Array]:
    return param, average + share * (param - average)


@transformation
def average_params(
    inner: AnyTransformation, decay: DecayOrSchedule = 0.999
) -> GradientTransformation:
    """Keep a moving average of the parameters, which `eval_params` returns.

        average = decay average + (1 - decay) p        after each step, from the first parameters

    It is kept in at least float32. A call at which `inner` only gathers a gradient, or skips it,
    is not a step. The updates are `inner`'s.

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.

    Args:
        inner: The optimizer.
        decay: A number, or a schedule of the steps made before.
    """
    inner = stage(inner)
    averaging = lift(_joined, _Average, earlier_average=Slot(lambda param: param))

    def init(params: Tree) -> AverageParamsState:
        (first,) = averaging.init(params)
        return AverageParamsState(zero_count(), first, jnp.zeros((), float), inner.init(params))

    def update(
        updates: Tree, state: Any, params: Tree = None, *, only_if: Any = None, **extra: Any
    ) -> tuple[Tree, Any]:
        require_state(state, AverageParamsState)
        point, old = gradient_point(require_params(params)), state.inner_state
        updates, new = inner.update(updates, old, params, only_if=only_if, **extra)
        owed = where_open(only_if, state.newest_share, jnp.zeros_like(state.newest_share))
        _, (average,) = averaging.update(point, _Average(state.earlier_average), point, share=owed)
        is_step = _made_step(inner, old, new, extra, True)
        if is_step is None:
            moved = [x for x in jax.tree.leaves(updates) if is_inexact(x)]
            is_step = scaled_global_norm(moved).value != 0
        share = jnp.where(is_step, 1 - value_at(decay, state.count), 0).astype(owed.dtype)
        count = jnp.where(is_step, safe_increment(state.count), state.count)
        count, share = where_open(only_if, (count, share), (state.count, state.newest_share))
        return _after(average, updates), AverageParamsState(count, average, share, new)

    return inner.wrapped(init, update, "inner_state", takes_sparse_rows=True, takes_gate=True)


def _after(average: Tree, updates: Tree) -> Tree:
    """`updates`, but once the average has read the parameters, or XLA would copy those for it."""
    if not (is_compiling() and may_rewrite()) or gradient_point(updates) is not updates:
        return updates

    def waiting(u: Any, read: Any) -> Any:
        is_dense = is_inexact(u) and not is_sparse(u)
        return computed_after([read], u) if is_dense and has_large_leaves(u) else u

    leaves = Leaves(updates)
    return leaves.rebuild(leaves.map(waiting, leaves.align_state(average, "`state`")[0]))


def _made_step(tx: Stage, old: Any, new: Any, extra: Any, earlier: Any) -> Any:
    """Whether a call of `tx` made a step, given whether the stages before it passed one on.

    It is `None` if a stage that declares nothing has the last word. The updates must then tell.
    """
    traits = tx.traits
    if traits.members is None:
        moves_by_itself = traits.yields in ("average", "direction")
        is_unknown = traits.yields is None and traits.rules is None
        made = True if moves_by_itself else None if is_unknown else earlier
        made = False if traits.yields == "zero" else made
    else:
        pairs = list(zip(traits.members(old, None), traits.members(new, None), strict=True))
        made, each = earlier, []
        for before, after in pairs:
            given = made if traits.in_sequence else earlier
            made = _made_step(before.tx, before.state, after.state, extra, given)
            each += (
                [made, earlier]
                if before.tx.traits.yields == "zero" and before.mask is not None
                else [made]
            )
        if each and not traits.in_sequence:
            made = None if any(x is None for x in each) else jnp.array(each).any()
    if traits.stepped is None or made is None:
        return made
    return made & traits.stepped(old, new, extra)
