"""The line search for sufficient decrease."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Count,
    Decay,
    Domain,
    GradientTransformation,
    NonNegative,
    Positive,
    Scalar,
    Stage,
    Tree,
    all_finite,
    cast,
    require_state,
    transformation,
)
from gradxform.optimizers.curvature.linesearch import (
    Growth,
    Line,
    choose,
    scalar_dtype,
    violation,
    zero_gradient,
)

Shrinkage: TypeAlias = Annotated[Scalar, Domain("a number in (0, 1)", lambda x: (x > 0) & (x < 1))]


class BacktrackingLinesearchInfo(NamedTuple):
    """How many steps the last search tried, and by how much the last one missed (zero if not)."""

    num_linesearch_steps: Array
    decrease_error: Array


class ScaleByBacktrackingLinesearchState(NamedTuple):
    """The last step size, the value (and gradient, if stored) it led to, and how it was found."""

    learning_rate: Array
    value: Array
    grad: Tree
    info: BacktrackingLinesearchInfo


@transformation
def scale_by_backtracking_linesearch(
    max_backtracking_steps: Count,
    slope_rtol: Decay = 1e-4,
    decrease_factor: Shrinkage = 0.8,
    increase_factor: Growth = 1.5,
    max_learning_rate: Positive = 1.0,
    atol: NonNegative = 0.0,
    rtol: NonNegative = 0.0,
    store_grad: bool = False,
    verbose: bool = False,
) -> GradientTransformation:
    """Shrink the step size `a` until the updates `u`, which must descend, lower the loss enough.

        f(p + a u) <= f(p) + rtol |f(p)| + slope_rtol a <u, grad> + atol

    Call `update(u, state, params, value=f(p), grad=grad, value_fn=f)`; further keywords go to `f`.
    If no trial passes, the last is taken and `state.info` says so. If the loss is not finite
    there, no step is taken. Derivatives treat `a` as a constant.

    Nocedal and Wright, "Numerical optimization", 2006, algorithm 3.1.

    Args:
        max_backtracking_steps: How often the step size may shrink in one search.
        slope_rtol: The share of the decrease promised by the slope that must come true.
        decrease_factor: Multiplies the step size after each failed trial.
        increase_factor: The first trial is this times the last search's result.
        max_learning_rate: Caps the first trial.
        atol: Absolute slack in the condition.
        rtol: Relative slack in the condition.
        store_grad: Keep the gradient at the new point, for `value_and_grad_from_state`.
        verbose: Print the outcome of each search.
    """

    def init(params: Tree) -> ScaleByBacktrackingLinesearchState:
        dtype = scalar_dtype(params)
        return ScaleByBacktrackingLinesearchState(
            jnp.ones((), dtype),
            jnp.full((), jnp.inf, dtype),
            zero_gradient(params) if store_grad else None,
            BacktrackingLinesearchInfo(jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, dtype)),
        )

    def search(line: Line, last: Array) -> tuple[Array, Array, BacktrackingLinesearchInfo]:
        origin = line.origin

        def trial(carry: Any) -> Any:
            step, _, (count, _) = carry
            step = cast(jnp.where(count > 0, decrease_factor * step, step), line.dtype)
            value = line.value(step)
            bound = origin.value + rtol * abs(origin.value) + slope_rtol * step * origin.slope
            error = cast(violation(value - bound, jnp.isfinite(value)), line.dtype)
            return step, value, BacktrackingLinesearchInfo(count + 1, error)

        def goes_on(carry: Any) -> Array:
            count, error = carry[2]
            return (count == 0) | ((error > atol) & (count <= max_backtracking_steps))

        # A search that took no step must not hold all later ones at zero.
        guess = jnp.minimum(increase_factor * jnp.where(last > 0, last, 1), max_learning_rate)
        info = BacktrackingLinesearchInfo(jnp.zeros((), jnp.int32), origin.step)
        return jax.lax.while_loop(goes_on, trial, (cast(guess, line.dtype), origin.value, info))

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        value: Scalar,
        grad: Tree,
        value_fn: Callable[..., Scalar],
        **extra: Any,
    ) -> tuple[Tree, Any]:
        require_state(state, ScaleByBacktrackingLinesearchState)
        with jax.numpy_dtype_promotion("standard"):
            line = Line(updates, params, value, grad, value_fn, extra)
            step, value, info = search(line, state.learning_rate)
            moves, stored = jnp.isfinite(value), None
            if store_grad:
                found = line.probe(jnp.where(moves, step, 0))[1]
                moves &= all_finite(found)
                stored = line.put(choose(moves, found, line.grad), state.grad)
            step, value = choose(moves, (step, value), line.origin[:2])
            if verbose:
                jax.debug.print("backtracking: step size {}, value {}, {}", step, value, info)
            step, info = jax.lax.stop_gradient((step, info))
            return line.scaled(step), ScaleByBacktrackingLinesearchState(step, value, stored, info)

    return Stage(init, update, yields="gradient")
