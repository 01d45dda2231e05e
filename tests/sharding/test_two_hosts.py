"""A run on two processes goes on from its checkpoint on another mesh."""

import pathlib
import socket
import subprocess
import sys

import jax
import orbax.checkpoint as ocp

import gradxform as gx
from tests.sharding.two_hosts import HALF, TX, first_params, placed, train
from tests.support import assert_close


def run_two_processes(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, root = (
        [sys.executable, "-m", "tests.sharding.two_hosts", str(port)],
        pathlib.Path(__file__).parents[2],
    )
    logs = [folder.with_name(f"{k}.log") for k in range(2)]
    processes = []
    try:
        for k, log in enumerate(logs):
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen([*command, str(k), folder], cwd=root, stdout=file, stderr=file)
                )
        codes = [process.wait(180) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)


def test_a_restored_run_ends_where_an_uninterrupted_one_does(tmp_path):
    run_two_processes(tmp_path / "checkpoint")
    params = placed(first_params(), (4, 1))
    shardings = jax.tree.map(lambda x: x.sharding, params), gx.state_shardings(TX, params)
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        (params, jax.eval_shape(TX.init, params)),
        shardings,
    )
    with ocp.StandardCheckpointer() as checkpointer:
        carry = checkpointer.restore(tmp_path / "checkpoint", target)
    assert carry[1][1][0].nu["kernel"].addressable_shards[0].data.shape == (4, 8)
    want = train((first_params(), TX.init(first_params())), range(2 * HALF))
    assert_close(train(carry, range(HALF, 2 * HALF)), want)
