"""All the parts of a training recipe at once, in each host and on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close
from tests.together.test_hosts import import_nnx, with_equinox, with_linen, with_nnx

pytestmark = pytest.mark.wide


def recipe(stack):
    lamb = gx.stacked(gx.lamb(0.05, weight_decay=0.01, mask=gx.select(stack)), stack)
    tx = gx.chain(gx.groups({stack: lamb}, gx.adam(0.05)), gx.scale_by_path({"bias": 0.5}))
    return gx.average_params(gx.MultiSteps(gx.skip_spikes(gx.compress_state(tx)), 2), 0.8)


@pytest.mark.parametrize("train", [with_linen, with_nnx, with_equinox])
def test_in_hosts(train):
    def is_matrix(params):
        return jax.tree.map(lambda p: p.ndim > 1, params)

    def by_row(updates, params):
        tx = gx.scale_by_trust_ratio()
        rows = jax.vmap(lambda u, p: tx.update(u, tx.init(p), p)[0])
        return jax.tree.map(rows, updates, params)

    decay = gx.add_decayed_weights(0.01)
    lamb = gx.chain(gx.scale_by_adam(eps=1e-6), decay, gx.stateless(by_row), gx.scale(-0.05))
    others = gx.masked(gx.adam(0.025), gx.select("bias"))
    want = train(gx, gx.MultiSteps(gx.chain(gx.masked(lamb, is_matrix), others), 2))
    assert_close(train(gx, recipe("kernel|weight")), want, 1e-3)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_int8_and_bfloat16_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)
    specs = {"bias": jax.P("y"), "layers": jax.P("x", None, "y")}
    shapes, tx = {"bias": (64,), "layers": (2, 64, 64)}, recipe("layers")
    ones = {key: np.ones(shape, jnp.bfloat16) for key, shape in shapes.items()}
    params = jax.device_put(ones, {k: jax.NamedSharding(mesh, spec) for k, spec in specs.items()})

    @jax.jit
    def step(params, state, spike):
        grads = jax.tree.map(lambda p: spike * (p - 0.5), params)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state

    state = tx.init(params)
    for k in range(300):
        params, state = jax.block_until_ready(step(params, state, 1e4 if k == 41 else 1.0))
    assert step._cache_size() == 1 and np.dtype("i1") in {x.dtype for x in jax.tree.leaves(state)}
    assert state.count == 149 and state.inner_state.inner_opt_state.total_skipped == 1
    for key, average in gx.eval_params(state, params).items():
        assert average.sharding.is_equivalent_to(params[key].sharding, average.ndim)
        assert abs(np.asarray(average, "f4") - 0.5).mean() < 0.02


def test_eval_params_reads_every_form_of_nnx_state():
    nnx = import_nnx()
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    tx = gx.groups({"bias": gx.average_params(gx.sgd(1.0), 0.75)}, gx.set_to_zero())
    optimizer, params = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(model)
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    for state in (optimizer, optimizer.opt_state, nnx.state(optimizer)):
        weights = gx.eval_params(state, nnx.state(model))
        assert_close(weights, [np.full(2, -0.25), model.kernel[...]])
