"""Reading labelled examples, and bringing their features to a common scale."""

import os
import re
import zipfile
import zlib
from typing import NamedTuple

import numpy as np
import sklearn.datasets

from gradxform.base.checks import Refusal, blaming, require

_ROLES = {
    "x": "x|data|features?|images?|inputs?",
    "y": "y|labels?|targets?",
}
_SPLITS = {"train": "train|training", "test": "test|testing", "val": "val|valid|validation", "": ""}
_LIMIT = 4  # The largest size of a scaled feature.


class Dataset(NamedTuple):
    """Rows of float32 features, and labels numbered from 0."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


class _Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def at(self, rows: np.ndarray) -> "_Examples":
        return _Examples(self.x[rows], self.y[rows])


def load_digits() -> Dataset:
    """The 1,797 digits of 8 x 8 pixels that come with scikit-learn, a fifth of them held out."""
    return _prepared(*_hold_out(_Examples(*sklearn.datasets.load_digits(return_X_y=True))))


def load_npz(path: str | os.PathLike[str]) -> Dataset:
    """Read `x_train`, `y_train`, `x_test` and `y_test`, the layout of Keras's `mnist.npz`.

    Keys may be in any case, and spelled like `train_images` or plain `X` and `y`. Without a test
    split, a validation split takes its place, or else a fifth of the examples is held out. Labels
    are whole numbers, strings or one-hot rows. Examples are flattened, and each feature is scaled
    on its own to a size of about 1, by the training examples alone.
    """
    with blaming(os.fspath(path)):
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                splits = [_read(archive, *keys) for keys in _keys_of_splits(archive.files)]
        except Refusal:
            raise
        except OSError as error:
            raise Refusal(f"cannot be read: {error.strerror or error}.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise Refusal(f"is not a sound .npz file of plain arrays ({error}).") from None
        return _prepared(*(splits if len(splits) == 2 else _hold_out(*splits)))


def _key(names: list[str], role: str, split: str) -> str | None:
    """The name under which the features (`x`) or labels (`y`) of a split were saved, if any."""
    first, second = f"(?:{_ROLES[role]})", f"(?:{_SPLITS[split]})"
    pattern = re.compile(rf"{first}[\W_]*{second}|{second}[\W_]*{first}", re.IGNORECASE)
    found = [name for name in names if pattern.fullmatch(name.strip())]
    require(len(found) < 2, f"has {' and '.join(found)}, which mean the same. Keep one.")
    return found[0] if found else None


def _keys_of_splits(names: list[str]) -> list[list[str]]:
    """The keys of the features and labels to train on, and then of any to test on."""

    def pair(*splits: str) -> list[str]:
        for split in splits:
            keys = {role: _key(names, role, split) for role in _ROLES}
            if any(keys.values()):
                missing = [f"{role}_{split}".strip("_") for role in keys if not keys[role]]
                require(not missing, f"lacks {''.join(missing)}; it has {names[:8]}.")
                return list(filter(None, keys.values()))
        return []

    train, test = pair("train"), pair("test", "val")
    train = train or pair("")
    require(bool(train), f"lacks x_train and y_train, or x and y; it has {names[:8]}.")
    return [train, test] if test else [train]


def _array(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise Refusal(
            f"{key} holds Python objects, which are unsafe to load. Save plain arrays, with "
            "`.astype(str)` or `.astype(float)`."
        ) from None


def _read(archive: np.lib.npyio.NpzFile, x_key: str, y_key: str) -> _Examples:
    x = _array(archive, x_key)
    require(x.ndim and x.size, f"{x_key} holds no examples.")
    require(x.dtype.kind in "buif", f"{x_key} must hold real numbers, not {x.dtype}.")
    require(np.isfinite(x), f"{x_key} holds NaN or infinity.")
    return _Examples(x.reshape(len(x), -1), _labels(_array(archive, y_key), y_key, len(x)))


def _labels(y: np.ndarray, key: str, count: int) -> np.ndarray:
    """A vector of `count` whole numbers or strings."""
    if y.ndim == 2 and len(y) == count and y.shape[1] > 1 and y.dtype.kind in "buif":
        wrong = np.flatnonzero(((y == 1).sum(1) != 1) | ((y != 0).sum(1) != 1))
        if wrong.size:
            raise Refusal(f"row {wrong[0]} of {key} is not one-hot. Give each example one label.")
        return y.argmax(1)
    require(
        y.shape in ((count,), (count, 1), (1, count)),
        f"{key} must hold one label for each of {count} examples, but has shape {y.shape}.",
    )
    if y.dtype.kind in "SU":
        text = np.char.decode(y, errors="backslashreplace") if y.dtype.kind == "S" else y
        return np.char.strip(text).ravel()
    is_whole = y.dtype.kind in "bui" or (y.dtype.kind == "f" and np.isfinite(y) & (y.round() == y))
    require(is_whole, f"{key} must hold whole class numbers, strings or one-hot rows.")
    return y.ravel()


def _hold_out(examples: _Examples) -> tuple[_Examples, _Examples]:
    """Split off a random fifth, leaving an example of every class to train on."""
    order = np.random.default_rng(0).permutation(len(examples.y))
    _, from_end = np.unique(examples.y[order][::-1], return_index=True)
    spare = np.delete(np.arange(len(order)), len(order) - 1 - from_end)
    require(spare.size, "every example has a label of its own, so none can be held out.")
    test = spare[: max(len(order) // 5, 1)]
    return examples.at(np.delete(order, test)), examples.at(order[test])


def _origin_and_unit(column: np.ndarray) -> tuple[float, float]:
    """What to subtract from a feature, and then to divide it by.

    The unit is a typical large value. Unlike the deviation, it does not blow up a feature that is
    nearly always zero, and unlike the maximum, it is not set by a few outliers.
    """
    column = column.astype(np.float64)
    low, high = np.quantile(column, [0.01, 0.99], method="nearest")
    origin = 0.0 if low <= 0 <= high else float(np.median(column))
    sizes = np.abs(column[column != origin] - origin)
    return origin, float(np.quantile(sizes, 0.99, method="higher")) if sizes.size else np.inf


def _scaled(x: np.ndarray, origins: np.ndarray, units: np.ndarray) -> np.ndarray:
    # Float64 keeps the detail of a feature with a large offset. Chunks keep that copy small.
    chunks = np.array_split(x, 1 + x.size // 2**20)
    return np.concatenate(
        [((chunk - origins) / units).clip(-_LIMIT, _LIMIT).astype(np.float32) for chunk in chunks]
    )


def _prepared(train: _Examples, test: _Examples) -> Dataset:
    require(
        train.x.shape[1] == test.x.shape[1],
        f"examples have {train.x.shape[1]} features in x_train, but {test.x.shape[1]} in x_test.",
    )
    classes = np.unique(train.y)
    require(len(classes) > 1, "y_train holds only one class.")
    unseen = set(test.y.tolist()) - set(classes.tolist())
    require(not unseen, f"y_test has labels that y_train lacks: {sorted(unseen)[:8]}.")
    origins, units = np.array([_origin_and_unit(column) for column in train.x.T]).T
    x_train, x_test = (_scaled(split.x, origins, units) for split in (train, test))
    y_train, y_test = (np.searchsorted(classes, s.y).astype(np.int32) for s in (train, test))
    return Dataset(x_train, y_train, x_test, y_test)
