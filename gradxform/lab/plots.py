"""Plots. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Mapping

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter
from numpy.typing import ArrayLike

from gradxform.base.types import Array, GradientTransformation, Schedule
from gradxform.lab.results import Comparison
from gradxform.lab.sweeps import descend


class _PlainLogLabels(LogFormatter):
    """Labels the ticks that `LogFormatter` would, as 0.2 and not 2e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(figsize=(6.4, 4.2), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _log_if_positive(ax: Axes) -> None:
    if ax.dataLim.ymin > 0:
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(_PlainLogLabels(minor_thresholds=(2, 0.5)))


def plot_losses(
    results: Comparison, ax: Axes | None = None, *, points: int = 100, epoch: int | None = None
) -> Axes:
    """Each optimizer's loss at its best rate: the mean over seeds, and their range as a band.

    Steps are averaged in at most `points` groups. Given `epoch`, the number of steps in one, the
    horizontal axis counts epochs.
    """
    ax = _axes(ax, "epoch" if epoch else "step", "training loss")
    for name, sweep in results.items():
        if sweep.best is None:
            ax.plot([], [], label=f"{name} (diverged)")
            continue
        losses = sweep.losses[sweep.best]
        groups = np.array_split(np.arange(losses.shape[1]), min(points, losses.shape[1]))
        steps = [group.mean() / (epoch or 1) for group in groups]
        means = np.stack([losses[:, group].mean(1) for group in groups], 1)
        (line,) = ax.plot(steps, means.mean(0), label=f"{name}, rate {sweep.rates[sweep.best]:.3g}")
        ax.fill_between(steps, means.min(0), means.max(0), color=line.get_color(), alpha=0.15, lw=0)
    _log_if_positive(ax)
    ax.legend(frameon=False)
    return ax


def plot_rates(results: Comparison, ax: Axes | None = None) -> Axes:
    """The final loss against the learning rate. A cross at the top marks a rate that diverged."""
    ax = _axes(ax, "learning rate", "final training loss")
    for name, sweep in results.items():
        losses = np.where(sweep.diverged, np.nan, sweep.final_loss).mean(1)
        (line,) = ax.plot(sweep.rates, losses, ".-", label=name)
        failed = sweep.rates[np.isnan(losses)]
        style = {"color": line.get_color(), "transform": ax.get_xaxis_transform(), "clip_on": False}
        (crosses,) = ax.plot(failed, np.ones_like(failed), "x", **style)  # type: ignore[arg-type]
        crosses.set_in_layout(False)  # Empty and unclipped, it would squeeze the other panels.
    ax.set_xscale("log")
    _log_if_positive(ax)
    ax.legend(frameon=False)
    return ax


def plot_paths(
    optimizers: Mapping[str, GradientTransformation],
    loss: Callable[[Array], Array],
    start: ArrayLike,
    steps: int,
    ax: Axes | None = None,
    *,
    xlim: tuple[float, float],
    ylim: tuple[float, float],
) -> Axes:
    """The optimizers' paths from `start`, over the contours of a loss of two parameters."""
    ax = _axes(ax, "x", "y")
    x, y = np.meshgrid(np.linspace(*xlim, 200), np.linspace(*ylim, 200))
    heights = np.asarray(jax.jit(jax.vmap(jax.vmap(loss)))(np.stack([x, y], -1)))
    # Quantiles space the contours evenly, however steep the surface is.
    levels = np.unique(np.nanquantile(heights, np.linspace(0.003, 0.97, 16)))
    ax.contour(x, y, heights, levels, colors="0.82", linewidths=0.7, linestyles="solid")
    for name, tx in optimizers.items():
        path, _ = descend(tx, loss, np.asarray(start, float), steps + 1)
        ax.plot(*path.T, "o-", label=name, linewidth=1.2, markersize=5, markevery=[-1])
    ax.plot(*np.asarray(start), "k*", markersize=9)
    ax.set(xlim=xlim, ylim=ylim)
    ax.legend()
    return ax


def plot_schedules(schedules: Mapping[str, Schedule], steps: int, ax: Axes | None = None) -> Axes:
    """Each schedule's value over the first `steps` updates."""
    ax = _axes(ax, "step", "value")
    counts = np.unique(np.linspace(0, steps - 1, 2000).astype(int))
    for name, schedule in schedules.items():
        ax.plot(counts, jax.jit(jax.vmap(schedule))(counts), label=name)
    ax.legend(frameon=False)
    return ax
