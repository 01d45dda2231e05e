"""Skipping spikes."""

import chex
import jax
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close, trajectory

ADAM = gx.adam(0.1)
TX = gx.skip_spikes(ADAM, window=32)


@jax.jit
def run(grads, losses):
    def step(state, inputs):
        updates, state = TX.update(inputs[0], state, 0.0, value=inputs[1])
        return state, (updates, state.last_skipped)

    return jax.lax.scan(step, TX.init(0.0), (grads, losses))


def usual(seed):
    return np.random.default_rng(seed).normal(1, 0.1, 100).astype("f4")


def test_a_spike_is_as_if_it_had_not_come_and_hides_no_other():
    grads, losses = usual(0), usual(1)
    grads[[20, 22, 50, 70]], losses[[40, 80]] = (1e30, 2, np.nan, np.inf), (2, np.nan)
    grads[60], losses[61] = 1.3, -5  # Three deviations up, and far down.
    state, (updates, skipped) = run(grads, losses)
    assert np.flatnonzero(skipped).tolist() == [20, 22, 40, 50, 70, 80]
    assert state.total_skipped == 6 and not updates[skipped].any()
    want, inner = trajectory(ADAM, 0.0, grads[~skipped])
    assert_close((updates[~skipped], state.inner_state), (want, inner))
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize("before", [1.0, 0.0])
@pytest.mark.parametrize("every", [1, 2])
def test_a_lasting_rise_is_accepted(before, every):
    grads = before * usual(0)
    grads[40::every] = 1000 * usual(1)[40::every]
    skipped = run(grads, usual(2))[1][1]
    assert np.flatnonzero(skipped).tolist() == list(range(40, 100, every))[:5]


def test_a_slight_rise_after_equal_values_is_no_spike():
    grads = np.ones(100, "f4")
    grads[50] = 1.02
    assert run(grads, grads)[0].total_skipped == 0
