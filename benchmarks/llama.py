"""A decoder in Llama's shape, with its layers stacked for `scan` and rematerialised."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Llama(NamedTuple):
    """Heads are 128 wide, four of them share a key and a value, and the MLP is gated."""

    width: int
    layers: int = 32
    vocabulary: int = 32_000

    def shapes(self, dtype=jnp.float32):
        """The parameters, as abstract arrays."""
        width, shared, hidden = self.width, max(self.width // 512, 1) * 128, self.width * 7 // 2
        layer = {
            "attention_norm": (width,),
            "query": (width, width),
            "key": (width, shared),
            "value": (width, shared),
            "out": (width, width),
            "mlp_norm": (width,),
            "gate": (width, hidden),
            "up": (width, hidden),
            "down": (hidden, width),
        }

        def array(*shape):
            return jax.ShapeDtypeStruct(shape, dtype)

        return {
            "embedding": array(self.vocabulary, width),
            "layers": {name: array(self.layers, *shape) for name, shape in layer.items()},
            "final_norm": array(width),
            "head": array(width, self.vocabulary),
        }

    @property
    def size(self):
        """The number of parameters."""
        return sum(math.prod(x.shape) for x in jax.tree.leaves(self.shapes()))


def _normed(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * scale


@jax.checkpoint
def _layer(x, weights):
    w = jax.tree.map(lambda each: each.astype(x.dtype), weights)
    h = _normed(x, w["attention_norm"])
    heads = [(h @ w[name]).reshape(*x.shape[:2], -1, 128) for name in ("query", "key", "value")]
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["out"]
    h = _normed(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None


def loss(params, ids, dtype=jnp.bfloat16):
    """The mean cross-entropy of each next token, with activations in `dtype`."""
    x = jax.lax.scan(_layer, params["embedding"][ids[:, :-1]].astype(dtype), params["layers"])[0]
    logits = _normed(x, params["final_norm"].astype(dtype)) @ params["head"].astype(dtype)
    scores = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()
