"""Whole steps' peaks on an H200, by its real compiler. Run as `tests/test_gpu_costs.py` says."""

import jax
import jax.numpy as jnp
import pytest

pytest.importorskip("jax_cuda12_plugin", reason="needs the extra `cuda-model`")

from benchmarks import fitting

pytestmark = pytest.mark.wide


class Stack:
    """32 square layers, which compile far sooner than a transformer."""

    size = 32 * 4096**2

    def shapes(self, dtype):
        return jax.ShapeDtypeStruct((32, 4096, 4096), dtype)


def loss(params, ids):
    layer = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w.astype(x.dtype)), None))
    x = jax.lax.scan(layer, jax.nn.one_hot(ids[:, :8], 4096, dtype=jnp.bfloat16), params)[0]
    return jnp.mean(x.astype(jnp.float32) ** 2)


@pytest.mark.parametrize(
    ("name", "limit"), list(zip(fitting.SETUPS, [16.4, 16.8, 13, 13, 4.8, 2.8], strict=True))
)
def test_bytes_a_parameter(name, limit):
    used = fitting.peak(lambda setup: fitting.ours(setup, loss), fitting.SETUPS[name], Stack())
    assert limit - 1 < used / Stack.size <= limit
