"""The line search for the strong Wolfe conditions."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Count,
    Decay,
    GradientTransformation,
    NonNegative,
    Positive,
    Scalar,
    Stage,
    Tree,
    cast,
    require_state,
    transformation,
)
from gradxform.optimizers.curvature.linesearch import (
    Growth,
    Line,
    Point,
    choose,
    scalar_dtype,
    violation,
    zero_gradient,
)


class ZoomLinesearchInfo(NamedTuple):
    """How many steps the last search tried, and by how much the last missed each condition."""

    num_linesearch_steps: Array
    decrease_error: Array
    curvature_error: Array


class ScaleByZoomLinesearchState(NamedTuple):
    """The last step size, the value and gradient it led to, and how it was found."""

    learning_rate: Array
    value: Array
    grad: Tree
    info: ZoomLinesearchInfo


class _Search(NamedTuple):
    """A search under way.

    `low` is the lowest point that decreases enough. Once `is_bracketed`, an acceptable step lies
    between it and `high`, and `dropped` is the end that the bracket last gave up. `choice` is the
    point, with its gradient, to take if the search stops now.
    """

    low: Point
    high: Point
    dropped: Point
    choice: tuple[Point, list[Array]]
    info: ZoomLinesearchInfo
    is_bracketed: Array
    is_over: Array


def _interpolate(low: Point, high: Point, third: Point) -> Array:
    """The next trial: a cubic's minimum, else a parabola's, else the middle of the bracket."""
    width, reach = high.step - low.step, third.step - low.step
    # With d the distance from `low`, the cubic is value + slope d + b d² + a d³. Each other
    # point gives b + a d, and the parabola takes the one at `high` for its b.
    bend = ((high.value - low.value) / width - low.slope) / width
    other_bend = ((third.value - low.value) / reach - low.slope) / reach
    a = (bend - other_bend) / (width - reach)
    b = bend - a * width
    root = jnp.sqrt(b * b - 3 * a * low.slope)
    cubic = jnp.where(b > 0, -low.slope / (b + root), (root - b) / (3 * a))
    distance = width / 2
    # A trial near an end would hardly shrink the bracket. NaN, from too few points, fails too.
    for candidate, margin in ((-low.slope / (2 * bend), 0.1), (cubic, 0.2)):
        distance = jnp.where(abs(candidate / width - 0.5) < 0.5 - margin, candidate, distance)
    return low.step + distance


@transformation
def scale_by_zoom_linesearch(
    max_linesearch_steps: Count,
    max_learning_rate: Positive | None = None,
    tol: NonNegative = 0.0,
    increase_factor: Growth = 2.0,
    slope_rtol: Decay = 1e-4,
    curv_rtol: NonNegative = 0.9,
    approx_dec_rtol: NonNegative | None = 1e-6,
    stepsize_precision: NonNegative = 1e-5,
    initial_guess_strategy: Literal["keep", "one"] = "keep",
    verbose: bool = False,
) -> GradientTransformation:
    """Scale the updates `u`, which must descend, to meet the strong Wolfe conditions.

    With `h(a) = f(p + a u)`, it lengthens the step `a` until it has a bracket, then narrows that
    until, to within `tol`,

        h(a) <= h(0) + slope_rtol a h'(0)    and    |h'(a)| <= curv_rtol |h'(0)|

    Rounding hides the decrease near a minimum, so the first condition may give way to

        h'(a) <= (2 slope_rtol - 1) h'(0)    and    h(a) <= h(0) + approx_dec_rtol |h(0)|

    Call `update(u, state, params, value=f(p), grad=grad, value_fn=f)`; further keywords go to `f`.
    A search that fails says so in `state.info`. It takes the best step that decreased enough, else
    its last trial, or no step if the loss is not finite there. Derivatives treat `a` as a constant.

    Nocedal and Wright, "Numerical optimization", 2006, algorithms 3.5 and 3.6. Hager and Zhang,
    "Algorithm 851: CG_DESCENT, a conjugate gradient method with guaranteed descent", 2006.

    Args:
        max_linesearch_steps: The most trials in one search.
        max_learning_rate: The longest step, taken even if the slope is still steep there.
        tol: Slack in the conditions.
        increase_factor: Lengthens the step while there is no bracket.
        slope_rtol: The share of the decrease promised by the slope that must come true.
        curv_rtol: The share of the slope that may remain. Infinity drops the condition.
        approx_dec_rtol: See above. `None` turns the approximate condition off.
        stepsize_precision: In a bracket this narrow, enough decrease alone will do.
        initial_guess_strategy: Try the last step size first, or 1, as quasi-Newton methods want.
        verbose: Print the outcome of each search.
    """
    longest = jnp.inf if max_learning_rate is None else max_learning_rate

    def init(params: Tree) -> ScaleByZoomLinesearchState:
        dtype = scalar_dtype(params)
        value, *errors = (jnp.full((), jnp.inf, dtype) for _ in range(3))
        info = ZoomLinesearchInfo(jnp.zeros((), jnp.int32), *errors)
        return ScaleByZoomLinesearchState(jnp.ones((), dtype), value, zero_gradient(params), info)

    def errors(origin: Point, new: Point, is_finite: Array) -> list[Array]:
        rise = new.value - origin.value
        decrease = rise - slope_rtol * new.step * origin.slope
        if approx_dec_rtol is not None:
            flat = rise - approx_dec_rtol * abs(origin.value)
            approximate = jnp.maximum(new.slope - (2 * slope_rtol - 1) * origin.slope, flat)
            decrease = jnp.minimum(decrease, approximate)
        allowed = jnp.where(origin.slope == 0, 0, curv_rtol * abs(origin.slope))
        excesses = decrease, abs(new.slope) - allowed
        return [violation(cast(excess, new.step.dtype), is_finite) for excess in excesses]

    def advance(line: Line, guess: Array, old: _Search) -> _Search:
        low, high, count = old.low, old.high, old.info.num_linesearch_steps + 1
        longer = jnp.minimum(jnp.where(count == 1, guess, increase_factor * low.step), longest)
        step = jnp.where(old.is_bracketed, _interpolate(low, high, old.dropped), longer)
        new, grad = line.probe(cast(step, line.dtype))
        is_finite = jnp.isfinite(new.value) & jnp.isfinite(new.slope)
        info = ZoomLinesearchInfo(count, *errors(line.origin, new, is_finite))
        decreases = info.decrease_error <= tol
        passes = decreases & (info.curvature_error <= tol)

        overshoots = ~decreases | ((new.value >= low.value) & (count > 1))
        onward = jnp.where(old.is_bracketed, high.step - low.step, 1)
        turns = ~overshoots & (new.slope * onward >= 0)
        is_bracketed = old.is_bracketed | overshoots | turns
        dropped = choose(overshoots | turns, high, low)
        low, high = choose(overshoots, low, new), choose(overshoots, new, choose(turns, low, high))

        best = old.choice[0]
        is_best = decreases & (~old.is_bracketed | (new.value < best.value))
        has_step = is_best | (best.step > 0)
        is_narrow = old.is_bracketed & (abs(onward) <= stepsize_precision)
        is_last = count >= max_linesearch_steps
        is_chosen = passes | is_best | (is_last & ~has_step & is_finite)
        return _Search(
            low,
            high,
            choose(old.is_bracketed, dropped, low),
            choose(is_chosen, (new, grad), old.choice),
            info,
            is_bracketed,
            passes | is_last | (is_narrow & has_step) | (~is_bracketed & (step >= longest)),
        )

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
        require_state(state, ScaleByZoomLinesearchState)
        with jax.numpy_dtype_promotion("standard"):
            line = Line(updates, params, value, grad, value_fn, extra)
            origin, no = line.origin, jnp.zeros((), bool)
            # A search that took no step must not hold all later ones at zero.
            keeps = (state.learning_rate > 0) & (initial_guess_strategy == "keep")
            guess = jnp.where(keeps, state.learning_rate, 1)
            info = ZoomLinesearchInfo(jnp.zeros((), jnp.int32), origin.step, origin.step)
            end = jax.lax.while_loop(
                lambda search: ~search.is_over,
                lambda search: advance(line, guess, search),
                _Search(origin, origin, origin, (origin, line.grad), info, no, no),
            )
            (step, value, _), found = end.choice
            step, info = jax.lax.stop_gradient((step, end.info))
            if verbose:
                jax.debug.print("zoom: step size {}, value {}, {}", step, value, info)
            stored = line.put(found, state.grad)
            return line.scaled(step), ScaleByZoomLinesearchState(step, value, stored, info)

    return Stage(init, update, yields="gradient")
