"""Schedules: functions from the number of updates already made, 0 at first, to a value."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from gradxform.base.checks import Finite, Fraction, NonNegative, Positive, Steps, WrongType, require
from gradxform.base.types import Array, Scalar, Schedule
from gradxform.core.schedule import schedule

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inverse_time_schedule",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "step_decay_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
]


def _fit(steps: Any) -> Any:
    """A number of steps that can go negative, and that JAX can hold."""
    if getattr(steps, "dtype", np.dtype(int)).kind == "u":
        return steps.astype(jnp.int32 if steps.dtype.itemsize < 4 else float)
    return float(steps) if isinstance(steps, int) and abs(steps) >= 2**31 else steps


def _since(count: Any, start: Any) -> Array:
    """`count - start`, in integers where they fit, since float32 skips steps beyond 2²⁴."""
    return jnp.asarray(_fit(count) - _fit(start))


def _remaining(count: Any, start: Any, length: Any) -> tuple[Array, Array]:
    """The shares of a transition that are done and left. One of no steps is over at once."""
    since, length = _since(count, start), _fit(length)
    span = jnp.where(length > 0, length, 1)
    done = jnp.where(since >= length, 1.0, jnp.maximum(since, 0) / span)
    left = jnp.where(
        (since <= 0) | (length == np.inf), 1 - done, jnp.maximum(length - since, 0) / span
    )
    return done, left


def _cosine(done: Array, left: Array) -> tuple[Array, Array]:
    """The same shares along half a cosine wave. Squared sines do not cancel near the ends."""
    return jnp.sin(jnp.pi / 2 * done) ** 2, jnp.sin(jnp.pi / 2 * left) ** 2


@schedule
def constant_schedule(value: Finite) -> Schedule:
    """`value` at every step."""
    return lambda count: value


@schedule
def polynomial_schedule(
    init_value: Finite,
    end_value: Finite,
    power: NonNegative,
    transition_steps: Steps,
    transition_begin: Steps = 0,
) -> Schedule:
    """`end + (init - end) (1 - x)^power`, where `x` goes from 0 to 1 during the transition.

    With `transition_steps=0` it holds the larger value: no warm-up, or no decay.
    """

    def value(count: Any) -> Array:
        done, left = _remaining(count, transition_begin, transition_steps)
        stays = (_fit(transition_steps) == 0) & (jnp.abs(init_value) > jnp.abs(end_value))
        done, left = jnp.where(stays, 0.0, done), jnp.where(stays, 1.0, left)
        if isinstance(power, int | float) and power == 1:
            return init_value * left + end_value * done
        return init_value * left**power + end_value * (1 - left**power)

    return value


@schedule
def linear_schedule(
    init_value: Finite, end_value: Finite, transition_steps: Steps, transition_begin: Steps = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, and constant before and after."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@schedule
def inverse_time_schedule(init_value: Finite, power: NonNegative = 1.0) -> Schedule:
    """`init_value / (count + 1)^power`."""
    return lambda count: init_value / (_since(count, 0) + 1.0) ** power


@schedule
def exponential_decay(
    init_value: Finite,
    transition_steps: Positive,
    decay_rate: Positive,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: Finite | None = None,
) -> Schedule:
    """`init_value decay_rate^((count - transition_begin) / transition_steps)`.

    With `staircase`, the exponent is rounded down. The value stops at `end_value`, if given.
    """

    def value(count: Any) -> Array:
        since, period = jnp.maximum(_since(count, transition_begin), 0), _fit(transition_steps)
        exponent = since // period if staircase else since / period
        rate = np.log(decay_rate) if isinstance(decay_rate, float) else jnp.log(decay_rate)
        decayed = init_value * jnp.exp(exponent * jnp.asarray(rate, float))
        if end_value is None:
            return decayed
        return jnp.where(rate < 0, jnp.maximum(decayed, end_value), jnp.minimum(decayed, end_value))

    return value


@schedule
def step_decay_schedule(
    init_value: Finite, transition_steps: Positive, decay_rate: Positive = 0.1
) -> Schedule:
    """Multiply the value by `decay_rate` every `transition_steps` steps."""
    return exponential_decay(init_value, transition_steps, decay_rate, staircase=True)


def cosine_between(start: Scalar, end: Scalar, steps: Any, exponent: Scalar) -> Schedule:
    """Half a cosine wave from `start` to `end`, which then holds."""

    def value(count: Any) -> Array:
        _, left = _cosine(*_remaining(count, 0, steps))
        return end + (start - end) * left**exponent

    return value


@schedule
def cosine_decay_schedule(
    init_value: Finite, decay_steps: Positive, alpha: Finite = 0.0, exponent: NonNegative = 1.0
) -> Schedule:
    """`init_value (alpha + (1 - alpha) ((1 + cos(pi count / decay_steps)) / 2)^exponent)`.

    It stays at `alpha init_value` after `decay_steps`.

    Loshchilov and Hutter, "SGDR: stochastic gradient descent with warm restarts", 2017.
    """
    return cosine_between(init_value, alpha * init_value, decay_steps, exponent)


@schedule
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Any]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts its steps from 0."""
    require(
        len(boundaries) == len(schedules) - 1,
        f"{len(schedules)} schedules need {len(schedules) - 1} boundaries, not {len(boundaries)}.",
    )
    for before, after in itertools.pairwise([0, *boundaries]):
        require(before <= after, "`boundaries` count from the start of training, in rising order.")
    return switching(schedules, boundaries)


def switching(schedules: Sequence[Schedule], boundaries: Iterable[Any]) -> Schedule:
    """At each step, the last schedule whose boundary has been reached."""
    reason = "wrap a number in `constant_schedule` to join it."
    require(all(map(callable, schedules)), reason, WrongType)

    def value(count: Any) -> Any:
        result = schedules[0](count)
        for following, boundary in zip(schedules[1:], boundaries, strict=False):
            since = _since(count, boundary)
            result = jnp.where(since < 0, result, following(jnp.maximum(since, 0)))
        return result

    return value


def _after_warmup(start: Scalar, peak: Scalar, steps: Any, rest: Schedule) -> Schedule:
    return join_schedules([linear_schedule(start, peak, steps), rest], [steps])


@schedule
def warmup_constant_schedule(
    init_value: Finite, peak_value: Finite, warmup_steps: Steps
) -> Schedule:
    """A straight line up to `peak_value`, which then holds."""
    return linear_schedule(init_value, peak_value, warmup_steps)


@schedule
def warmup_cosine_decay_schedule(
    init_value: Finite,
    peak_value: Finite,
    warmup_steps: Steps,
    decay_steps: Positive,
    end_value: Finite = 0.0,
    exponent: NonNegative = 1.0,
) -> Schedule:
    """A straight line up to `peak_value`, then a cosine to `end_value` at step `decay_steps`."""
    require(warmup_steps < decay_steps, "`decay_steps` includes `warmup_steps`, so must exceed it.")
    decay = cosine_between(peak_value, end_value, decay_steps - warmup_steps, exponent)
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


@schedule
def warmup_exponential_decay_schedule(
    init_value: Finite,
    peak_value: Finite,
    warmup_steps: Steps,
    transition_steps: Positive,
    decay_rate: Positive,
    transition_begin: Steps = 0,
    staircase: bool = False,
    end_value: Finite | None = None,
) -> Schedule:
    """A straight line up to `peak_value`, then `exponential_decay` from there."""
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


@schedule
def warmup_stable_decay_schedule(
    init_value: Finite,
    peak_value: Finite,
    warmup_steps: Steps,
    stable_steps: Steps,
    decay_steps: Steps,
    end_value: Finite = 0.0,
    tail: Literal["linear", "cosine", "sqrt"] | Positive = "linear",
) -> Schedule:
    """A line up to `peak_value`, a plateau, and a decay. Each phase has its own length.

    As `x` goes from 0 to 1 in the decay, the share of `peak_value` is `1 - x` if `tail` is
    `"linear"`, `(1 + cos(pi x)) / 2` if `"cosine"`, `1 - sqrt(x)` if `"sqrt"`, and `(1 - x)^tail`
    if it is a number.

    Hägele et al., "Scaling laws and compute-optimal training beyond fixed training durations",
    2024.
    """

    def curved(count: Any) -> Array:
        done, left = _remaining(count, stable_steps, decay_steps)
        share = _cosine(done, left)[1] if tail == "cosine" else left / (1 + jnp.sqrt(done))
        return end_value + (peak_value - end_value) * jnp.where(decay_steps == 0, 1, share)

    decay: Schedule = curved
    if not isinstance(tail, str) or tail == "linear":
        power = 1 if isinstance(tail, str) else tail
        decay = polynomial_schedule(peak_value, end_value, power, decay_steps, stable_steps)
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: one `warmup_cosine_decay_schedule` after another, from their arguments."""
    cycles = list(cosine_kwargs)
    ends = list(itertools.accumulate(cycle["decay_steps"] for cycle in cycles))
    return join_schedules([warmup_cosine_decay_schedule(**cycle) for cycle in cycles], ends[:-1])


def _knots(init_value: Scalar, scales: Mapping[int, Scalar] | None) -> list[tuple[Any, Scalar]]:
    """The steps and values of a piecewise schedule, from step 0."""
    knots = [(0, init_value)]
    for step, factor in sorted((scales or {}).items()):
        require(factor >= 0, f"the scale at step {step} must be >= 0, but is {factor}.")
        knots.append((step, knots[-1][1] * factor))
    return knots


def _through(knots: Sequence[tuple[Any, Scalar]], is_cosine: bool) -> Schedule:
    def value(count: Any) -> Array:
        result = jnp.asarray(knots[0][1], float)
        for (start, first), (end, last) in itertools.pairwise(knots):
            shares = _remaining(count, start, end - start)
            done, left = _cosine(*shares) if is_cosine else shares
            result = jnp.where(_since(count, start) < 0, result, first * left + last * done)
        return result

    return value


@schedule
def piecewise_constant_schedule(
    init_value: Finite, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """Multiply the value by each scale from its step on."""
    steps, values = zip(*_knots(init_value, boundaries_and_scales), strict=True)
    return switching([constant_schedule(value) for value in values], steps[1:])


@schedule
def piecewise_interpolate_schedule(
    interpolate_type: Literal["linear", "cosine"],
    init_value: Finite,
    boundaries_and_scales: Mapping[int, Scalar] | None = None,
) -> Schedule:
    """The values of `piecewise_constant_schedule` at its boundaries, joined by lines or cosines."""
    return _through(_knots(init_value, boundaries_and_scales), interpolate_type == "cosine")


@schedule
def linear_onecycle_schedule(
    transition_steps: Positive,
    peak_value: Finite,
    pct_start: Fraction = 0.3,
    pct_final: Fraction = 0.85,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
) -> Schedule:
    """Lines from `peak_value / div_factor` to the peak, back, and down by `final_div_factor`.

    The peak is at the share `pct_start` of the steps, and the return at `pct_final`.

    Smith and Topin, "Super-convergence", 2019.
    """
    require(pct_start <= pct_final, "`pct_start` must not exceed `pct_final`.")
    low = peak_value / div_factor
    steps = [_share_of(transition_steps, share) for share in (0, pct_start, pct_final, 1)]
    values = [low, peak_value, low, low / final_div_factor]
    return _through(list(zip(steps, values, strict=True)), is_cosine=False)


@schedule
def cosine_onecycle_schedule(
    transition_steps: Positive,
    peak_value: Finite,
    pct_start: Fraction = 0.3,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
) -> Schedule:
    """Cosines from `peak_value / div_factor` to the peak, then to `final_div_factor` below that.

    The peak is at the share `pct_start` of the steps.
    """
    low = peak_value / div_factor
    steps = [_share_of(transition_steps, share) for share in (0, pct_start, 1)]
    values = [low, peak_value, low / final_div_factor]
    return _through(list(zip(steps, values, strict=True)), is_cosine=True)


def _share_of(steps: Any, share: Scalar) -> Any:
    """A whole number of steps, the same whether `share` is traced in float32 or not."""
    return _fit(steps) * share * (1 + 2e-7) // 1
