"""The compiler's own count of a donated step's temporaries, in bytes a parameter. Nothing runs."""

import jax
import jax.numpy as jnp
import pytest

import gradxform as gx
from tests.support import sampled
from tests.training.support import plain

PARAMS = {"kernel": jax.ShapeDtypeStruct((32, 128, 128), jnp.float32)}
BATCH = jax.ShapeDtypeStruct((4, 128), jnp.float32)
ADAMW = gx.adamw(1e-3)
CLIPPED = gx.chain(gx.clip_by_global_norm(1.0), ADAMW)


def loss(params, x):
    layer = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
    return jnp.mean(jax.lax.scan(layer, x, params["kernel"])[0] ** 2)


def other_axis(params, x):
    return loss({"kernel": jnp.moveaxis(params["kernel"], 1, 0)}, x)


def temporaries(step, tx, params=PARAMS):
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), BATCH
    )
    return lowered.compile().memory_analysis().temp_size_in_bytes / params["kernel"].size


OPTIMIZERS = {
    "clipped": CLIPPED,
    "adamw": ADAMW,
    "guarded": gx.apply_if_finite(CLIPPED, 3),
    "int8": gx.compress_state(CLIPPED),
    "muon": gx.muon(1e-3, routes=gx.MatrixAxes(1, 2)),
}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("name", sampled(OPTIMIZERS, 5))
def test_in_backward_stores_no_gradient_and_copies_no_state(name):
    tx = OPTIMIZERS[name]
    # The gradient would take 4, and a copy of the smallest array of state, an int8 one, 1 more.
    assert temporaries(gx.train_step(tx, loss, in_backward=True), tx) < 1.5


@pytest.mark.wide
@pytest.mark.usefixtures("on_cpu")
def test_a_stack_is_transposed_a_layer_at_a_time():
    params = {"kernel": jax.ShapeDtypeStruct((128, 32, 128), jnp.float32)}
    assert temporaries(plain(ADAMW, other_axis), ADAMW, params) >= 4
    assert temporaries(gx.train_step(ADAMW, other_axis, in_backward=True), ADAMW, params) < 1


@pytest.mark.usefixtures("on_cpu")
def test_microbatches_store_one_gradient():
    assert 4 <= temporaries(gx.train_step(ADAMW, loss, microbatches=4), ADAMW) < 4.8
