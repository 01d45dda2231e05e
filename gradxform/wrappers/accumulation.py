"""Accumulating gradients over several calls."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import CountOrSchedule, require, require_state
from gradxform.base.compiling import once_per_shape
from gradxform.base.numerics import (
    cast,
    is_inexact,
    quotient,
    real_dtype,
    safe_increment,
    value_at,
    widen,
    working_dtype,
    zero_count,
)
from gradxform.base.trees import (
    fitted,
    for_each_copy,
    gradient_point,
    is_leaf,
)
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Scalar, Tree
from gradxform.core.branching import idle_unless, when_gated, where_open, zero_unless
from gradxform.core.calling import accepted
from gradxform.core.finishing import Places
from gradxform.core.pair import Recorded, stage, transformation
from gradxform.core.reductions import global_norm, global_sum
from gradxform.core.rule import missing_argument
from gradxform.storage.slots import Slot
from gradxform.storage.sparse import SparseRows, is_sparse, stored_values
from gradxform.wrappers.gathering import gathered_early, gathered_late, late_leaves, reads_twice

ShouldSkipUpdateFunction: TypeAlias = Callable[[Tree, Array, Tree], tuple[Array, Any]]


class MultiStepsState(NamedTuple):
    """The calls since the last step, the steps made, and the gradient gathered so far."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: Tree
    skip_state: Any = ()


class WeightedMultiStepsState(NamedTuple):
    """The same, and the total weight of the calls since the last step."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: Tree
    skip_state: Any
    weight: Array


def skip_not_finite(updates: Tree, gradient_step: Array, params: Tree) -> tuple[Array, Any]:
    """A `should_skip_update_fn` that skips gradients with a NaN or an infinity."""
    flags = [~jnp.isfinite(leaf) for leaf in stored_values(updates) if is_inexact(leaf)]
    count = global_sum([flag.astype(jnp.float32) for flag in flags]).astype(jnp.int32)
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


def skip_large_updates(
    updates: Tree, gradient_step: Array, params: Tree, max_squared_norm: Scalar
) -> tuple[Array, Any]:
    """With `max_squared_norm` bound, a `should_skip_update_fn` for large or NaN gradients."""
    squared = global_norm(updates) ** 2
    should_skip = ~(squared < max_squared_norm)
    squared = jnp.minimum(squared, jnp.finfo(squared.dtype).max)
    return should_skip, {"should_skip": should_skip, "norm_squared": squared}


def _checked_weight(weight: Any, like: Array) -> Array:
    """One call's weight. A negative one becomes NaN, so that it shows."""
    if weight is None:
        raise missing_argument("weight")
    require(jnp.shape(weight) == (), f"`weight` must be one number, not {jnp.shape(weight)}.")
    weight = cast(weight, like.dtype)
    return jnp.where(weight < 0, jnp.nan, weight)


def _rows_like(g: Any, total: Any) -> Any:
    """For a sparse gradient, the rows that any call has touched, so that the others stay."""
    if not is_sparse(g):
        return total
    is_touched = (total != 0).any(range(1, total.ndim))
    return SparseRows(jnp.where(is_touched, jnp.arange(len(total)), -1), total, total.shape)


def _dense(update: Any) -> Any:
    return update.to_dense() if is_sparse(update) else update


def _as_updates(totals: Tree, updates: Tree) -> Tree:
    """The totals in working precision, where `updates` has a gradient."""

    def pick(g: Any, total: Any) -> Any:
        return None if g is None else widen(total) if is_inexact(total) else total

    return jax.tree.map(pick, updates, totals, is_leaf=is_leaf)


@transformation
def _multi_steps(
    opt: GradientTransformation,
    every_k_schedule: CountOrSchedule,
    use_grad_mean: bool = True,
    should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
    accumulator_dtype: Any = jnp.float32,
    weighted: bool = False,
) -> GradientTransformation:
    inner = stage(opt)
    slot = Slot(dtype=None if accumulator_dtype == jnp.float32 else accumulator_dtype)

    def init(params: Tree) -> Any:
        first_value = once_per_shape(slot.first_value)
        totals, skip_state = jax.tree.map(first_value, gradient_point(params)), ()
        if should_skip_update_fn is not None:
            _, shapes = jax.eval_shape(should_skip_update_fn, totals, zero_count(), params)
            skip_state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        fields = zero_count(), zero_count(), inner.init(params), totals, skip_state
        if not weighted:
            return MultiStepsState(*fields)
        dtype = real_dtype(working_dtype(*jax.tree.leaves(totals)))
        return WeightedMultiStepsState(*fields, jnp.zeros((), dtype))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, WeightedMultiStepsState if weighted else MultiStepsState)
        flush = extra.get("flush", False)
        require(jnp.shape(flush) == (), f"`flush` must be one boolean, not {jnp.shape(flush)}.")
        is_skipped, skip_state, counts = None, (), jnp.array(True)
        if should_skip_update_fn is not None:
            is_skipped, skip_state = should_skip_update_fn(updates, state.gradient_step, params)
            counts = ~jnp.asarray(is_skipped)
        gathered = state.mini_step + counts
        if weighted:
            weight = jnp.where(counts, _checked_weight(extra.get("weight"), state.weight), 0)
            is_skipped, whole = weight == 0, state.weight + weight
            extra["weight"] = whole
            shares = quotient(state.weight, whole), quotient(weight, whole)
        else:
            require(
                "weight" not in extra or "weight" in accepted(inner, extra),
                "got `weight`, which it would ignore. Make it with `weighted=True`.",
            )
            weight, whole = None, gathered
            shares = state.mini_step / (state.mini_step + 1), 1 / (state.mini_step + 1)
        is_full = counts & (gathered >= value_at(every_k_schedule, state.gradient_step))
        emits = jnp.logical_or(is_full, flush) & (whole != 0)
        calls = state.gradient_step * 65521 + state.mini_step  # Only seeds rounding noise.
        late = (
            Places() if reads_twice(inner.traits, state.inner_opt_state) else late_leaves(updates)
        )
        how = updates, late, shares if use_grad_mean else (None, weight), is_skipped, calls
        totals = gathered_early(state.acc_grads, *how)

        def with_late(totals: Tree) -> Tree:
            return gathered_late(totals, *how) if late else totals

        # The step takes the totals' place in memory, so the other branch allocates nothing.
        idle = for_each_copy(params, _as_updates(totals, updates))

        def step(gate: Any) -> tuple[Tree, Any]:
            gradients = _as_updates(with_late(totals), updates)
            given = jax.tree.map(_rows_like, updates, gradients, is_leaf=is_leaf)
            result, new = inner.update(given, state.inner_opt_state, params, only_if=gate, **extra)
            result = fitted(idle, jax.tree.map(_dense, result, is_leaf=is_leaf))
            return where_open(gate, result, idle), new

        result, inner_state = when_gated(emits, step, (idle, state.inner_opt_state))
        kept = with_late(fitted(totals, gradient_point(result)))
        fields = (
            jnp.where(emits, 0, gathered),
            jnp.where(emits, safe_increment(state.gradient_step), state.gradient_step),
            inner_state,
            zero_unless(~emits, kept),
            skip_state,
        )
        result = idle_unless(emits, result)
        if weighted:
            return result, WeightedMultiStepsState(*fields, jnp.where(emits, 0, whole))
        return result, MultiStepsState(*fields)

    def stepped(old: Any, new: Any, extra: Any) -> Array:
        return new.gradient_step != old.gradient_step

    return inner.wrapped(init, update, "inner_opt_state", stepped=stepped, takes_sparse_rows=True)


_multi_steps.__name__ = "MultiSteps"


class MultiSteps(Recorded):
    """Gather gradients, and run `opt` on them at every `k`th call. Other calls return zeros.

    `update(..., flush=True)` steps at once on what there is, that call's gradient included.
    `SparseRows` are gathered in a whole table. `opt` gets the rows that are not zero.

    Args:
        opt: The optimizer. It gets the extra arguments of the call at which it runs.
        every_k_schedule: `k`, or a function from the number of steps made to `k`.
        use_grad_mean: Whether to average the gradients, or sum them.
        should_skip_update_fn: Given the gradients, the steps made and the parameters, returns
            whether to ignore this call, and a record to keep in the state.
        accumulator_dtype: How to store the gradient. Float32 widens to suit the parameters.
        weighted: Whether each call takes a `weight=`, such as its number of tokens, by which its
            gradient counts in the mean or sum. A gradient of weight zero is ignored, even if it
            is NaN, and no step is made until some call has had weight.
    """

    def __new__(
        cls,
        opt: AnyTransformation,
        every_k_schedule: CountOrSchedule,
        use_grad_mean: bool = True,
        should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: Any = jnp.float32,
        weighted: bool = False,
    ) -> Self:
        options = use_grad_mean, should_skip_update_fn, accumulator_dtype, weighted
        return cls.of(_multi_steps(opt, every_k_schedule, *options).update)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.update.arguments.values())

    @property
    def inner_opt(self) -> GradientTransformation:
        """The optimizer inside."""
        return self.update.arguments["opt"]

    def has_updated(self, state: MultiStepsState | WeightedMultiStepsState) -> Array:
        """Whether the call that returned `state` made a step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformation:
        """Itself: it is a pair already."""
        return self
