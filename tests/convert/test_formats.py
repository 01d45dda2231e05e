"""What Orbax and Flax restore without a target, and where the result is placed."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradxform as gx
from tests.support import needs_devices

LARGE = np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state")


def through_flax(tree, folder):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


@pytest.fixture(scope="module")
def run():
    params = {"kernel": nn.Partitioned(LARGE.astype(jnp.bfloat16), ("x", None)), "more": [LARGE[0]]}
    momentum = gx.masked(gx.trace(0.9), {"kernel": True, "more": False})
    tx = gx.compress_state(gx.chain(gx.clip(1.0), momentum, gx.sgd(gx.constant_schedule(0.1))))
    return tx, params, tx.update(params, tx.init(params), params)[1]


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_restored_without_a_target(through, run, tmp_path, caplog):
    tx, params, state = run
    chex.assert_trees_all_equal(gx.convert_state(through(state, tmp_path), tx, params), state)
    assert "convert_state" not in caplog.text


@pytest.mark.wide
def test_an_nnx_optimizer_goes_on(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    params, tx = nnx.state(model, nnx.Param), gx.compress_state(gx.adam(gx.constant_schedule(0.1)))
    old = nnx.Optimizer(model, tx, wrt=nnx.Param)
    old.update(model, params)
    new = nnx.Optimizer(model, gx.chain(gx.clip(1e9), tx), wrt=nnx.Param)
    state = gx.convert_state(through_orbax(nnx.state(old), tmp_path), new.tx, params)
    nnx.update(new.opt_state, nnx.state(state))
    chex.assert_trees_all_equal(jax.tree.leaves(new.opt_state), jax.tree.leaves(old.opt_state))
    twin = nnx.clone(model)
    old.update(model, params), new.update(twin, params)
    np.testing.assert_allclose(twin.layers[0].bias[...], model.layers[0].bias[...])


@needs_devices
@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_placed_like_init_and_donatable(kind):
    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    old, small = gx.adam(gx.constant_schedule(0.1)), {"table": LARGE[:60], "bias": LARGE[0]}
    saved = old.update(small, old.init(small), small)[1]
    tx = gx.compress_state(gx.partition({"a": old, "b": old}, {"table": "a", "bias": "b"}))
    with jax.set_mesh(mesh):
        params = jax.device_put(small | {"table": LARGE}, {"table": jax.P("x"), "bias": jax.P()})
        state, fresh = gx.convert_state(saved, tx, params), tx.init(params)
        for got, want in zip(jax.tree.leaves(state), jax.tree.leaves(fresh), strict=True):
            assert got.sharding == want.sharding
        back = gx.convert_state(state, old, params)
        jax.jit(lambda x: jax.tree.map(lambda y: y + 1, x), donate_argnums=0)(state)
    mu = np.asarray(back[0].mu["table"])
    np.testing.assert_allclose(mu[:60], 0.1 * LARGE[:60], 0.125, 1e-4)
    assert not mu[60:].any() and back[1].count == 1
