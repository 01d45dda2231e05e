"""How many steps and seconds each optimizer needs to reach tuned AdamW's held-out loss.

    python -m benchmarks.time_to_loss --text FILE --mnist FILE [--cache FILE] [--only NAME ...]

1. Tune. Each entrant gets the same search, of up to 16 runs, on a seed that is not used again:
   AdamW over its 1,000 steps, and the others over 500. Those called tuned search all of `Setting`.
   The rest keep the library's defaults, and search only their rate.
2. Race. The target is AdamW's mean loss over three seeds. Each other entrant runs whole schedules
   of several lengths on those seeds. Its steps are interpolated between the two around the target.
3. Time. The entrants take turns at blocks of training steps. Compilation is left out.

Every run warms up, decays linearly to zero, and clips gradients to norm one. Tuning and the race
use different halves of the held-out data.
"""

import argparse
import functools
import itertools
import json
import math
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import gradxform as gx
from benchmarks import tasks
from benchmarks.timing import Report

STEPS = 1000
LENGTHS = (150, 200, 300, 400, 500, 700, 1000)
TUNING_RUNS = 16
TUNING_SEED, SEEDS = 0, (1, 2, 3)
BASELINE = "tuned adamw"


class Setting(NamedTuple):
    """What can be tuned. `forgetting` is one less the momentum; two factors multiply the rate."""

    rate: float
    embedding: float = 1.0
    head: float = 1.0
    forgetting: float = 0.2
    decay: float = 0.1
    warmup: float = 0.1


class Entrant(NamedTuple):
    """`build(schedule, setting)`, where its search starts, and what that may change."""

    build: Callable[[Any, Setting], Any]
    start: Setting
    knobs: tuple[str, ...] = Setting._fields


def _adamw(rate, setting):
    def matrices(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    return gx.adamw(rate, 1 - setting.forgetting, 0.99, weight_decay=setting.decay, mask=matrices)


def _muon(rate, setting):
    b1 = 1 - setting.forgetting
    return gx.muon(rate, beta=b1, weight_decay=setting.decay, adam_b1=b1, adam_b2=0.99)


def _with_defaults(name, rate):
    return Entrant(lambda schedule, _: getattr(gx, name)(schedule), Setting(rate), ("rate",))


# Where each search for a rate starts.
FIRST_RATES = {
    "muon": 0.02,
    "normuon": 0.02,
    "whitened_muon": 0.02,
    "soap_muon": 0.02,
    "soap": 0.01,
    "kl_soap": 0.01,
    "shampoo": 0.01,
    "kron": 0.02,
}
ENTRANTS = {
    BASELINE: Entrant(_adamw, Setting(0.01, embedding=4.0, warmup=0.2)),
    "tuned muon": Entrant(_muon, Setting(0.02)),
    **{name: _with_defaults(name, rate) for name, rate in FIRST_RATES.items()},
}


class Trainer:
    """One entrant on one task, compiled once for all settings and lengths."""

    def __init__(self, task, entrant):
        self.knobs = [k for k in entrant.knobs if k != "embedding" or task.has_embedding]

        def optimizer(setting, steps):
            def rate(t):
                rising = (t + 1) / (setting.warmup * steps)
                return setting.rate * jnp.minimum(rising, (1 - t / steps) / (1 - setting.warmup))

            factors = {k: getattr(setting, k) for k in ("embedding", "head") if k in self.knobs}
            by_path = [gx.scale_by_path(factors)] if factors else []
            return gx.chain(gx.clip_by_global_norm(1.0), entrant.build(rate, setting), *by_path)

        def start(seed):
            params = task.init(jax.random.key(seed))
            return params, optimizer(entrant.start, STEPS).init(params)

        def step(carry, data, setting, steps, seed, t):
            params, state = carry
            batch = task.batch(jax.random.fold_in(jax.random.key(1000 + seed), t), data)
            grads = jax.grad(task.loss)(params, batch)
            updates, state = optimizer(setting, steps).update(grads, state, params)
            return gx.apply_updates(params, updates), state

        self.task, self.start = task, jax.jit(start)
        self.step, self.loss = jax.jit(step, donate_argnums=0), jax.jit(task.loss)

    def train(self, carry, setting, steps, seed, span):
        for t in span:
            carry = self.step(carry, self.task.train, setting, steps, seed, t)
        return jax.block_until_ready(carry)

    def final_loss(self, setting, steps, seed):
        params, _ = self.train(self.start(seed), setting, steps, seed, range(steps))
        loss = float(self.loss(params, self.task.held_out[seed != TUNING_SEED]))
        return loss if math.isfinite(loss) else math.inf


class Cache:
    """Losses by name. With a file, each is a line of JSON, so that processes can share it."""

    def __init__(self, path):
        self.path, self.values = path, {}

    def get(self, name, compute):
        if self.path and self.path.exists():
            self.values |= dict(map(json.loads, self.path.read_text().splitlines()))
        if name not in self.values:
            self.values[name] = compute()
            print(f"{name}: {self.values[name]}", flush=True)
            if self.path:
                with self.path.open("a") as file:
                    file.write(json.dumps([name, self.values[name]]) + "\n")
        return self.values[name]


def tune(loss, best, knobs):
    """Walk each knob downhill in turn by factors of two, then by their root."""
    tried = {best: loss(best)}
    for stride, knob in itertools.product((2, 2**0.5), knobs):
        for factor in (1 / stride, stride):
            start = best
            while (value := getattr(best, knob) * factor) < 1 or knob in ("embedding", "head"):
                setting = best._replace(**{knob: float(f"{value:.3g}")})
                if setting not in tried:
                    if len(tried) == TUNING_RUNS:
                        return best
                    tried[setting] = loss(setting)
                if tried[setting] >= tried[best]:
                    break
                best = setting
            if best != start:
                break
    return best


def steps_to(target, loss):
    """Where `loss(steps)` falls to the target, as a line in the logarithm of the steps.

    If no length gets there, it is infinite. If all do, it is the shortest.
    """
    start = LENGTHS.index(STEPS // 2)
    is_met = loss(LENGTHS[start]) <= target
    for a, b in itertools.pairwise(LENGTHS[start::-1] if is_met else LENGTHS[start:]):
        if (loss(b) <= target) != is_met:
            return a * (b / a) ** ((target - loss(a)) / (loss(b) - loss(a)))
    return LENGTHS[0] if is_met else math.inf


def seconds_per_step(trainers, settings, rounds=7, block=20):
    """Medians over interleaved blocks, each of which holds its share of factor refreshes."""
    carries = {name: trainer.start(0) for name, trainer in trainers.items()}
    times = {name: [] for name in trainers}
    for k in range(1 + rounds):
        for name, trainer in trainers.items():
            time.sleep(0.3)  # LAPACK's threads spin for a while, which would slow the next entrant.
            span, began = range(k * block, (k + 1) * block), time.perf_counter()
            carries[name] = trainer.train(carries[name], settings[name], STEPS, 0, span)
            times[name].append((time.perf_counter() - began) / block)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def compete(title, task, names, cache):
    trainers = {name: Trainer(task, ENTRANTS[name]) for name in dict.fromkeys([BASELINE, *names])}

    def loss(name, setting, steps, seed):
        return cache.get(
            f"{title} {name} {setting} steps={steps} seed={seed}",
            lambda: trainers[name].final_loss(setting, steps, seed),
        )

    def losses(name, steps):
        return [loss(name, settings[name], steps, seed) for seed in SEEDS]

    def mean_loss(name, steps):
        return statistics.mean(losses(name, steps))

    settings, lengths = {}, {BASELINE: STEPS}
    for name, trainer in trainers.items():
        trial = functools.partial(loss, name, steps=lengths.get(name, STEPS // 2), seed=TUNING_SEED)
        settings[name] = tune(trial, ENTRANTS[name].start, trainer.knobs)
        if name != BASELINE:
            lengths[name] = steps_to(mean_loss(BASELINE, STEPS), functools.partial(mean_loss, name))
    pace = seconds_per_step(trainers, settings)

    size = sum(x.size for x in jax.tree.leaves(jax.eval_shape(task.init, jax.random.key(0))))
    report = Report(
        f"{title}, {size:,} parameters, JAX {jax.__version__}",
        *("optimizer", "setting", "loss (range) at 500; AdamW's at 1000", "steps"),
        *("ms a step", "seconds"),
    )
    for name, steps in lengths.items():
        found = losses(name, STEPS if name == BASELINE else STEPS // 2)
        above, steps = "over " if steps > STEPS else "", min(steps, STEPS)
        report.row(
            name,
            ", ".join(f"{k} {getattr(settings[name], k):.2g}" for k in trainers[name].knobs),
            f"{statistics.mean(found):.4f} ({min(found):.4f} to {max(found):.4f})",
            f"{above}{steps:.0f}",
            f"{1e3 * pace[name]:.1f}",
            f"{above}{steps * pace[name]:.1f}",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", help="a text file, such as Tiny Shakespeare")
    parser.add_argument("--mnist", help="an npz with x_train, y_train, x_test and y_test")
    parser.add_argument("--cache", type=pathlib.Path, help="keeps losses for this data and code")
    parser.add_argument("--only", nargs="+", choices=ENTRANTS, default=ENTRANTS, metavar="NAME")
    options = parser.parse_args()
    if not (options.text or options.mnist):
        parser.error("give --text, --mnist or both")
    paths = {tasks.transformer: options.text} | dict.fromkeys(
        (tasks.mlp, tasks.convnet), options.mnist
    )
    cache = Cache(options.cache)
    for make, path in paths.items():
        if path:
            compete(make.__name__, make(path), options.only, cache)


if __name__ == "__main__":
    main()
