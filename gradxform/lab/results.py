"""What a comparison of optimizers found, as NumPy arrays and as a table."""

import dataclasses

import numpy as np

from gradxform.base.types import Tree
from gradxform.inspection.table import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """All the runs of one optimizer. The arrays' first axes are the rate and the seed.

    Attributes:
        rates: The learning rates.
        losses: Each step's loss on its batch, before the update.
        final_loss: The loss on all the data, after the last update.
        metrics: What `evaluate` returned for the last parameters.
        params: The last parameters.
        diverged: Whether a run's loss became non-finite, or ended far above where it began.
        seconds: The time for all the runs together, compilation included.
    """

    rates: np.ndarray
    losses: np.ndarray
    final_loss: np.ndarray
    metrics: dict[str, np.ndarray]
    params: Tree
    diverged: np.ndarray
    seconds: float

    @property
    def best(self) -> int | None:
        """The index of the rate with the lowest mean final loss, of those where no run diverged."""
        scores = np.where(self.diverged, np.inf, self.final_loss).mean(1)
        return int(scores.argmin()) if np.isfinite(scores).any() else None


class Comparison(dict[str, Sweep]):
    """Each optimizer's `Sweep`, by name. It prints as `table()`."""

    def table(self) -> Table:
        """A row for each optimizer: its best rate, and means over the seeds at that rate."""
        metrics = list(next(iter(self.values())).metrics) if self else []
        rows = []
        for name, sweep in self.items():
            figures = ["-"] * (2 + len(metrics))
            if (best := sweep.best) is not None:
                values = [sweep.final_loss, *sweep.metrics.values()]
                figures = [f"{sweep.rates[best]:.3g}", *(f"{v[best].mean():#.4g}" for v in values)]
            diverged = f"{sweep.diverged.sum()}/{sweep.diverged.size}"
            rows.append([name, *figures, diverged, f"{sweep.seconds:.1f} s"])
        return Table(["optimizer", "rate", "loss", *metrics, "diverged", "time"], rows)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
