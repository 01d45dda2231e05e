"""Logistic regression on images, as a ready-made problem to compare optimizers on."""

import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sklearn.datasets

from gradxform.base.checks import Refusal, blaming, require
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.lab.results import Comparison
from gradxform.lab.sweeps import compare


class Dataset(NamedTuple):
    """Rows of float32 features, and labels numbered from 0."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def load_digits() -> Dataset:
    """The 1,797 digits of 8 x 8 pixels that come with scikit-learn, a fifth of them held out."""
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    return _prepared(x[train], y[train], x[test], y[test])


def load_npz(path: str | os.PathLike[str]) -> Dataset:
    """Read `x_train`, `y_train`, `x_test` and `y_test`, the layout of Keras's `mnist.npz`.

    Features are flattened, and divided by the largest magnitude in the training set.
    """
    with blaming(os.fspath(path)):
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                names = archive.files
                arrays = [np.asarray(archive[key]) for key in Dataset._fields if key in names]
        except OSError as error:
            raise Refusal(f"cannot be read: {error.strerror or error}.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise Refusal(f"is not a sound .npz file of plain arrays ({error}).") from None
        missing = [key for key in Dataset._fields if key not in names]
        require(not missing, f"lacks {', '.join(missing)}; it has {names[:8]}.")
        return _prepared(*arrays)


def _checked(x: np.ndarray, y: np.ndarray, split: str) -> tuple[np.ndarray, np.ndarray]:
    require(x.ndim and x.size, f"x_{split} holds no examples.")
    require(x.dtype.kind in "buif", f"x_{split} must hold real numbers, not {x.dtype}.")
    x = x.reshape(len(x), -1).astype(np.float32)
    require(np.isfinite(x), f"x_{split} holds NaN or infinity.")
    require(
        y.shape in ((len(x),), (len(x), 1)),
        f"y_{split} must hold one label for each of {len(x)} examples, but has shape {y.shape}.",
    )
    require(y.dtype.kind != "f" or np.round(y) == y, f"y_{split} must hold whole class numbers.")
    return x, y.ravel()


def _prepared(*arrays: np.ndarray) -> Dataset:
    x_train, y_train = _checked(arrays[0], arrays[1], "train")
    x_test, y_test = _checked(arrays[2], arrays[3], "test")
    require(
        x_train.shape[1] == x_test.shape[1],
        f"examples have {x_train.shape[1]} features in x_train, but {x_test.shape[1]} in x_test.",
    )
    classes = np.unique(y_train)
    require(len(classes) > 1, "y_train holds only one class.")
    unseen = set(y_test.tolist()) - set(classes.tolist())
    require(not unseen, f"y_test has labels that y_train lacks: {sorted(unseen)[:8]}.")
    unit = np.abs(x_train).max() or 1
    y_train, y_test = (np.searchsorted(classes, y).astype(np.int32) for y in (y_train, y_test))
    return Dataset(x_train / unit, y_train, x_test / unit, y_test)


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
