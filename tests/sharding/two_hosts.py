"""One of two processes that train together, for `test_two_hosts.py`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import gradxform as gx

TX = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(gx.linear_schedule(0.1, 0.01, 6)))
SPECS = {"bias": jax.P("y"), "kernel": jax.P("x", "y")}
HALF = 3


def first_params():
    rng = np.random.default_rng(0)
    return {"bias": np.zeros(8, "f4"), "kernel": rng.normal(size=(16, 8)).astype("f4")}


def placed(params, shape):
    mesh = jax.make_mesh(shape, ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    return {
        key: jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, SPECS[key]), x.__getitem__
        )
        for key, x in params.items()
    }


@jax.jit
def step(params, state, inputs):
    grads = jax.grad(lambda p: jnp.mean((inputs @ p["kernel"] + p["bias"] - 1) ** 2))(params)
    updates, state = TX.update(grads, state, params)
    return gx.apply_updates(params, updates), state


def train(carry, steps):
    for seed in steps:
        carry = step(*carry, np.random.default_rng(seed).normal(size=(4, 16)).astype("f4"))
    return carry


def main(port, process, folder):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    params = placed(first_params(), (2, 2))
    carry = train((params, TX.init(params)), range(HALF))
    assert not carry[1][1][0].mu["kernel"].is_fully_addressable
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, carry)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
