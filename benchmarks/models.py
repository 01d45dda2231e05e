"""Small models in plain JAX, and loaders for their data.

A batch is `(inputs, targets)`, and a loss is `loss(params, batch)`: the mean cross-entropy in nats.
Parameters may have any dtype; the arithmetic is float32.
"""

import itertools
import math
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Text(NamedTuple):
    """Characters as ids: the first nine tenths of a file, and the rest."""

    train: np.ndarray
    held_out: np.ndarray
    vocabulary: int


class Images(NamedTuple):
    """`(pixels, labels)` for each split. Pixels are flattened, in [0, 1]."""

    train: tuple[np.ndarray, np.ndarray]
    held_out: tuple[np.ndarray, np.ndarray]


def load_text(path):
    """Read a text file, a byte to a character."""
    alphabet, ids = np.unique(
        np.frombuffer(pathlib.Path(path).read_bytes(), np.uint8), return_inverse=True
    )
    train, held_out = np.split(ids.astype(np.int32), [len(ids) * 9 // 10])
    return Text(train, held_out, len(alphabet))


def load_images(path):
    """Read an npz with `x_train`, `y_train`, `x_test` and `y_test`, as MNIST comes."""
    with np.load(path) as file:

        def split(name):
            x, y = file[f"x_{name}"], file[f"y_{name}"]
            return x.reshape(len(x), -1).astype(np.float32) / 255, y.astype(np.int32)

        return Images(split("train"), split("test"))


def text_batch(key, ids, size=32, context=64):
    """Random windows of `ids`, and the characters that follow each position."""
    starts = jax.random.randint(key, (size, 1), 0, len(ids) - context)
    windows = jnp.asarray(ids)[starts + jnp.arange(context + 1)[None]]
    return windows[:, :-1], windows[:, 1:]


def image_batch(key, split, size=128):
    """Random rows of `(pixels, labels)`."""
    rows = jax.random.randint(key, (size,), 0, len(split[1]))
    return tuple(jnp.asarray(part)[rows] for part in split)


def _kernel(key, inputs, outputs):
    return jax.random.normal(key, (inputs, outputs)) / inputs**0.5


def _cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def _cross_entropy(logits, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1).mean()


def init_transformer(key, vocabulary, width=64, context=64, layers=2, dtype=jnp.float32):
    """A pre-norm decoder with learned positions and an untied head."""
    keys = iter(jax.random.split(key, 3 + 6 * layers))

    def layer():
        names = ("query", "key", "value", "out")
        return {
            "attention_norm": jnp.ones(width),
            **{name: _kernel(next(keys), width, width) for name in names},
            "mlp_norm": jnp.ones(width),
            "up": _kernel(next(keys), width, 4 * width),
            "down": _kernel(next(keys), 4 * width, width),
        }

    params = {
        "embedding": jax.random.normal(next(keys), (vocabulary, width)) / width**0.5,
        "position_embedding": jax.random.normal(next(keys), (context, width)) / width**0.5,
        "layers": [layer() for _ in range(layers)],
        "final_norm": jnp.ones(width),
        "head": _kernel(next(keys), width, vocabulary),
    }
    return _cast(params, dtype)


def _rms_norm(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale[None, None]


def _attention(layer, x, heads):
    def project(name):
        return (x @ layer[name]).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)

    query, key, value = map(project, ("query", "key", "value"))
    scores = query @ key.mT / query.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(np.tri(x.shape[1], dtype=bool)[None, None], scores, -1e30))
    return (weights @ value).swapaxes(1, 2).reshape(x.shape) @ layer["out"]


def transformer(params, ids, heads=4):
    """The logits of the next character at each position of `ids`, which is (batch, time)."""
    params = _cast(params, jnp.float32)
    x = params["embedding"][ids] + params["position_embedding"][None, : ids.shape[1]]
    for layer in params["layers"]:
        x += _attention(layer, _rms_norm(x, layer["attention_norm"]), heads)
        x += jax.nn.gelu(_rms_norm(x, layer["mlp_norm"]) @ layer["up"]) @ layer["down"]
    return _rms_norm(x, params["final_norm"]) @ params["head"]


def transformer_loss(params, batch):
    """The mean cross-entropy of the next character."""
    return _cross_entropy(transformer(params, batch[0]), batch[1])


def init_mlp(key, sizes=(784, 128, 128, 10), dtype=jnp.float32):
    """A ReLU network with the given widths, from input to output."""
    *hidden, head = (
        {"kernel": _kernel(key, inputs, outputs), "bias": jnp.zeros(outputs)}
        for key, (inputs, outputs) in zip(
            jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True
        )
    )
    return _cast({"hidden": hidden, "head": head}, dtype)


def mlp(params, x):
    """The logits of each row of `x`."""
    params = _cast(params, jnp.float32)
    for layer in params["hidden"]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"][None])
    return x @ params["head"]["kernel"] + params["head"]["bias"][None]


def mlp_loss(params, batch):
    """The mean cross-entropy of the labels."""
    return _cross_entropy(mlp(params, batch[0]), batch[1])


def init_convnet(key, channels=(1, 16, 32, 64), classes=10):
    """Convolutions of 3 x 3 that each halve the image, then a mean over it, and a head."""
    sizes = [(9 * inputs, outputs) for inputs, outputs in itertools.pairwise(channels)]
    *keys, last = jax.random.split(key, len(channels))
    return {
        "convolutions": [
            {"kernel": _kernel(key, m, n).reshape(3, 3, -1, n), "bias": jnp.zeros(n)}
            for key, (m, n) in zip(keys, sizes, strict=True)
        ],
        "head": {"kernel": _kernel(last, channels[-1], classes), "bias": jnp.zeros(classes)},
    }


def convnet_loss(params, batch):
    """The mean cross-entropy of the labels of square images, whose pixels are flattened."""
    x = batch[0].reshape(len(batch[0]), math.isqrt(batch[0].shape[1]), -1, 1)
    for layer in params["convolutions"]:
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + layer["bias"][None, None, None])
    logits = x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"][None]
    return _cross_entropy(logits, batch[1])
