"""Lookahead, and the schedule-free methods."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.evaluation import schedule_free_eval_params
from gradxform.testing import Subject
from gradxform.wrappers.lookahead import LookaheadParams
from tests.support import (
    assert_close,
    assert_follows,
    layout,
    problem,
    trajectory,
)


@pytest.mark.parametrize("reset_state", [False, True])
def test_lookahead_matches_optax(reset_state):
    params, grads = problem(100)
    got, want = (
        trajectory(
            lib.lookahead(lib.sgd(0.1, 0.9), 3, 0.3, reset_state),
            optax.LookaheadParams.init_synced(params)
            if lib is optax
            else LookaheadParams.init_synced(params),
            grads,
        )
        for lib in (gx, optax)
    )
    assert_close(got, want, 1e-3)
    assert layout(got[1]) == layout(want[1])


def test_lookahead_follows_its_paper():
    tx, start = gx.lookahead(gx.sgd(1.0), 2, 0.25), LookaheadParams.init_synced(np.float32(0))
    updates, _ = trajectory(tx, start, np.array([1, 3, 2, 6], "f4"))
    np.testing.assert_allclose(np.cumsum(updates, 1), [[-1, -1, -3, -3], [0, -1, -1, -3]])


def test_lookahead_resets_at_the_point_where_the_copies_meet():
    tx = gx.lookahead(gx.schedule_free_sgd(1.0), 1, 0.25, reset_state=True)
    _, state = trajectory(tx, LookaheadParams.init_synced(np.float32(0)), np.ones(1, "f4"))
    assert state.fast_state.z == -0.25


def test_lookahead_loses_no_small_updates_in_half_precision():
    tx = gx.lookahead(gx.sgd(1e-3), 2, 0.5, reset_state=True)
    start = LookaheadParams.init_synced(np.ones(256, jnp.bfloat16))
    subject = Subject(tx)
    fast, slow = np.asarray(subject.run(start, np.ones((400, 256), "f4"))[0], float)
    np.testing.assert_array_equal(fast, slow)
    np.testing.assert_allclose(1 - slow.mean(), 0.2, rtol=0.03)


def test_lookahead_refuses_plain_parameters():
    tx = gx.lookahead(gx.sgd(0.1), 2, 0.5)
    with pytest.raises(ValueError, match="init_synced"):
        tx.update(1.0, tx.init(1.0), 1.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("schedule_free_sgd", {}),
        ("schedule_free_sgd", {"weight_decay": 0.1, "b1": 0.5}),
        ("schedule_free_adamw", {"weight_decay": 0.1}),
        # Equal weights hide Optax's reading the schedule one step early.
        ("schedule_free_adamw", {"warmup_steps": 5, "weight_lr_power": 0.0}),
    ],
)
def test_schedule_free_matches_optax(name, options):
    ours, theirs = (getattr(lib, name)(0.5, **options) for lib in (gx, optax.contrib))
    # Optax subtracts parameters to get the update, which costs it digits.
    with jax.enable_x64(True):
        params, grads = problem(100, dtype=np.float64)
        assert_close(trajectory(ours, params, grads), trajectory(theirs, params, grads), 1e-5)
    params = problem(1)[0]
    assert layout(ours.init(params)) == layout(theirs.init(params))


def test_schedule_free_follows_its_paper():
    def reference(y, grads):
        x, z, total = y.copy(), y.copy(), 0.0
        for t, g in enumerate(grads):
            rate = 0.3 * min(t / 4, 1)
            z = z - rate * (g + 0.1 * y)
            total += rate**2
            x += (rate**2 / total if total else 0) * (z - x)
            update = 0.9 * x + 0.1 * z - y
            y += update
            yield update

    assert_follows(gx.schedule_free_sgd(0.3, 4, weight_decay=0.1), reference)


def test_schedule_free_weights_each_step_by_its_own_rate():
    def rate(count):
        return jnp.where(count == 0, 1.0, 2.0)

    tx = gx.chain(gx.clip_by_global_norm(9.0), gx.schedule_free(gx.sgd(rate), rate))
    updates, state = trajectory(tx, np.float32(0), np.ones(2, "f4"))
    # z goes to -1 and -3, with weights 1 and 4.
    assert_close(updates.sum(), 0.9 * -2.6 + 0.1 * -3)
    assert_close(schedule_free_eval_params(state, updates.sum()), -2.6)


def test_schedule_free_loses_no_small_updates_in_half_precision():
    tx, start = gx.schedule_free_sgd(1e-3), np.ones(256, jnp.bfloat16)
    updates, state = trajectory(tx, start, np.ones((400, 256), "f4"))
    y = (1 + np.asarray(updates, float).sum(0)).astype(jnp.bfloat16)
    x = schedule_free_eval_params(state, y)
    assert x.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(x, float).mean(), 0.8, rtol=0.01)


def test_schedule_free_refusals():
    with pytest.raises(ValueError, match="`b1` must be"):
        gx.schedule_free_adamw(b1=0.0)
    with pytest.raises(ValueError, match="holds 0"):
        schedule_free_eval_params(gx.sgd(0.1).init(1.0), 1.0)
