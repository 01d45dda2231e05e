"""Logistic regression, as a ready-made problem to compare optimizers on."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.lab.datasets import Dataset
from gradxform.lab.results import Comparison
from gradxform.lab.sweeps import compare


def _logits(params: Tree, x: Any) -> Array:
    return x @ params["weights"] + params["bias"]


def compare_classifiers(
    optimizers: Mapping[str, Callable[[Any], GradientTransformation]],
    data: Dataset,
    *,
    l2: float = 1e-4,
    **options: Any,
) -> Comparison:
    """`compare` on logistic regression from zero weights, with held-out accuracy as a metric.

    The loss includes `l2 |weights|² / 2`. Without it, separable data rewards the wildest rate.
    """

    def loss(params: Tree, batch: tuple[Array, Array]) -> Array:
        log_probabilities = jax.nn.log_softmax(_logits(params, batch[0]))
        entropy = -jnp.take_along_axis(log_probabilities, batch[1][:, None], 1).mean()
        return entropy + l2 / 2 * jnp.sum(params["weights"] ** 2)

    shape = (data.x_train.shape[1], data.y_train.max() + 1)
    params = {"weights": np.zeros(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}

    def evaluate(params: Tree) -> dict[str, Array]:
        return {"held-out accuracy": (_logits(params, data.x_test).argmax(1) == data.y_test).mean()}

    train = (data.x_train, data.y_train)
    return compare(optimizers, loss, params, train, evaluate=evaluate, **options)
