"""Runs whose state only half precision, large leaves, Flax's boxes or a mesh give rise to."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import gradxform as gx
from gradxform.testing.subject import sample

# Their saved state opens as it is.
UNCHANGED = {
    "bfloat16 sgd": gx.sgd(0.1),
    "bfloat16 scheduled adamw": gx.adamw(gx.constant_schedule(0.1)),
    "bfloat16 int8 adam": gx.compress_state(gx.adam(0.1)),
}

# Version 0.1.0 saved them in another layout, so they open through `convert_state`.
CHANGED = {
    "bfloat16 flatten": gx.flatten(gx.compress_state(gx.trace(0.9), jnp.bfloat16)),
    "bfloat16 int8 momentum": gx.compress_state(gx.sgd(gx.linear_schedule(0.1, 1.0, 5), 0.9)),
    "bfloat16 int8 apply_every": gx.compress_state(gx.apply_every(4)),
    "bfloat16 schedule_free": gx.schedule_free_adamw(0.1),
    "int8 boxed adam": gx.compress_state(gx.adam(0.1)),
    "int8 adam from a mesh": gx.compress_state(gx.adam(0.1)),  # Of four devices, on an Auto axis.
    "int8 prodigy": gx.compress_state(gx.prodigy()),
    "packed dog": gx.flatten(gx.dog()),
}

LAYOUTS = UNCHANGED | CHANGED


def inputs(name, seed):
    dtype = jnp.bfloat16 if "bfloat16" in name else np.float32
    if name not in LAYOUTS or not ("int8" in name or "flatten" in name):
        return sample(seed, dtype=dtype if name in LAYOUTS else np.float32)
    large = np.random.default_rng(seed).normal(size=(65, 64)).astype(dtype)
    large = nn.Partitioned(large, (None, "model")) if "boxed" in name else large
    return sample(seed, dtype=dtype) | {"large": large}
