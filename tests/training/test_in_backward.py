"""Updating inside the backward pass gives the plain step's numbers, and reaches the layers."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import sampled
from tests.training.support import (
    LAYERS,
    assert_same_run,
    batches,
    layer,
    loss,
    model,
    passes,
    plain,
    run,
)

ADAMW = gx.adamw(0.01, eps=1e-4, weight_decay=0.1)
CLIPPED = gx.chain(gx.clip_by_global_norm(0.05), ADAMW)

# Each with the pass that updates the stacked matrices, or 0.
OPTIMIZERS = {
    "clipped": (CLIPPED, 2),
    "adamw": (ADAMW, 1),
    "muon": (gx.muon(0.01, eps=1e-4), 1),
    "lamb": (gx.lamb(0.01), 2),
    "adafactor": (gx.adafactor(0.01, min_dim_size_to_factor=4), 3),
    "lamb by layer": (gx.stacked(gx.lamb(0.01), "layers"), 1),
    "prodigy": (gx.prodigy(estim_lr0=0.01, eps=1e-4), 1),
    "noise": (gx.noisy_sgd(0.1, key=0), 1),
    "optax": (optax.chain(optax.clip_by_global_norm(0.05), optax.adamw(0.01, eps=1e-4)), 2),
    "packed": (gx.flatten(ADAMW), 0),
    "frozen": (gx.selective_transform(ADAMW, freeze_mask={"embedding": True, "layers": False}), 1),
}


def check(tx, loss, params, data=None, **options):
    data, step = data or batches(), gx.train_step(tx, loss, in_backward=True, **options)
    assert_same_run(step, plain(tx, loss), tx, params, data)
    return passes(step, tx, params, *data[0])


@pytest.mark.parametrize("name", sampled(OPTIMIZERS, 20))
def test_optimizers(name):
    tx, expected = OPTIMIZERS[name]
    found = check(tx, loss, model())
    assert (found["embedding"], found["layers/up"], found["layers/down"]) == (0, expected, expected)


def cast_first(x, stack):
    return jax.lax.scan(layer, x, jax.tree.map(lambda w: w.astype(jnp.bfloat16), stack))[0]


def in_two_scans(x, stack):
    return jax.lax.scan(layer, jax.lax.scan(layer, x, stack)[0], stack)[0]


MODELS = {
    "remat": (lambda x, stack: jax.lax.scan(jax.checkpoint(layer), x, stack)[0], 1),
    "cast": (cast_first, 1),
    "reversed": (jax.jit(lambda x, s: jax.lax.scan(layer, x, s, reverse=True, unroll=2)[0]), 1),
    "penalty": (lambda x, stack: jax.lax.scan(layer, x, stack)[0] * (stack["up"] ** 2).mean(), 1),
    "shared": (in_two_scans, 0),
    "no scan": (lambda x, stack: layer(x, jax.tree.map(lambda w: w.sum(0), stack))[0], 0),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    forward, expected = MODELS[name]
    tx = gx.sgd(0.1, 0.9)
    assert check(tx, functools.partial(loss, run=forward), model())["layers/up"] == expected


@pytest.mark.wide
def test_an_encoder_and_a_decoder_with_other_layer_axes():
    def both(x, stacks):
        x = jax.lax.scan(layer, x, stacks[0])[0]
        return jax.lax.scan(layer, x, jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), stacks[1]))[0]

    second = jax.tree.map(lambda w: jnp.moveaxis(w, 0, 1), model(layers=2)["layers"])
    params = model() | {"layers": [model()["layers"], second]}
    found = check(CLIPPED, functools.partial(loss, run=both), params)
    assert list(found.values()) == [0] + [2] * 6


@pytest.mark.wide
@pytest.mark.parametrize("guard", [lambda tx: gx.apply_if_finite(tx, 3), gx.with_loss_scaling])
def test_a_step_that_is_not_finite_in_one_layer_changes_none(guard):
    def spoilt(params, ids, flaw):
        return loss(params, ids) + params["layers"]["up"][0, 0, 0] * flaw

    tx = guard(CLIPPED)
    data = [(ids, flaw) for (ids,), flaw in zip(batches(), (0.0, np.inf, 0.0), strict=True)]
    step = gx.train_step(tx, spoilt, in_backward=True)
    got = assert_same_run(step, gx.train_step(tx, spoilt), tx, model(), data)
    assert gx.tree.get(got[1], "count") == 2
    assert passes(step, tx, model(), *data[0])["layers/up"] == 2


@pytest.mark.wide
def test_rounding_draws_the_same_noise():
    """Few entries differ, where a last bit tips a rounding. With other noise, a third would."""
    tx, params, data = gx.compress_state(ADAMW), model(64, jnp.bfloat16), batches(steps=2)
    step = gx.train_step(tx, loss, in_backward=True)
    got, want = (run(each, tx, params, data)[:2] for each in (step, plain(tx, loss)))
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert ours.dtype == theirs.dtype
        assert (
            np.isclose(
                *(np.asarray(x, float) for x in (ours, theirs)), 1e-2 * (ours.dtype == "f4"), 0
            ).mean()
            > 0.97
        )
    assert passes(step, tx, params, *data[0])["layers/up"] == 1


def mean_square(apply):
    return lambda params, ids: jnp.mean(apply(params, jax.nn.one_hot(ids, 8)) ** 2)


@pytest.mark.wide
def test_linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(8)(jnp.tanh(x)), None

    options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": LAYERS}
    stack = nn.scan(nn.remat(Block), **options)()
    params = stack.init(jax.random.key(0), jnp.ones((1, 8)), None)
    found = check(ADAMW, mean_square(lambda params, x: stack.apply(params, x, None)[0]), params)
    assert set(found.values()) == {1}


@pytest.mark.wide
def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    keys = jax.random.split(jax.random.key(0), LAYERS)
    graph, params = nnx.split(nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(keys))

    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    def forward(linear, x):
        return x + linear(jnp.tanh(x))

    found = check(ADAMW, mean_square(lambda p, x: forward(nnx.merge(graph, p), x)), params)
    assert set(found.values()) == {1}


@pytest.mark.wide
def test_equinox():
    keys = jax.random.split(jax.random.key(0), LAYERS)
    stack = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 8, 1, key=key))(keys)
    arrays, static = eqx.partition(stack, eqx.is_array)

    @mean_square
    def objective(stack, x):
        def block(x, own):
            return x + jax.vmap(jax.vmap(eqx.combine(own, static)))(x), None

        return jax.lax.scan(block, x, eqx.filter(stack, eqx.is_array))[0]

    step, ours, state = gx.train_step(ADAMW, objective, in_backward=True), stack, ADAMW.init(stack)
    for batch in batches():
        ours, state, _ = eqx.filter_jit(step)(ours, state, *batch)
    want = run(plain(ADAMW, objective), ADAMW, arrays, batches())[0]
    assert eqx.tree_equal(ours, eqx.combine(want, static), rtol=1e-4, atol=1e-6)
    assert set(passes(step, ADAMW, arrays, *batch).values()) == {1}


@pytest.mark.wide
@pytest.mark.parametrize("name", ["clipped", "muon"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_fsdp(kind, name):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType[kind],))
    tx, expected = OPTIMIZERS[name]
    split = {"out_sharding": jax.P("data")} if kind == "Explicit" else {}

    def block(x, w):
        return x + jnp.tanh(jnp.matmul(x, w["kernel"], **split)), None

    objective = mean_square(lambda params, x: jax.lax.scan(block, x, params["layers"])[0])
    params = {"layers": {"kernel": model()["layers"]["up"]}}
    with jax.set_mesh(mesh):
        params = jax.device_put(params, jax.P(None, "data"))
        data, step = (
            jax.device_put(batches(), jax.P("data")),
            gx.train_step(tx, objective, in_backward=True),
        )
        got = assert_same_run(step, plain(tx, objective), tx, params, data)
        assert passes(step, tx, params, *data[0]) == {"layers/kernel": expected}
    assert {x.addressable_shards[0].data.shape for x in jax.tree.leaves(got) if x.ndim == 3} == {
        (3, 2, 8)
    }


@pytest.mark.wide
def test_inside_shard_map():
    own = gx.train_step(CLIPPED, lambda *args: jax.lax.pmean(loss(*args), "data"), in_backward=True)

    def local(params, state, ids):
        assert own.describe(params, state, ids).rows[-1][:2] == ["layers/up", "in backward pass 2"]
        return own(params, state, ids)

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(local, mesh=mesh, **specs)
    assert_same_run(step, plain(CLIPPED, loss), CLIPPED, model(), batches())


def test_describe_says_why():
    def reasons(tx, **options):
        step, params = gx.train_step(tx, loss, **options), jax.eval_shape(model)
        rows = step.describe(params, jax.eval_shape(tx.init, params), *batches()[0]).rows
        return {path: why for path, _, why, _ in rows}

    sorting = gx.stateless(lambda grads, _: jax.tree.map(lambda g: jnp.sort(g, 0), grads))
    found = reasons(sorting, in_backward=True)
    assert found["embedding"] == "no `scan` runs over its layers"
    assert found["layers/up"] == "a `sort` needs all its layers at once"
    assert set(reasons(sorting).values()) == {"`in_backward` is off"}


@pytest.mark.wide
def test_side_effects_happen_once():
    seen = []

    def noting(x, own):
        jax.debug.callback(seen.append, x.sum())
        return layer(x, own)

    objective = functools.partial(loss, run=lambda x, stack: jax.lax.scan(noting, x, stack)[0])
    run(gx.train_step(CLIPPED, objective, in_backward=True), CLIPPED, model(), batches(steps=1))
    jax.effects_barrier()
    assert len(seen) == LAYERS
