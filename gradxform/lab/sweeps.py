"""Training many runs at once: rates and seeds under `vmap`, steps in a compiled loop."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from gradxform.base.checks import blaming, require
from gradxform.base.numerics import widen
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.applying import apply_updates
from gradxform.core.chain import chain
from gradxform.lab.results import Comparison, Sweep

_CHUNK = 100  # Steps between two looks at the progress bar.
_BLOW_UP = 100  # A run has diverged if its loss rose by this many times its first size.


def _step(tx: GradientTransformation, loss: Callable[[Tree], Array], carry: Any) -> Any:
    params, state = carry
    value, grads = jax.value_and_grad(loss)(params)
    grads = jax.tree.map(jnp.conj, grads)
    updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
    return (apply_updates(params, updates), state), widen(value)


def _run_once(function: Callable[..., Any], *args: Any) -> Any:
    """`jit`, lightly optimized. In full, a random initializer can cost more than the training."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})(*args)


def descend(
    tx: GradientTransformation,
    loss: Callable[..., Array],
    start: Tree,
    steps: int,
    *,
    batches: Tree = None,
) -> tuple[Tree, np.ndarray]:
    """Minimise `loss(params)`. Returns the parameters and the loss before each step, stacked.

    With `batches`, a tree of arrays whose first axis runs over the steps, it is `loss(params,
    batch)`.
    """
    with blaming("descend"):
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batches)}
        require(sizes <= {(steps,)}, f"`batches` needs a first axis of {steps}: {sorted(sizes)}.")
    tx = chain(tx)  # A chain drops the extra arguments that a foreign pair would not take.

    def step(carry: Any, batch: Tree) -> Any:
        following, value = _step(tx, loss if batch is None else lambda p: loss(p, batch), carry)
        return following, (carry[0], value)

    run = jax.jit(lambda p, xs: jax.lax.scan(step, (p, tx.init(p)), xs, length=steps)[1])
    return jax.device_get(run(start, batches))


def compare(
    optimizers: Mapping[str, Callable[[Any], GradientTransformation]],
    loss: Callable[..., Array],
    params: Tree | Callable[[Array], Tree],
    data: Tree = None,
    *,
    rates: ArrayLike | Mapping[str, ArrayLike],
    steps: int,
    batch_size: int | None = None,
    seeds: int = 1,
    augment: Callable[[Array, Tree], Tree] | None = None,
    evaluate: Callable[[Tree], dict[str, Array]] | None = None,
    progress: bool = True,
) -> Comparison:
    """Train with each optimizer at every rate and seed. Runs of one seed see the same batches.

    Args:
        optimizers: Functions from a learning rate to a transformation, such as `gx.adam`, by name.
        loss: `loss(params, batch)`, or `loss(params)` if there is no `data`.
        params: The first parameters, or a function that makes them from a random key.
        data: A tree of arrays whose first axis runs over the examples.
        rates: The learning rates to try: the same for all, or by optimizer name.
        steps: The number of updates in a run.
        batch_size: Examples in a batch, reshuffled each epoch. By default, all of them.
        seeds: The number of runs at each rate.
        augment: `augment(key, batch)` returns the batch to train on, given a new random key at each
            step. The final loss is on all the data, augmented once in the same way for every run.
        evaluate: Returns further scalars, by name, from a run's last parameters.
        progress: Whether to show a progress bar.
    """
    with blaming("compare"):
        require(steps >= 1 and seeds >= 1, "`steps` and `seeds` must be at least 1.")
        examples = _count_examples(data, batch_size)
        grids = {name: _grid(rates, name, make) for name, make in optimizers.items()}
    is_function = callable(params) and jax.tree_util.all_leaves([params])
    if is_function:
        starts = _run_once(jax.vmap(lambda seed: params(jax.random.key(seed))), np.arange(seeds))
    else:
        starts = jax.tree.map(lambda x: np.stack([x] * seeds), params)
    data = jax.device_put(data)

    def loss_on(data: Tree, params: Tree) -> Array:
        return loss(params) if data is None else loss(params, data)

    def batch_at(data: Tree, rows: Array | None, seed: Any, step: Any) -> Tree:
        batch = data if rows is None else jax.tree.map(lambda x: x[rows], data)
        if augment is None:
            return batch
        # Negative seeds keep these keys apart from those that made the parameters.
        return augment(jax.random.fold_in(jax.random.key(-1 - seed), step), batch)

    @jax.jit
    def score(runs: Tree, data: Tree) -> Any:
        data = batch_at(data, None, 0, steps)

        def one(params: Tree) -> Any:
            return widen(loss_on(data, params)), evaluate(params) if evaluate else {}

        # One run at a time, since each reads all the data.
        return jax.lax.map(lambda row: jax.lax.map(one, row), runs)

    results = Comparison()
    silence = {} if progress else {"disable": True}  # `disable=False` would beat TQDM_DISABLE.
    with tqdm(total=steps * len(optimizers), unit="step", leave=False, **silence) as bar:
        for name, make in optimizers.items():
            bar.set_description(name)
            began = time.perf_counter()
            batches = _batches(examples, batch_size, seeds)
            problem = _Problem(loss_on, batch_at, data, starts, seeds)
            runs, losses = _train(make, problem, grids[name], steps, batches, bar)
            final, metrics = jax.device_get(score(runs, data))
            first = losses[..., 0]
            is_sane = np.isfinite(losses).all(-1) & np.isfinite(final)
            is_sane &= (first == 0) | (final <= first + _BLOW_UP * np.abs(first))
            seconds = time.perf_counter() - began
            results[name] = Sweep(
                grids[name], losses, final, metrics, jax.device_get(runs), ~is_sane, seconds
            )
    return results


def _grid(rates: Any, name: str, make: Any) -> np.ndarray:
    require(callable(make), f"`optimizers[{name!r}]` must be a function of the rate: `gx.adam`.")
    if isinstance(rates, Mapping):
        require(name in rates, f"`rates` has no entry for {name!r}.")
        rates = rates[name]
    grid = np.atleast_1d(np.asarray(rates, float))
    is_valid = grid.ndim == 1 and grid.size and np.isfinite(grid).all() and (grid >= 0).all()
    require(is_valid, f"the rates for {name!r} must be a list of numbers >= 0, but are {rates}.")
    return grid


def _count_examples(data: Tree, batch_size: int | None) -> int:
    if batch_size is None:
        return 0
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    require(
        len(sizes) == 1 and () not in sizes,
        f"to take batches, the arrays of `data` need one length, but have {sorted(sizes)}.",
    )
    ((examples,),) = sizes
    require(1 <= batch_size <= examples, f"`batch_size` must be from 1 to {examples}.")
    return examples


def _batches(examples: int, batch_size: int | None, seeds: int) -> Iterator[np.ndarray | None]:
    """Chunks of example indices, shaped (seed, step, example)."""
    if batch_size is None:
        return itertools.repeat(None)

    def stream(seed: int) -> Iterator[np.ndarray]:
        rng, used = np.random.default_rng(seed), examples - examples % batch_size
        while True:
            yield from rng.permutation(examples)[:used].reshape(-1, batch_size)

    streams = [stream(seed) for seed in range(seeds)]
    return (np.array([[*itertools.islice(s, _CHUNK)] for s in streams]) for _ in itertools.count())


class _Problem(NamedTuple):
    loss: Callable[[Tree, Tree], Array]
    batch_at: Callable[..., Tree]
    data: Tree
    starts: Tree
    seeds: int


def _train(
    make: Any, problem: _Problem, rates: Any, steps: int, batches: Any, bar: Any
) -> tuple[Tree, np.ndarray]:
    def begin(rate: Array, params: Tree) -> Any:
        return params, chain(make(rate)).init(params)

    def advance(rate: Array, carry: Any, seed: Array, indices: Any, shared: Any) -> Any:
        tx, (data, done, count) = chain(make(rate)), shared

        def step(index: Array, both: Any) -> Any:
            rows = None if indices is None else indices[index]
            batch = problem.batch_at(data, rows, seed, done + index)
            carry, value = _step(tx, functools.partial(problem.loss, batch), both[0])
            return carry, both[1].at[index].set(value)

        return jax.lax.fori_loop(0, count, step, (carry, jnp.zeros(_CHUNK)))

    over_seeds = jax.vmap(advance, (None, 0, 0, 0, None))
    advance_all = jax.jit(jax.vmap(over_seeds, (0, 0, None, None, None)), donate_argnums=1)
    carry = _run_once(jax.vmap(jax.vmap(begin, (None, 0)), (0, None)), rates, problem.starts)
    seeds, losses = np.arange(problem.seeds), []
    for done in range(0, steps, _CHUNK):
        count = min(_CHUNK, steps - done)
        carry, chunk = advance_all(rates, carry, seeds, next(batches), (problem.data, done, count))
        losses.append(np.asarray(chunk)[..., :count])
        bar.update(count)
    return carry[0], np.concatenate(losses, -1)
