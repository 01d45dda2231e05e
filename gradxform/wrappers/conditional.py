"""Running a transformation at some steps only."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.base.checks import require, require_state
from gradxform.base.compiling import compiled
from gradxform.base.numerics import filled_like, safe_increment, zero_count
from gradxform.base.trees import fitted
from gradxform.base.types import AnyTransformation, Array, GradientTransformation, Tree
from gradxform.core.branching import either
from gradxform.core.pair import stage, transformation
from gradxform.core.walk import checked_updates, map_updates

ConditionFn: TypeAlias = Callable[..., Any]


class ConditionallyMaskState(NamedTuple):
    """The number of calls, skipped ones included, and the inner state."""

    step: Array
    inner_state: Any


class ConditionallyTransformState(NamedTuple):
    """The inner state, and the number of calls, skipped ones included."""

    inner_state: Any
    step: Array


_unchanged = compiled(checked_updates)


@compiled
def _zeros(updates: Tree, params: Tree) -> Tree:
    def rule(g: Array) -> Array:
        # On JAX 0.10, a branch that takes a gradient only for its sharding copies the state.
        like = jnp.full_like if jax.typeof(g).sharding.mesh.empty else filled_like
        return like(g, -0.0)  # Not 0, which a GPU would share with the gradients' first zeros.

    return map_updates(rule, updates, params)


def _conditional(
    inner: AnyTransformation,
    condition: ConditionFn,
    forward_extra_args: bool,
    kind: type[Any],
    skip: Callable[[Tree, Tree], Tree],
) -> GradientTransformation:
    require(callable(condition), "`should_transform_fn` must be a function of the step.")
    inner = stage(inner)

    def init(params: Tree) -> Any:
        return kind(step=zero_count(), inner_state=inner.init(params))

    def runs(old: Any, new: Any, extra: Any) -> Any:
        return condition(old.step, **(extra if forward_extra_args else {}))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, kind)
        is_due = runs(state, None, extra)
        require(
            jnp.shape(is_due) == (),
            f"`should_transform_fn` must return one boolean, but gave shape {jnp.shape(is_due)}.",
        )

        def run() -> tuple[Tree, Any]:
            likes = skip(updates, params)  # For their dtypes, on which the branches must agree.
            changed, new = inner.update(updates, state.inner_state, params, **extra)
            return fitted(likes, changed), new

        result, inner_state = either(
            is_due, run, lambda: (skip(updates, params), state.inner_state)
        )
        return result, kind(step=safe_increment(state.step), inner_state=inner_state)

    if skip is _zeros:
        return inner.wrapped(init, update, "inner_state", stepped=runs)
    return inner.wrapped(init, update, "inner_state", frozen=None)  # Skipped, it freezes nothing.


@transformation
def conditionally_mask(
    inner: AnyTransformation,
    should_transform_fn: ConditionFn,
    forward_extra_args: bool = False,
) -> GradientTransformation:
    """Run `inner` at some steps. At the others, return zeros and leave its state alone.

    Args:
        inner: The transformation. It always gets the extra arguments of `update`.
        should_transform_fn: Says whether to run, from the number of earlier calls.
        forward_extra_args: Whether `should_transform_fn` gets the extra arguments too.
    """
    return _conditional(
        inner, should_transform_fn, forward_extra_args, ConditionallyMaskState, _zeros
    )


@transformation
def conditionally_transform(
    inner: AnyTransformation,
    should_transform_fn: ConditionFn,
    forward_extra_args: bool = False,
) -> GradientTransformation:
    """As `conditionally_mask`, but at the other steps the updates pass through unchanged."""
    return _conditional(
        inner, should_transform_fn, forward_extra_args, ConditionallyTransformState, _unchanged
    )
