"""A short training run. As a program, it restores the first half and writes out the second."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import serialization

import gradxform as gx

ADAMW = gx.compress_state(gx.adamw(gx.linear_schedule(1e-3, 0.0, 10)), jnp.int8)
TX = gx.MultiSteps(gx.chain(gx.add_noise(0.1, 0.5, 0), gx.clip_by_global_norm(1.0), ADAMW), 2)


def start():
    params = {"kernel": jnp.ones((64, 64), jnp.bfloat16), "bias": jnp.ones(3)}
    return {"params": params, "state": TX.init(params)}


@jax.jit
def train(run, half):
    def step(number, run):
        grads = jax.tree.map(lambda p: jnp.sin(p * number), run["params"])
        updates, state = TX.update(grads, run["state"], run["params"])
        return {"params": gx.apply_updates(run["params"], updates), "state": state}

    return jax.lax.fori_loop(5 * half, 5 * half + 5, step, run)


if __name__ == "__main__":
    folder, fresh = pathlib.Path(sys.argv[1]), start()
    restored = {
        "orbax": ocp.StandardCheckpointer().restore(folder / "orbax", fresh),
        "flax": serialization.from_bytes(fresh, (folder / "flax").read_bytes()),
    }
    for name, run in restored.items():
        (folder / f"from {name}").write_bytes(serialization.to_bytes(train(run, 1)))
