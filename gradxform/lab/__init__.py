"""Comparing and plotting optimizers. It needs the `lab` extra."""

from gradxform.lab.classifier import compare_classifiers
from gradxform.lab.datasets import Dataset, load_digits, load_npz
from gradxform.lab.plots import plot_losses, plot_paths, plot_rates, plot_schedules
from gradxform.lab.results import Comparison, Sweep
from gradxform.lab.sweeps import compare, descend

__all__ = [
    "Comparison",
    "Dataset",
    "Sweep",
    "compare",
    "compare_classifiers",
    "descend",
    "load_digits",
    "load_npz",
    "plot_losses",
    "plot_paths",
    "plot_rates",
    "plot_schedules",
]
