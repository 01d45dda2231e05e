"""Saving and restoring: across processes, across libraries, and across versions."""

import pathlib
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from gradxform import optax_compat
from tests.support import assert_close, problem, trajectory
from tests.together import resuming

ROOT = pathlib.Path(__file__).parents[2]


def test_a_new_process_continues_bit_for_bit(tmp_path):
    halfway = resuming.train(resuming.start(), 0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", halfway)
    (tmp_path / "flax").write_bytes(serialization.to_bytes(halfway))
    subprocess.run(
        [sys.executable, "-m", "tests.together.resuming", tmp_path], cwd=ROOT, check=True
    )
    want = serialization.to_bytes(resuming.train(halfway, 1))
    assert (tmp_path / "from orbax").read_bytes() == want
    assert (tmp_path / "from flax").read_bytes() == want


def recipes(o):
    rate = o.warmup_cosine_decay_schedule(0.0, 0.1, 2, 10)
    decayed = o.adamw(rate, mask={"bias": False, "kernel": True})
    parts = {"a": o.inject_hyperparams(o.rmsprop)(rate), "b": o.adafactor(0.1, 2)}
    return o.chain(
        o.MultiSteps(o.apply_if_finite(o.chain(o.clip_by_global_norm(1.0), decayed), 3), 2),
        o.multi_transform(parts, {"bias": "a", "kernel": "b"}),
    )


def through_flax(state, target, path):
    return serialization.from_bytes(target, serialization.to_bytes(state))


def through_orbax(state, target, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, target)


@pytest.fixture(scope="module")
def runs():
    params, grads = problem(5)
    return {o: trajectory(recipes(o), params, grads)[1] for o in (optax, optax_compat)}


@pytest.mark.parametrize("carry", [through_flax, through_orbax])
@pytest.mark.parametrize(("saver", "loader"), [(optax, optax_compat), (optax_compat, optax)])
def test_state_moves_between_the_libraries(carry, saver, loader, runs, tmp_path):
    params, _ = problem(5)
    tx = recipes(loader)
    loaded = carry(runs[saver], tx.init(params), tmp_path / "state")
    assert jax.tree.structure(loaded) == jax.tree.structure(runs[loader])
    chex.assert_trees_all_equal(jax.tree.leaves(loaded), jax.tree.leaves(runs[saver]))
    update = jax.jit(tx.update)
    assert_close(update(params, loaded, params), update(params, runs[loader], params), 1e-3)


def test_optaxs_own_state_objects_work_as_they_are():
    params, grads = problem(3)
    theirs = optax.adamw(optax.constant_schedule(0.1))
    state = trajectory(theirs, params, grads)[1]
    got = gx.adamw(gx.constant_schedule(0.1)).update(params, state, params)
    assert_close(got, theirs.update(params, state, params))
    assert np.abs(got[0]["bias"]).min() > 0
