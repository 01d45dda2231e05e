import jax
import jax.numpy as jnp

import gradxform as gx
from gradxform.sharding.sharded import sharded
from gradxform.testing import Subject

ADAM = gx.adam(0.01)

SUBJECTS = {
    "named_chain": Subject(gx.named_chain(("clip", gx.clip_by_global_norm(1.0)), ("adam", ADAM))),
    "partition": Subject(gx.partition({"a": ADAM, "b": gx.sgd(0.1)}, "a")),
    "freeze": Subject(gx.freeze(True)),
    "selective_transform": Subject(gx.selective_transform(ADAM, freeze_mask=False)),
    "apply_if_finite": Subject(gx.apply_if_finite(ADAM, 3)),
    "MultiSteps": Subject(gx.MultiSteps(ADAM, 2)),
    "MultiSteps summing": Subject(gx.MultiSteps(ADAM, 3, use_grad_mean=False)),
    "MultiSteps weighted": Subject(
        gx.MultiSteps(ADAM, 2, weighted=True), lambda params, grads: {"weight": 3.0}
    ),
    "compress_state": Subject(gx.compress_state(ADAM, jnp.int8)),
    "offload_state": Subject(gx.offload_state(ADAM)),
    "sharded": Subject(sharded(gx.lamb(0.01), {"bias": jax.P("y"), "kernel": jax.P("x", "y")})),
}
