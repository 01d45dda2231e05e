"""Whole training steps of a stacked transformer: `train_step` beside the same step with Optax.

python -m benchmarks.fitting time      # Seconds a step, on this machine.
python -m benchmarks.fitting memory    # Peaks, compiled for an H200 as `cuda_model.py` describes.
"""

import argparse
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradxform as gx
from benchmarks import cuda_model, llama, timing
from benchmarks.llama import Llama

CARD, SMALL_BATCH = 80e9, (4, 128)
# These make kernels slower, which does not matter here: nothing runs.
_QUICK_TO_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_enable_triton_gemm": False,
}


class Setup(NamedTuple):
    """How a model is trained with AdamW. The last three are for gradxform only."""

    clipped: bool = False
    microbatches: int = 1
    in_backward: bool = False
    compact: bool = False  # Int8 state and bfloat16 parameters.
    offloaded: bool = False


SETUPS = {
    "AdamW": Setup(),
    "four micro-batches": Setup(microbatches=4),
    "in the backward pass": Setup(in_backward=True),
    "the same, clipped": Setup(clipped=True, in_backward=True),
    "the same, int8 and bfloat16": Setup(clipped=True, in_backward=True, compact=True),
    "the same, offloaded": Setup(clipped=True, in_backward=True, compact=True, offloaded=True),
}


class Trainer(NamedTuple):
    """`step(params, state, ids)`, its optimizer, and the parameters' dtype."""

    step: Any
    tx: Any
    dtype: Any = jnp.float32


def _adamw(library, setup):
    tx = library.adamw(1e-4, weight_decay=0.1)
    return library.chain(library.clip_by_global_norm(1.0), tx) if setup.clipped else tx


def ours(setup, loss=llama.loss):
    tx = _adamw(gx, setup)
    tx = gx.compress_state(tx) if setup.compact else tx
    tx = gx.offload_state(tx) if setup.offloaded else tx
    step = gx.train_step(tx, loss, microbatches=setup.microbatches, in_backward=setup.in_backward)
    return Trainer(step, tx, jnp.bfloat16 if setup.compact else jnp.float32)


def with_optax(setup, loss=llama.loss):
    tx, count = _adamw(optax, setup), setup.microbatches

    def step(params, state, ids):
        def add(total, piece):
            found = jax.value_and_grad(loss)(params, piece)
            return jax.tree.map(lambda x, y: x + y / count, total, found), None

        if count == 1:
            value, grads = jax.value_and_grad(loss)(params, ids)
        else:
            zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
            (value, grads), _ = jax.lax.scan(add, zeros, ids.reshape(count, -1, ids.shape[1]))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return Trainer(step, tx)


def arguments(trainer, model, batch):
    """Abstract parameters, state and token ids."""
    params = model.shapes(trainer.dtype)
    ids = jax.ShapeDtypeStruct((batch[0], batch[1] + 1), jnp.int32)
    return params, jax.eval_shape(trainer.tx.init, params), ids


def time_steps():
    model, rng = Llama(256, layers=16, vocabulary=512), np.random.default_rng(0)
    loss = functools.partial(llama.loss, dtype=jnp.float32)

    def entrant(trainer, batch):
        shapes, _, ids = arguments(trainer, model, batch)
        params = jax.tree.map(lambda x: jnp.array(rng.random(x.shape, "f4") - 0.5) / 8, shapes)
        ids = jnp.array(rng.integers(model.vocabulary, size=ids.shape))
        carry = params, trainer.tx.init(params)
        return timing.compiled(lambda carry, ids: trainer.step(*carry, ids)[:2], carry, ids)

    title = f"Milliseconds a step, {model.size / 1e6:.0f}M parameters, 4 x 8 tokens"
    report = timing.Report(
        title, "step", "Optax", "ours", "speed-up", "temporary MB: Optax", "ours"
    )
    for name, setup in SETUPS.items():
        if not setup.compact:
            pair = {build: entrant(build(setup, loss), (4, 8)) for build in (with_optax, ours)}
            theirs, own = timing.race(pair, rounds=5).values()
            sizes = (timing.megabytes(each.temporary_bytes) for each in pair.values())
            report.row(
                name, *map(timing.milliseconds, (theirs, own)), f"{theirs / own:.2f}x", *sizes
            )


class _OnHost(jax.NamedSharding):
    """A card that is only compiled for lists no memories, so JAX would drop a `memory_kind`."""

    memory_kind = "pinned_host"


def peak(build, setup, model):
    """The bytes that a donated step needs on the card."""
    trainer = build(setup)
    params, state, ids = arguments(trainer, model, SMALL_BATCH)
    host = _OnHost(jax.sharding.Mesh(np.array(cuda_model.devices()), ("card",)), jax.P())
    if setup.offloaded:
        state = jax.tree.map(lambda x: x.update(sharding=host) if x.ndim else x, state)
    options = {"donate_argnums": (0, 1), "compiler_options": _QUICK_TO_COMPILE}
    return cuda_model.measure(trainer.step, params, state, ids, **options).peak


def largest(build, setup, bytes_each):
    """The deepest model that fits the card, at the width that suits its size, and its peak."""
    shapes = (Llama(width, width // 128) for width in range(512, 16385, 512))
    model = min(shapes, key=lambda each: abs(each.size * bytes_each - CARD))
    layer, fitting = model.size - model._replace(layers=model.layers - 1).size, {}
    used, tried = model.size * bytes_each, set()
    while True:
        room = math.floor((CARD - used) / (layer * used / model.size))
        model = model._replace(layers=model.layers + room)
        if model in tried:
            return max(fitting.items())
        tried.add(model)
        if (used := peak(build, setup, model)) <= CARD:
            fitting[model] = used


def compile_steps(chosen):
    model = Llama(4096)
    title = (
        f"Compiled for an H200: bytes a parameter at {model.size / 1e9:.1f}B, and what fits 80 GB"
    )
    report = timing.Report(title, "step", "bytes", "parameters", "width", "layers", "GB")
    rows = {f"Optax, {name}": (with_optax, SETUPS[name]) for name in list(SETUPS)[:2]}
    rows |= {name: (ours, setup) for name, setup in SETUPS.items()}
    for k, (name, row) in enumerate(rows.items()):
        if k in chosen or not chosen:
            bytes_each = peak(*row, model) / model.size
            found, used = largest(*row, bytes_each)
            size = f"{found.size / 1e9:.1f}B"
            report.row(
                name, f"{bytes_each:.2f}", size, found.width, found.layers, f"{used / 1e9:.1f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["time", "memory"])
    parser.add_argument("--rows", type=int, nargs="+", default=[], help="of `memory`, from 0")
    options = parser.parse_args()
    time_steps() if options.table == "time" else compile_steps(options.rows)
