"""The schedules to which Optax gives a meaning where the main namespace refuses."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import gradxform as gx
from gradxform.base.checks import Finite, NonNegative, Positive, require
from gradxform.base.types import Scalar, Schedule
from gradxform.core.schedule import schedule
from gradxform.optax_compat.accepting import unchecked
from gradxform.schedules import cosine_between, switching


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`jnp.where`, except that Python's numbers stay as they are: an integer may exceed int32."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    return jnp.where(condition, if_true, if_false)


@schedule
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Any]) -> Schedule:
    """At each step, the last schedule whose boundary has been reached.

    Spare boundaries or schedules are ignored, and the boundaries may come in any order.
    """
    return switching(schedules, boundaries)


@schedule
def polynomial_schedule(
    init_value: Finite,
    end_value: Finite,
    power: NonNegative,
    transition_steps: Scalar,
    transition_begin: Finite = 0,
) -> Schedule:
    """`gradxform.polynomial_schedule`. A length of 0 or less, or of infinity, holds `init_value`.

    The exception is a warm-up of 0 steps from 0, which would never train. It is over at once.
    """
    holds = (transition_steps < 0) | (transition_steps == np.inf)
    holds |= (transition_steps == 0) & (init_value != 0)
    end, steps = _where(holds, init_value, end_value), _where(holds, 0, transition_steps)
    begin = _where(transition_begin < 0, 0, transition_begin)
    return gx.polynomial_schedule(init_value, end, power, steps, begin)


@schedule
def linear_schedule(
    init_value: Finite, end_value: Finite, transition_steps: Scalar, transition_begin: Finite = 0
) -> Schedule:
    """`polynomial_schedule` with a power of 1."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@schedule
def exponential_decay(
    init_value: Finite,
    transition_steps: Scalar,
    decay_rate: NonNegative,
    transition_begin: Finite = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """`gradxform.exponential_decay`. A rate of 0, or a length of 0 or less, holds `init_value`."""
    holds = (transition_steps <= 0) | (decay_rate == 0)
    steps, rate = _where(holds, 1, transition_steps), _where(holds, 1.0, decay_rate)
    begin = _where(transition_begin < 0, 0, transition_begin)
    end = None if end_value is None else unchecked(_where(holds, init_value, end_value))
    return gx.exponential_decay(init_value, steps, rate, begin, staircase, end)


@schedule
def warmup_cosine_decay_schedule(
    init_value: Finite,
    peak_value: Finite,
    warmup_steps: Finite,
    decay_steps: Scalar,
    end_value: Finite = 0.0,
    exponent: NonNegative = 1.0,
) -> Schedule:
    """`gradxform.warmup_cosine_decay_schedule`. After a peak of 0, the value stays at 0."""
    require(warmup_steps < decay_steps, "`decay_steps` includes `warmup_steps`, so must exceed it.")
    end, steps = _where(peak_value == 0, 0.0, end_value), decay_steps - warmup_steps
    decay = cosine_between(peak_value, end, steps, exponent)
    return switching([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])


@schedule
def warmup_exponential_decay_schedule(
    init_value: Finite,
    peak_value: Finite,
    warmup_steps: Finite,
    transition_steps: Scalar,
    decay_rate: NonNegative,
    transition_begin: Finite = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """A straight line up to `peak_value`, then `exponential_decay` from there."""
    options = transition_steps, decay_rate, transition_begin, staircase, end_value
    decay = exponential_decay(peak_value, *options)
    return switching([linear_schedule(init_value, peak_value, warmup_steps), decay], [warmup_steps])


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """One `warmup_cosine_decay_schedule` after another, from their arguments."""
    cycles = list(cosine_kwargs)
    schedules = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    return join_schedules(schedules, list(itertools.accumulate(x["decay_steps"] for x in cycles)))


def _whole_share(share: Scalar, steps: Any) -> Scalar:
    """`share` rounded down to a whole step in float64, where 0.7 of 90 steps is 62."""
    is_known = isinstance(share, int | float) and isinstance(steps, int | float) and steps > 0
    return int(share * steps) / steps if is_known else share


def linear_onecycle_schedule(
    transition_steps: Positive,
    peak_value: Finite,
    pct_start: Scalar = 0.3,
    pct_final: Scalar = 0.85,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
) -> Schedule:
    """`gradxform.linear_onecycle_schedule`, with its turns at the steps where Optax has them."""
    start, final = (_whole_share(share, transition_steps) for share in (pct_start, pct_final))
    if isinstance(final, float) and start < final == 1:  # With no third phase, one line goes down.
        scales: dict[Any, Scalar] = {
            round(start * transition_steps): div_factor,
            transition_steps: 1 / final_div_factor,
        }
        return gx.piecewise_interpolate_schedule("linear", peak_value / div_factor, scales)
    factors = div_factor, final_div_factor
    return gx.linear_onecycle_schedule(transition_steps, peak_value, start, final, *factors)


def cosine_onecycle_schedule(
    transition_steps: Positive,
    peak_value: Finite,
    pct_start: Scalar = 0.3,
    div_factor: Positive = 25.0,
    final_div_factor: Positive = 1e4,
) -> Schedule:
    """`gradxform.cosine_onecycle_schedule`, with its peak at the step where Optax has it."""
    start, factors = _whole_share(pct_start, transition_steps), (div_factor, final_div_factor)
    return gx.cosine_onecycle_schedule(transition_steps, peak_value, start, *factors)
