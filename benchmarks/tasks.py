"""The models that `time_to_loss` trains, each with its data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models

CONTEXT = 32


class Task(NamedTuple):
    """A model and its data. `held_out` has a batch for tuning and one for the race."""

    init: Callable[[Any], Any]
    loss: Callable[[Any, Any], Any]
    batch: Callable[[Any, Any], Any]
    train: Any
    held_out: list[Any]
    has_embedding: bool = False


def transformer(path):
    """Two layers of width 144, on batches of 32 windows of 32 characters."""
    text = models.load_text(path)
    windows = np.lib.stride_tricks.sliding_window_view(text.held_out, CONTEXT + 1)[::CONTEXT]
    return Task(
        lambda key: models.init_transformer(key, text.vocabulary, 144, CONTEXT),
        models.transformer_loss,
        functools.partial(models.text_batch, size=32, context=CONTEXT),
        jnp.asarray(text.train),
        [(half[:, :-1], half[:, 1:]) for half in (windows[::2], windows[1::2])],
        has_embedding=True,
    )


def mlp(path):
    """Two hidden layers of 64, on batches of 128 images."""
    images = models.load_images(path)
    sizes = images.train[0].shape[1], 64, 64, 10
    return _classifying(images, lambda key: models.init_mlp(key, sizes), models.mlp_loss, 128)


def convnet(path):
    """Three convolutions, on batches of 64 images."""
    return _classifying(models.load_images(path), models.init_convnet, models.convnet_loss, 64)


def _classifying(images, init, loss, size):
    halves = [tuple(part[half::2] for part in images.held_out) for half in (0, 1)]
    batch = functools.partial(models.image_batch, size=size)
    return Task(init, loss, batch, jax.device_put(images.train), halves)
