"""Rounding noise never stands still, and never locks onto a periodic gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.base.rounding import Noise

pytestmark = pytest.mark.sampled

BF16 = jnp.bfloat16


def ones(step, params):
    return jax.tree.map(jnp.ones_like, params)


def train(tx, params, steps, gradient=ones, state=None):
    """With plain addition, as in Flax and Equinox."""

    def step(number, carry):
        updates, state = tx.update(gradient(number, carry[0]), carry[1], carry[0])
        return jax.tree.map(jnp.add, carry[0], updates), state

    start = params, tx.init(params) if state is None else state
    end = jax.jit(lambda start: jax.lax.fori_loop(0, steps, step, start))(start)
    return jax.tree.map(lambda x: np.asarray(x, float), end[0])


def on_mesh(x):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))


def test_a_round_of_steps_visits_each_stratum_once():
    noise = jax.vmap(lambda t: Noise.stratified(t, np.uint32(0)).bits((3,), 0))(jnp.arange(256))
    for rows in np.asarray(noise).reshape(4, 64, 3):
        np.testing.assert_array_equal(np.sort(rows >> 26, 0).T, [np.arange(64)] * 3)


def test_no_period_is_noisier_than_independent_draws():
    def spread(period):
        def gradient(step, p):
            return (step % period == 0) * jnp.ones_like(p)

        def step(number, carry):
            updates, state = tx.update(gradient(number, carry[0]), carry[1], carry[0])
            return carry[0] + updates, state

        end, _ = jax.lax.fori_loop(0, 100 * period, step, (start, tx.init(start)))
        return end.astype("f4").std()

    tx, start = gx.sgd(1e-3), jnp.full(256, 0.99, BF16)
    periods = jnp.array([2, 3, 8, 13, 32, 34, 64, 89, 128, 144])
    assert jax.jit(jax.vmap(spread))(periods).max() < 0.022  # Independent draws give 0.017.


@pytest.mark.parametrize(
    "group",
    [
        lambda is_on: gx.sgd(lambda count: 1e-3 * is_on(count)),
        lambda is_on: gx.conditionally_mask(gx.sgd(1e-3), is_on),
    ],
)
def test_a_group_trains_after_another_has_stopped(group):
    tx = gx.partition({0: group(lambda t: t < 200), 1: group(lambda t: t >= 200)}, [0, 1])
    for end in train(tx, [jnp.ones(512, BF16)] * 2, 400):
        assert end.mean() == pytest.approx(0.8, abs=0.005)
        assert end.std() < 0.04


@pytest.mark.parametrize(
    ("tx", "want"),
    [
        (gx.chain(gx.scale_by_adam(), gx.scale(1e-3)), 1.3),
        (gx.chain(gx.trace(0.0), gx.scale(1e-3)), 1.3),
        (gx.scale_by_learning_rate(1e-3, flip_sign=False), 1.3),
        (gx.chain(gx.clip(9.0), optax.sgd(1e-3)), 0.7),
        (gx.chain(gx.compensate_rounding(gx.adam(1e-2)), gx.scale(0.1)), 0.7),
        (gx.chain(gx.lift(lambda g: -1e-3 * g, yields="step")), 0.7),
    ],
)
def test_every_kind_of_step_is_rounded(tx, want):
    assert train(tx, jnp.ones(2048, BF16), 300).mean() == pytest.approx(want, abs=0.01)


def test_state_made_for_float32_parameters_still_moves_them():
    tx = gx.adam(1e-3)
    end = train(tx, jnp.ones(2048, BF16), 300, state=tx.init(jnp.ones(2048)))
    assert end.mean() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("dtype", [jnp.int8, BF16])
def test_a_sum_without_a_count_keeps_growing_on_a_mesh(dtype):
    end = train(gx.compress_state(gx.adagrad(0.01), dtype), on_mesh(jnp.zeros((128, 64))), 2000)
    assert end.mean() == pytest.approx(-0.88, abs=0.03)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_apply_updates_moves_a_few_rows_on_a_mesh(dtype):
    update = jnp.zeros((64, 64), dtype).at[-8:].set(1e-3)
    start = on_mesh(jnp.ones((64, 64), BF16))
    end = jax.lax.fori_loop(0, 500, lambda _, p: gx.apply_updates(p, update), start)
    assert np.asarray(end[-8:], float).mean() == pytest.approx(1.5, abs=0.02)


def test_a_small_leaf_of_a_target_network_follows_with_the_rest():
    old = [on_mesh(jnp.ones(4096, BF16)), jnp.ones((), BF16)]
    new = jax.tree.map(lambda x: 2 * x, old)
    old = jax.lax.fori_loop(0, 700, lambda _, x: gx.incremental_update(new, x, 0.001), old)
    assert np.asarray(old[0], float).mean() == pytest.approx(1.5, abs=0.02)
    assert old[1] > 1.25


def test_apply_updates_gives_the_same_bits_whether_or_not_it_knows_the_updates():
    params, grads = (jax.random.normal(jax.random.key(k), (4096,), BF16) for k in (0, 1))
    updates, _ = gx.sgd(0.3).update(grads, gx.sgd(0.3).init(params), params)
    known, copied = (gx.apply_updates(params, u) for u in (updates, updates.copy()))
    np.testing.assert_array_equal(known.astype(float), copied.astype(float))


@pytest.mark.parametrize("tx", [gx.schedule_free_adamw(1e-2), gx.mechanize(gx.adam(1.0))])
def test_methods_that_read_their_steps_from_the_parameters_follow_float32(tx):
    start, best = (jax.random.normal(jax.random.key(k), (1024,), BF16) for k in (0, 1))

    def gradient(step, p):
        return p - best + jax.random.normal(jax.random.key(step), p.shape) / 50

    got, want = (train(tx, start.astype(dtype), 600, gradient) for dtype in (BF16, "f4"))
    assert np.linalg.norm(got - want) < 0.01 * np.linalg.norm(want)
