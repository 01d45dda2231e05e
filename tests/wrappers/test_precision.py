"""Compensated rounding and dynamic loss scaling."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.wrappers.compensation import compensate_rounding
from gradxform.wrappers.loss_scaling import scale_loss, with_loss_scaling
from tests.support import assert_close, problem, trajectory

BF16, F16 = jnp.bfloat16, jnp.float16


def run(tx, params, grads, apply=gx.apply_updates):
    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        return (apply(carry[0], updates), state), None

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[0])(params, grads)


def test_parameter_and_residual_hold_the_exact_sum_whoever_adds():
    rng = np.random.default_rng(0)
    start = rng.normal(size=300) * 10 ** rng.uniform(-4, 1, 300)
    steps = (rng.normal(size=(200, 300)) * 10 ** rng.uniform(-7, 0, 300)).astype("f4")
    params = {"b": start.astype(BF16), "h": start.astype(F16), "f": start.astype("f4")}
    tx, grads = compensate_rounding(gx.sgd(1.0)), dict.fromkeys(params, steps)
    got, state = run(tx, params, grads)
    assert state.residual["f"] is None
    assert_close(got["f"], params["f"] - steps.sum(0, float))
    for key in "bh":
        total = np.asarray(got[key], float) + state.residual[key]
        want = params[key].astype(float) - steps.sum(0, float)
        assert (np.abs(total - want) <= 1e-6 * (np.abs(start) + np.abs(steps).sum(0))).all()
    for apply in (optax.apply_updates, eqx.apply_updates):
        for key, other in run(tx, params, grads, apply)[0].items():
            assert other.dtype == got[key].dtype
            np.testing.assert_array_equal(other.astype(float), got[key].astype(float))


@pytest.mark.parametrize(
    "tx",
    [
        compensate_rounding(gx.adam(1e-3)),
        compensate_rounding(optax.scale(-(2.0**-10) * 1.024)),
        compensate_rounding(gx.adam(1e-3), BF16),
        gx.flatten(gx.apply_if_finite(compensate_rounding(gx.adam(1e-3)), 3)),
        gx.MultiSteps(compensate_rounding(gx.sgd(2e-3)), 2),
        gx.partition({0: compensate_rounding(gx.sgd(1e-3)), 1: gx.sgd(1e-3)}, [0, 1]),
    ],
)
def test_small_updates_end_on_the_nearest_value(tx):
    params, _ = run(tx, [jnp.ones(64, BF16)] * 2, [jnp.ones((300, 64), BF16)] * 2)
    np.testing.assert_array_equal(params[0].astype(float), float(BF16(0.7)))


def test_a_bfloat16_residual_does_not_stall():
    tx = compensate_rounding(gx.sgd(1e-6), BF16)
    params, state = run(tx, jnp.ones(256, BF16), jnp.ones((5000, 256), BF16))
    assert state.residual.dtype == BF16
    total = np.asarray(params, float) + np.asarray(state.residual, float)
    assert 1 - total.mean() == pytest.approx(5e-3, rel=0.01)


def test_loss_scaling_changes_no_digits():
    params, grads = problem(10)
    inner = gx.chain(gx.clip_by_global_norm(1.0), gx.adam(0.1))
    scales = 4.0 * 2 ** (np.arange(10) // 3)
    scaled = jax.tree.map(lambda g: (g.T * scales).T.astype("f4"), grads)
    got, _ = trajectory(with_loss_scaling(inner, 4.0, 3), params, scaled)
    assert_close(got, trajectory(inner, params, grads)[0], 1e-6)


def test_the_scale_falls_at_a_bad_step_and_rises_after_good_ones():
    tx = with_loss_scaling(gx.adam(0.1), 2.0, growth_interval=2, max_scale=4.0)
    state, scales = tx.init(1.0), []
    for g in (1.0, np.inf, np.nan, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0):
        before, (update, state) = state, tx.update(g, state, 1.0)
        scales.append(state.loss_scale)
        if not np.isfinite(g):
            assert update == 0
            assert_close(state.inner_state, before.inner_state, 0)
    assert scales == [2, 1, 1, 1, 2, 2, 4, 4, 4]
    assert state.skipped_steps == 2


def test_gradients_below_the_range_of_float16_survive():
    tx = gx.chain(with_loss_scaling(gx.sgd(1.0)))

    def loss(w):
        return (w.astype(F16) * F16(2**-14)).astype("f4") * 2**-14

    state = tx.init(1.0)
    assert jax.grad(loss)(1.0) == 0
    g = jax.grad(lambda w: scale_loss(loss(w), state))(1.0)
    assert tx.update(g, state, 1.0)[0] == -(2**-28)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compensate_rounding(gx.adam(), F16), "`residual_dtype` must be"),
        (lambda: (tx := compensate_rounding(gx.adam())).update(1.0, tx.init(1.0)), "parameters"),
        (lambda: with_loss_scaling(gx.adam(), 0.0), "`initial_scale` must be"),
        (lambda: with_loss_scaling(gx.adam(), max_scale=8.0), "at most `max_scale`"),
        (lambda: scale_loss(1.0, gx.adam().init(1.0)), "one `with_loss_scaling`"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
