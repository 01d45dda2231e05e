"""Pieces of a batch give the whole batch's numbers, with one reduction over devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close, sampled
from tests.training.support import assert_same_run, batches, model, passes, plain, run, token_losses

TX = gx.chain(gx.clip_by_global_norm(0.5), gx.sgd(0.1, 0.9))


def masked_loss(params, ids, mask):
    losses = token_losses(params, ids)
    value = (losses * mask).sum() / mask.sum()
    return value, {"mean": value, "tokens": mask.sum(), "each": losses, "by time": losses.T}


def tokens(ids, mask):
    return mask.sum()


def padded(size):
    """The first of every four examples is all padding, and so is a whole piece."""
    mask = np.arange(5) < (np.arange(size) % 4 * (1 + np.arange(size) % 3))[:, None]
    return [(ids, mask) for (ids,) in batches(size)]


@pytest.mark.parametrize("in_backward", sampled([False, True], 2))
def test_the_true_mean_over_tokens(in_backward):
    step = gx.train_step(TX, masked_loss, True, 4, tokens, in_backward)
    assert_same_run(step, plain(TX, masked_loss, True), TX, model(), padded(8))
    assert passes(step, TX, model(), *padded(8)[0])["layers/up"] == 2 * in_backward


def test_half_precision_gradients_are_summed_in_float32():
    tx, params = gx.chain(gx.trace(0.0), gx.sgd(0.0)), jnp.ones((), jnp.bfloat16)
    step = gx.train_step(tx, lambda p, x, key, power: p * x.mean() ** power, microbatches=1024)
    state = step(params, tx.init(params), jnp.ones(1024), jax.random.key(0), 1)[1]
    assert state[0].trace == 1  # A bfloat16 sum would stall at a quarter.


def test_arrays_of_several_lengths_are_refused():
    step = gx.train_step(TX, masked_loss, True, 2)
    with pytest.raises(ValueError, match=r"'batch\[0\]': 8, 'batch\[1\]': 2"):
        step(model(), TX.init(model()), np.ones((8, 5), int), jax.random.PRNGKey(0))


def reductions_in_loops(text):
    return len(re.findall(r" all-reduce(?:-start)?\(.*op_name=\"[^\"]*while", text))


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_are_summed_once_a_step(kind):
    want = run(plain(TX, masked_loss, True), TX, model(), padded(16))
    axes = "data" if kind == "Auto" else ()
    step = gx.train_step(TX, masked_loss, True, 4, tokens, data_axes=axes)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType[kind],))):
        params, data = jax.device_put(model(), jax.P()), jax.device_put(padded(16), jax.P("data"))
        got = run(step, TX, params, data)
        text = jax.jit(step).lower(*got[:2], *data[0]).compile().as_text()
    assert_close(jax.device_get(got), want, 5e-4)
    assert " all-reduce" in text and not reductions_in_loops(text)


@pytest.mark.wide
def test_inside_shard_map():
    def local(params, ids):
        return jax.lax.pmean(token_losses(params, ids).mean(), "data")

    want = run(plain(TX, lambda *args: token_losses(*args).mean()), TX, model(), batches())
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(gx.train_step(TX, local, microbatches=2), mesh=mesh, **specs)
    assert_close(run(step, TX, model(), batches()), want, 5e-4)


@pytest.mark.wide
def test_a_loss_that_names_the_data_axis():
    def objective(table, ids):
        return jnp.mean(table.at[ids].get(out_sharding=jax.P("data")) ** 2)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))):
        data, step = (
            jax.device_put(batches(), jax.P("data")),
            gx.train_step(TX, objective, False, 2),
        )
        assert_same_run(step, plain(TX, objective), TX, model()["embedding"], data)


@pytest.mark.wide
def test_sparse_rows_from_every_device():
    def objective(params, ids):
        return jnp.mean(params["embedding"][ids] ** 2 * params["layers"]["bias"][0])

    tx, tables = gx.adagrad(0.1), {"embedding": True, "layers": False}
    want = run(gx.train_step(tx, objective, tables=tables), tx, model(), batches())
    step = gx.train_step(tx, objective, microbatches=2, tables=tables, data_axes="data")
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    data = jax.device_put(batches(), jax.NamedSharding(mesh, jax.P("data")))
    assert_close(jax.device_get(run(step, tx, model(), data)), want, 5e-4)
