import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx

STEPS = np.arange(130)
CYCLE = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": 5, "decay_steps": 40}

SHARED_WITH_OPTAX = [
    ("constant_schedule", 0.3),
    ("linear_schedule", 1.0, 0.1, 50, 7),
    ("polynomial_schedule", 1.0, 0.1, 2.5, 50, 7),
    ("exponential_decay", 1.0, 10, 0.5, 7, True, 0.01),
    ("exponential_decay", 1.0, 10, 1.5, 0, False, 20.0),
    ("cosine_decay_schedule", 1.0, 100, 0.1, 2.0),
    ("warmup_constant_schedule", 0.0, 1.0, 10),
    ("warmup_cosine_decay_schedule", 0.1, 1.0, 10, 100, 0.05, 1.5),
    ("warmup_exponential_decay_schedule", 0.0, 1.0, 10, 20, 0.5, 5),
    ("sgdr_schedule", [CYCLE, {**CYCLE, "peak_value": 0.5}]),
    ("piecewise_constant_schedule", 1.0, {10: 0.5, 50: 0.1}),
    ("piecewise_interpolate_schedule", "linear", 1.0, {10: 2.0, 50: 0.1}),
    ("piecewise_interpolate_schedule", "cosine", 1.0, {10: 2.0, 50: 0.1}),
    ("linear_onecycle_schedule", 100, 1.0),
    ("cosine_onecycle_schedule", 101, 1.0),
]


def values(schedule):
    return jax.jit(lambda s: jax.vmap(s)(STEPS))(schedule)


@pytest.mark.parametrize("call", SHARED_WITH_OPTAX, ids=lambda call: call[0])
def test_matches_optax_as_a_jit_argument(call):
    ours, theirs = (getattr(library, call[0])(*call[1:]) for library in (gx, optax))
    np.testing.assert_allclose(values(ours), jax.jit(jax.vmap(theirs))(STEPS), rtol=1e-5, atol=2e-7)
    assert pickle.loads(pickle.dumps(ours)) == ours


@pytest.mark.parametrize(
    ("schedule", "want"),
    [
        (gx.inverse_time_schedule(2.0), 2 / (STEPS + 1)),
        (gx.inverse_time_schedule(2.0, 0.5), 2 / np.sqrt(STEPS + 1)),
        (gx.step_decay_schedule(2.0, 30, 0.1), 2 * 0.1 ** (STEPS // 30)),
        (gx.cosine_decay_schedule(2.0, 129), 1 + np.cos(np.pi * STEPS / 129)),
        (
            gx.warmup_stable_decay_schedule(0.0, 2.0, 10, 50, 40, 0.2),
            np.interp(STEPS, [0, 10, 60, 100], [0, 2, 2, 0.2]),
        ),
        (
            gx.join_schedules([gx.constant_schedule(5.0), gx.inverse_time_schedule(1.0)], [9]),
            np.where(STEPS < 9, 5, 1 / np.maximum(STEPS - 8, 1)),
        ),
        (gx.warmup_constant_schedule(0.0, 2.0, 0), np.full(130, 2)),
        (gx.linear_schedule(0.0, 2.0, 0, 5), 2 * (STEPS >= 5)),
        (gx.linear_schedule(2.0, 0.0, 0), np.full(130, 2)),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_follows_its_formula(schedule, want):
    np.testing.assert_allclose(values(schedule), want, rtol=1e-5)


def test_long_runs_keep_their_precision():
    billion = jnp.int32(10**9)
    assert gx.linear_schedule(1.0, 0.0, 3 * 10**9)(billion) == pytest.approx(2 / 3)
    assert gx.cosine_decay_schedule(1.0, 3 * 10**9)(billion) == pytest.approx(0.75)
    assert gx.linear_schedule(1.0, 0.0, 4 * 10**9)(3 * 10**9) == pytest.approx(0.25)
    assert gx.linear_schedule(0.0, 1.0, 4, 10**9)(billion + 1) == 0.25
    assert gx.exponential_decay(1.0, 1, 1 - 1e-9)(billion) == pytest.approx(np.exp(-1))
    assert gx.linear_schedule(1.0, 1e-9, 10)(10) == pytest.approx(1e-9, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.float32])
def test_any_dtype_of_count(dtype):
    schedule = gx.warmup_cosine_decay_schedule(0.0, 1.0, 3, 10)
    np.testing.assert_allclose(schedule(STEPS.astype(dtype)), schedule(STEPS), rtol=1e-6)


@pytest.mark.parametrize(
    ("tail", "share"),
    [("linear", 0.75), ("cosine", (1 + np.cos(np.pi / 4)) / 2), ("sqrt", 0.5), (2.0, 0.75**2)],
)
def test_tails_after_the_plateau(tail, share):
    rate = gx.warmup_stable_decay_schedule(0.0, 3.0, 2, 3, 4, 1.0, tail)
    np.testing.assert_allclose(
        rate(np.array([1, 5, 6, 9, 20])), [1.5, 3, 1 + 2 * share, 1, 1], 1e-6
    )
