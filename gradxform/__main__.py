"""Train a classifier with seven optimizers, each at the best rate of a sweep."""

import argparse
import functools
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gradxform as gx

OPTIMIZERS: dict[str, Callable[[Any], gx.GradientTransformation]] = {
    "SGD": gx.sgd,
    "momentum": gx.momentum,
    "AdaGrad": gx.adagrad,
    "AdaDelta": gx.adadelta,
    "RMSProp": gx.rmsprop,
    "Adam": gx.adam,
    "AdamW": functools.partial(gx.adamw, weight_decay=0.01),
}
RATES = np.logspace(-4, 2, 13)
STEPS, BATCH_SIZE = 2000, 128


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. Bad input ends it with a one-line message."""
    parser = argparse.ArgumentParser(prog="python -m gradxform", description=__doc__)
    parser.add_argument(
        "--data",
        metavar="FILE.npz",
        help="x_train and y_train, and x_test and y_test if any (default: scikit-learn's digits)",
    )
    parser.add_argument(
        "--out",
        metavar="FILE.png",
        type=pathlib.Path,
        default="losses.png",
        help="where to save the loss curves (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    try:
        import matplotlib.pyplot as plt

        from gradxform import lab
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is missing. In the checkout, run: pip install ".[lab]"')

    figure, ax = plt.subplots(figsize=(7.5, 4.8), layout="constrained")
    if not args.out.parent.is_dir():
        sys.exit(f"error: cannot save {args.out}: there is no folder {args.out.parent}.")
    if args.out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        sys.exit(f"error: cannot save {args.out}: end its name in .png, .pdf or .svg.")
    try:
        data = lab.load_digits() if args.data is None else lab.load_npz(args.data)
    except ValueError as error:
        sys.exit(f"error: {error}")

    title = f"Logistic regression on {pathlib.Path(args.data or 'digits').name}"
    print(f"{title}: {len(data.y_train):,} examples, and {len(data.y_test):,} held out.")
    print(f"{STEPS:,} steps at each of {len(RATES)} rates; the best has the lowest training loss.")
    batch_size = min(BATCH_SIZE, len(data.y_train))
    results = lab.compare_classifiers(
        OPTIMIZERS, data, rates=RATES, steps=STEPS, batch_size=batch_size
    )
    print(f"\n{results}\n")
    lab.plot_losses(results, ax, points=50).set_title(title, parse_math=False)
    try:
        figure.savefig(args.out, dpi=150)
    except OSError as error:
        sys.exit(f"error: cannot save {args.out}: {error.strerror}.")
    print(f"Saved the loss curves to {args.out}")


if __name__ == "__main__":
    main()
