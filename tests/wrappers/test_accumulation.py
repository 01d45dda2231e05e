"""`MultiSteps` with weights and flushing, and the order in which an accelerator gathers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close

DESCENT = gx.sgd(1.0)


def steps(tx, grads, **extra):
    """The update of each call, for a leaf that starts at zero."""

    def call(state, inputs):
        updates, state = tx.update(inputs[0], state, params, **inputs[1])
        return state, updates

    grads, extra = jnp.asarray(grads, "f4"), {key: jnp.asarray(x) for key, x in extra.items()}
    params = jnp.zeros(grads.shape[1:])
    return jax.lax.scan(call, tx.init(params), (grads, extra))[1]


@pytest.mark.parametrize(("mean", "want"), [(True, [0, -7, 0, -3]), (False, [0, -28, 0, -6])])
def test_gradients_count_by_weight_and_none_without(mean, want):
    tx = gx.MultiSteps(DESCENT, 2, mean, weighted=True)
    assert_close(steps(tx, [4, 8, np.nan, 3], weight=[1, 3, 0, 2]), np.array(want))


def test_a_window_without_weight_stays_open():
    tx = gx.MultiSteps(gx.chain(DESCENT, gx.stateless(lambda u, p: u + 1)), 2, weighted=True)
    got = steps(tx, [5, 5, 3], weight=[0, 0, 2], flush=[True, False, False])
    assert_close(got, np.array([0, 0, -2]))


def test_flush_steps_on_a_partial_window_and_starts_a_new_one():
    flush = [False, True, False, False, False]
    got = steps(gx.MultiSteps(DESCENT, 3), [2, 4, 1, 2, 6], flush=flush)
    assert_close(got, np.array([0, -3, 0, 0, -3]))


def test_a_skipped_call_still_flushes_the_earlier_ones():
    tx = gx.MultiSteps(DESCENT, 3, should_skip_update_fn=gx.skip_not_finite, weighted=True)
    got = steps(tx, [np.nan, 2, np.nan], weight=[1, 4, 9], flush=[True, False, True])
    assert_close(got, np.array([0, 0, -2]))


def test_a_nested_window_gets_the_total_weight():
    tx = gx.MultiSteps(gx.MultiSteps(DESCENT, 2, weighted=True), 2, weighted=True)
    got = steps(tx, [1, 2, 3, 4], weight=[1, 2, 3, 4])
    assert_close(got, np.array([0, 0, 0, -3]))


def test_a_negative_weight_shows():
    assert np.isnan(steps(gx.MultiSteps(DESCENT, 1, weighted=True), [1], weight=[-1])).all()


@pytest.mark.parametrize(
    ("weighted", "extra", "message"),
    [
        (True, {}, "needs `weight`"),
        (True, {"weight": jnp.ones(2)}, "one number"),
        (False, {"weight": 2.0}, "weighted=True"),
        (False, {"flush": jnp.ones(2, bool)}, "one boolean"),
    ],
)
def test_refusals(weighted, extra, message):
    tx, params = gx.MultiSteps(gx.adam(), 2, weighted=weighted), jnp.ones(2)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: tx.update(params, tx.init(params), params, **extra))


def test_weighting_survives_pickling():
    tx = gx.MultiSteps(DESCENT, 2, weighted=True)
    assert pickle.loads(pickle.dumps(tx)) == tx != gx.MultiSteps(DESCENT, 2)


@pytest.mark.parametrize("mean", [True, False])
def test_an_accelerator_gathers_large_leaves_to_the_same_sums(mean, monkeypatch):
    def as_on_cuda(*args, default=None, **platforms):
        return platforms.get("cuda", default)(*args)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_cuda)
    grads = np.random.default_rng(0).normal(size=(4, 183, 181))  # A shape that nothing has traced.
    got = steps(gx.MultiSteps(DESCENT, 2, mean), grads)
    assert not got[::2].any()
    assert_close(got[1::2], -(grads[::2] + grads[1::2]) / (1 + mean))
