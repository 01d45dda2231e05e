"""Half-precision parameters lose no updates, whoever adds them."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradxform as gx
from gradxform import optax_compat
from gradxform.base.rounding import round_to
from tests.support import assert_close, trajectory

BF16, F16 = jnp.bfloat16, jnp.float16


def descend(tx, dtype, steps, apply):
    ones = {"one": jnp.ones((), dtype), "many": jnp.ones(500, dtype)}

    def step(_, carry):
        updates, state = tx.update(ones, carry[1], carry[0])
        return apply(carry[0], updates), state

    params, _ = jax.lax.fori_loop(0, steps, step, (ones, tx.init(ones)))
    return float(params["one"]), np.asarray(params["many"], float).mean()


@pytest.mark.parametrize("apply", [gx.apply_updates, optax.apply_updates, eqx.apply_updates])
@pytest.mark.parametrize(("dtype", "rate"), [(BF16, 1e-3), (BF16, 1e-2), (F16, 1e-4)])
def test_updates_of_any_size_add_up(apply, dtype, rate):
    one, many = descend(gx.sgd(rate), dtype, round(0.5 / rate), apply)
    assert one == pytest.approx(0.5, abs=0.02)
    assert many == pytest.approx(0.5, abs=0.004)


@pytest.mark.parametrize(
    "tx",
    [
        gx.adam(gx.constant_schedule(1e-3)),
        gx.chain(gx.scale_by_adam(), gx.scale(-1e-3)),
        gx.chain(gx.sgd(1.0), gx.scale_by_schedule(lambda count: 1e-3)),
        gx.chain(gx.scale_by_schedule(lambda count: -1e-3)),
        gx.momentum(5e-4, 0.5),
        gx.MultiSteps(gx.sgd(2e-3), 2),
        gx.chain(gx.sgd(2e-3), optax.scale(0.5)),
    ],
)
def test_rounding_comes_after_the_last_stage(tx):
    assert descend(tx, BF16, 500, optax.apply_updates) == pytest.approx((0.5, 0.5), abs=0.02)


def test_flax_train_state_reaches_a_half():
    ones = {"w": jnp.ones(4, BF16)}
    state = TrainState.create(apply_fn=None, params=ones, tx=gx.adam(1e-3))
    state = jax.lax.fori_loop(0, 500, lambda _, s: s.apply_gradients(grads=ones), state)
    assert state.params["w"].dtype == BF16
    np.testing.assert_allclose(state.params["w"].astype(float), 0.5, atol=0.02)


@pytest.mark.parametrize("dtype", [BF16, jnp.float32])
def test_apply_updates_rounds_a_foreign_update_without_bias(dtype):
    update = jnp.full(1000, -1e-3, dtype)
    p = jax.lax.fori_loop(0, 500, lambda _, p: gx.apply_updates(p, update), jnp.ones(1000, BF16))
    assert np.asarray(p, float).mean() == pytest.approx(0.5, abs=0.01)


def test_gradients_are_not_rounded_against_the_parameters():
    tx, p = gx.chain(gx.clip_by_global_norm(1.0), gx.scale(2.0)), jnp.ones(8, BF16)
    updates, _ = trajectory(tx, p, jnp.full((3, 8), 2**-20, BF16))
    np.testing.assert_array_equal(updates.astype(float), 2**-19)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_rounding_picks_a_neighbour_with_the_right_mean(dtype):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=200) * 10 ** rng.uniform(-8, 4, 200)).astype("f4")
    np.testing.assert_array_equal(round_to(x, dtype, None), x.astype(dtype).astype("f4"))
    noise = (np.arange(1024, dtype="u4")[:, None] << 22) + np.zeros(200, "u4")
    draws = np.asarray(round_to(np.tile(x, (1024, 1)), dtype, noise), float)
    np.testing.assert_array_equal(draws, draws.astype(dtype).astype(float))
    gap = np.maximum(np.abs(x), float(jnp.finfo(dtype).tiny)) * float(jnp.finfo(dtype).eps)
    assert (np.abs(draws - x) <= gap).all()
    assert (np.abs(draws.mean(0) - x) <= gap / 500).all()


def test_slow_sums_do_not_stall():
    p, grads = jnp.ones((), BF16), jnp.ones(10_000, BF16)
    assert trajectory(gx.accumulate_squares(), p, grads)[1].sum_of_squares == 10_000
    assert_close(trajectory(gx.trace(0.99), p, grads)[1].trace, 100.0)


@pytest.mark.parametrize(
    ("tx", "want"),
    [
        (gx.scale_by_adam(0.999, mu_dtype=BF16), 1 - 0.999**3000),
        (gx.trace(0.999, False, BF16), 950),
    ],
)
def test_narrow_state_is_unbiased(tx, want):
    _, state = trajectory(tx, jnp.ones(512), jnp.ones((3000, 512)))
    moment = state.mu if hasattr(state, "mu") else state.trace
    assert moment.dtype == BF16
    assert np.asarray(moment, float).mean() == pytest.approx(want, rel=0.005)


def test_float16_gradients_for_float32_parameters_do_not_underflow():
    for tx in (gx.sgd(1e-6), gx.sgd(1e-6, 0.9)):
        assert_close(tx.update(jnp.float16(2**-10), tx.init(1.0))[0], -1e-6 * 2**-10)


def test_without_params_a_bfloat16_model_is_not_widened_and_a_step_is_refused():
    g = jnp.ones(2, BF16)
    for tx in (gx.scale(2.0), gx.clip_by_global_norm(1.0)):
        assert tx.update(g, tx.init(g))[0].dtype == BF16
    with pytest.raises(ValueError, match="needs the parameters"):
        gx.adam().update(g, gx.adam().init(g))


def test_a_foreign_stage_gets_float32_gradients_of_float16_parameters_whole():
    tx, p = gx.chain(optax.scale(1e-5), gx.sgd(0.25)), jnp.ones((), F16)
    assert tx.update(jnp.float32(1e5), tx.init(p), p)[0] == -0.25


@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.chain(o.clip(1.0), o.adamw(0.1)),
        lambda o: o.MultiSteps(o.partition({"a": o.adam(o.constant_schedule(0.1))}, "a"), 2),
        lambda o: o.contrib.prodigy(),
    ],
)
def test_the_rounding_count_gets_in_nobodys_way(make):
    params, tx = {"w": jnp.ones(2, BF16)}, make(optax_compat)
    state = tx.init(params)
    marked = gx.tree.map_params(tx, lambda _: None, state)
    assert {leaf.shape for leaf in jax.tree.leaves(marked)} == {()}
    theirs = jax.tree.map(lambda x: x + 1, make(optax).init(params))
    converted = gx.convert_state(theirs, tx, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, state)
    assert all(leaf.min() >= 1 for leaf in jax.tree.leaves(converted) if leaf.ndim)


def test_a_schedules_state_is_found_by_its_class():
    state = gx.sgd(gx.constant_schedule(0.1)).init(jnp.ones(2, BF16))
    assert isinstance(state[-1], optax_compat.ScaleByScheduleState)
