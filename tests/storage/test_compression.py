import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform.optimizers.descent.sgd import TraceState
from gradxform.storage import blocks
from gradxform.storage.blocks import decode, encode
from tests.support import problem, sampled, trajectory

pytestmark = pytest.mark.sampled

STORAGES = pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
SHAPE = (64, 64)


@pytest.mark.parametrize("is_signed", [True, False])
def test_codes_are_unbiased_and_within_an_eighth(is_signed):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=64) * 10 ** rng.uniform(-2, 2, 64)).astype("f4")
    x = np.tile(x if is_signed else np.abs(x), (4096, 1))
    noise = (np.arange(4096, dtype="u4")[:, None] << 20) + np.zeros(64, "u4")
    draws = np.asarray(decode(encode(x, is_signed, noise, (4096, 2))), float)
    floor = np.abs(x).max() * 2.0**-15
    assert (np.abs(draws - x) <= np.abs(x) / 8 + floor).all()
    assert (np.abs(draws.mean(0) - x[0]) <= np.abs(x[0]) / 4000 + floor / 1000).all()


def test_storing_again_changes_nothing_and_nan_stays_visible():
    x = np.array([[0, 3.4e38, -1e37, 1.0], [0, 0, 0, 0], [1, np.inf, 1, 1]], "f4")
    noise = np.full(x.shape, 2**32 - 1, "u4")
    once = decode(encode(x, True, noise, (3, 1)))
    np.testing.assert_array_equal(decode(encode(once, True, noise, (3, 1))), once)
    assert np.isfinite(once[:2]).all()
    assert not once[1].any()
    assert np.isnan(once[2]).all()


@STORAGES
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_steps_follow_float32_at_any_gradient_size(dtype, size):
    params, grads = problem(100, {"w": SHAPE})
    grads, tx = {"w": grads["w"] * np.float32(size)}, gx.adam(1.0, eps=1e-20)
    got, want = (trajectory(t, params, grads)[0]["w"] for t in (gx.compress_state(tx, dtype), tx))
    assert np.linalg.norm(got - want) < 0.15 * np.linalg.norm(want)
    assert np.vdot(got, want) / np.vdot(want, want) == pytest.approx(1, abs=0.01)


@STORAGES
def test_a_slow_average_still_decays(dtype):
    tx, p = gx.scale_by_adam(), np.ones(SHAPE, "f4")
    grads = np.concatenate([np.ones((20, *SHAPE), "f4"), np.zeros((1000, *SHAPE), "f4")])
    nu = gx.convert_state(trajectory(gx.compress_state(tx, dtype), p, grads)[1], tx, p).nu
    assert nu.mean() == pytest.approx((1 - 0.999**20) * 0.999**1000, rel=0.01)


def test_a_small_second_moment_beside_a_large_one_does_not_blow_up_the_step():
    g = np.tile(np.logspace(-12, 6, 32, dtype="f4"), (200, 128, 1))
    updates, _ = trajectory(gx.compress_state(gx.adam(1.0, eps=0.0)), g[0], g)
    assert np.abs(updates).max() < 2.5
    assert np.asarray(updates[..., -4:]).mean() == pytest.approx(-1, abs=0.02)


def test_a_users_rule_is_compressed_and_small_leaves_are_not():
    tx = gx.compress_state(gx.lift(lambda g, total: (total + g,) * 2, TraceState, trace=gx.Slot()))
    params = {"large": np.ones(SHAPE, "f4"), "small": np.ones(9, "f4")}
    updates, state = tx.update(params, tx.init(params))
    assert state.trace["large"].codes.dtype == np.int8
    assert state.trace["small"].dtype == np.float32
    chex.assert_trees_all_equal(updates, params)


@STORAGES
def test_float32_state_converts_there_and_back(dtype):
    params, grads = problem(5, {"w": SHAPE, "b": (3,)})
    tx, small = gx.adamw(), gx.compress_state(gx.adamw(), dtype)
    _, state = trajectory(tx, params, grads)
    converted = gx.convert_state(state, small, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, small.init(params))
    back = gx.convert_state(converted, tx, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(back, state)
    chex.assert_trees_all_close(back, state, rtol=0.125, atol=1e-4)
    with pytest.raises(ValueError, match="same optimizer"):
        gx.convert_state(state, gx.sgd(0.1), params)


@pytest.mark.parametrize("shape", [(256, 160), (131, 257), (160, 257), (40_001,), (3, 3, 64, 64)])
def test_large_and_awkward_leaves_survive_a_skipped_step(shape):
    params, grads = problem(3, {"w": shape})
    grads["w"][1].flat[0] = np.nan
    got, want = (
        trajectory(gx.apply_if_finite(tx, 1), params, grads)[0]["w"]
        for tx in (gx.compress_state(gx.adam()), gx.adam())
    )
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)
    state = jax.eval_shape(gx.compress_state(gx.adam()).init, params)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.2 * np.prod(shape)


def test_shapes_are_the_same_on_any_mesh():
    p, tx = jnp.ones((256, 64)), gx.compress_state(gx.adam())
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        split = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P(None, "d"))
        chex.assert_trees_all_equal_shapes(tx.init(p), tx.init(jax.device_put(p, split)))


RULES = """
    adamax acprop adabelief adadelta adagrad adam adan ademamix adopt amsgrad mars radam rmsprop
    yogi
"""


@pytest.mark.parametrize("name", sampled(RULES.split(), 7))
def test_no_rule_takes_a_huge_step(name):
    tx, sizes = getattr(gx, name)(1.0), np.logspace(-9, 0, 32, dtype="f4")
    grads = np.random.default_rng(0).normal(0.5, 1, (200, 128, 32)).astype("f4") * sizes
    got, want = (np.abs(trajectory(t, grads[0], grads)[0]) for t in (gx.compress_state(tx), tx))
    assert got[10:].max() < 3 * want[10:].max()


def test_derivatives_pass_through_the_rounding():
    p = jnp.linspace(1, 2, 4096).reshape(SHAPE)

    def last(b1, tx):
        return trajectory(tx(gx.adam(0.05, b1)), p, p + jnp.arange(5.0)[:, None, None])[0].sum()

    def one_step(g, tx):
        return tx(gx.sgd(0.1, 0.9)).update(g, tx(gx.sgd(0.1, 0.9)).init(p))[0].sum()

    for function, x in ((last, 0.8), (one_step, p)):
        got, want = (jax.grad(function)(x, tx) for tx in (gx.compress_state, gx.chain))
        np.testing.assert_allclose(got, want, rtol=1e-3)


def test_an_entry_that_outgrows_its_scale_between_the_passes_does_not_wrap_around(monkeypatch):
    """XLA may skip a cast to bfloat16 in one pass and not in the other."""
    x, blocked = np.full((1, 32), 1.0001, "f4"), blocks._blocked

    def one_level_lower(array, shape):
        return blocked(array - 1 if array.dtype == np.uint16 else array, shape)

    monkeypatch.setattr(blocks, "_blocked", one_level_lower)
    for is_signed in (True, False):
        stored = encode(x, is_signed, np.full(x.shape, 2**32 - 1, "u4"), (1, 1))
        np.testing.assert_array_equal(decode(stored), 1.0)
