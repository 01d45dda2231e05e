"""A small stacked model, and the plain step that every option must reproduce."""

import jax
import jax.numpy as jnp
import numpy as np

import gradxform as gx
from tests.support import assert_close

LAYERS, VOCABULARY = 3, 12


def model(width=8, dtype=np.float32, layers=LAYERS):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray((rng.normal(size=shape) / width**0.5).astype(dtype))

    stack = {name: normal(layers, width, width) for name in ("up", "down")}
    return {
        "embedding": normal(VOCABULARY, width),
        "layers": stack | {"bias": normal(layers, width)},
    }


def layer(x, own):
    return x + jnp.tanh(x @ own["up"] + own["bias"]) @ own["down"], None


def token_losses(params, ids, run=lambda x, stack: jax.lax.scan(layer, x, stack)[0]):
    """The embedding is tied to the output."""
    table = params["embedding"].astype(jnp.float32)
    logits = run(jax.nn.one_hot(ids, VOCABULARY) @ table, params["layers"]) @ table.T
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(ids[:, ::-1], VOCABULARY)).sum(-1)


def loss(params, ids, **options):
    return token_losses(params, ids, **options).mean()


def batches(size=8, steps=3):
    rng = np.random.default_rng(1)
    return [(rng.integers(VOCABULARY, size=(size, 5), dtype=np.int32),) for _ in range(steps)]


def plain(tx, loss, has_aux=False, needs=lambda value, grads, of_params: {}):
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss, has_aux=has_aux)(params, *batch)
        extra = needs(value, grads, lambda params: loss(params, *batch))
        updates, state = tx.update(grads, state, params, **extra)
        return gx.apply_updates(params, updates), state, value

    return step


def run(step, tx, params, data):
    """The last parameters and state, and every value."""
    step, state, values = jax.jit(step), tx.init(params), []
    for batch in data:
        params, state, value = step(params, state, *batch)
        values.append(value)
    return params, state, values


def assert_same_run(step, reference, tx, params, data, rtol=5e-4):
    got, want = run(step, tx, params, data), run(reference, tx, params, data)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert_close(*jax.tree.map(lambda x: np.asarray(x, np.complex128), (got, want)), rtol)
    return got


def passes(step, tx, params, *batch):
    """By leaf, the backward pass that updates it, or 0."""
    rows = step.describe(params, jax.eval_shape(tx.init, params), *batch).rows
    return {path: 0 if when == "afterwards" else int(when[-1]) for path, when, *_ in rows}
