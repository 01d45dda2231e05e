"""Offloaded state stays in host memory, changes no number, and saves and restores."""

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from tests.support import assert_close, sampled
from tests.training.support import batches, loss, model, passes, plain, run

INNER = gx.chain(gx.clip_by_global_norm(0.05), gx.adamw(0.01, eps=1e-4))
TX = gx.offload_state(INNER)


def places(state):
    return {(x.ndim > 0, x.sharding.memory_kind) for x in jax.tree.leaves(state)}


@pytest.mark.parametrize("options", sampled([{"in_backward": True}, {"microbatches": 2}], 2))
def test_changes_no_number(options):
    tx = gx.apply_if_finite(TX, 1)
    step = gx.train_step(tx, loss, **options)
    params, state, values = run(step, tx, model(), batches())
    assert places(state) == places(tx.init(params)) == {(True, "pinned_host"), (False, "device")}
    want = run(plain(INNER, loss), INNER, model(), batches())
    assert_close(jax.device_get((params, state.inner_state, values)), want, 5e-4)
    assert passes(step, tx, params, *batches()[0])["layers/up"] == 2 * ("in_backward" in options)


@pytest.mark.wide
def test_saves_and_restores(tmp_path):
    step = jax.jit(gx.train_step(TX, loss, in_backward=True))
    params, state, _ = run(step, TX, model(), batches())
    fresh = TX.init(params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", fresh)
    by_flax = serialization.from_bytes(fresh, serialization.to_bytes(state))
    want = step(params, state, *batches()[0])
    for restored in (by_orbax, by_flax):
        got = step(params, restored, *batches()[0])
        assert places(got[1]) == places(state)
        chex.assert_trees_all_close(*jax.device_get((got, want)), rtol=1e-5)


@pytest.mark.wide
def test_keeps_its_shards_on_a_mesh():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    params = jax.device_put(model(), jax.NamedSharding(mesh, jax.P(None, "data")))
    got = run(gx.train_step(TX, loss, in_backward=True), TX, params, batches())
    mu = gx.tree.get(got[1], "mu")["layers"]["up"]
    assert (mu.sharding.memory_kind, mu.sharding.shard_shape(mu.shape)) == (
        "pinned_host",
        (3, 2, 8),
    )
    assert_close(
        jax.tree.map(np.asarray, got), run(plain(INNER, loss), INNER, model(), batches()), 5e-4
    )
