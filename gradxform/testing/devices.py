"""The check that a transformation gives the same on many devices as on one."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

from gradxform.base.checks import Refusal
from gradxform.base.types import Tree
from gradxform.sharding.placing import state_shardings
from gradxform.sharding.sharded import sharded
from gradxform.testing.subject import Subject, sample

_STEPS = 4
_SPECS = {"bias": jax.P("y"), "kernel": jax.P("x", "y")}


def missing_devices() -> str | None:
    """What to do, if there are too few devices for `check_sharding`."""
    if jax.device_count() >= 4:
        return None
    return (
        f"check_sharding needs four devices, but JAX has {jax.device_count()}. Before any other "
        'use of JAX, call `jax.config.update("jax_num_cpu_devices", 4)`, and run on the CPU.'
    )


def _mesh(kind: Any) -> Any:
    if reason := missing_devices():
        raise RuntimeError(reason)
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices()[:4])


def _placed(tree: Tree, mesh: Any) -> Tree:
    return jax.device_put(tree, {k: jax.NamedSharding(mesh, spec) for k, spec in _SPECS.items()})


def _assert_same(got: Tree, want: Tree, where: str) -> None:
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        message = f"{where}, params{jax.tree_util.keystr(path)} is not what one device gives"
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5, err_msg=message)


def _assert_split(tree: Tree, shardings: Tree, what: str) -> None:
    for (path, x), sharding in zip(
        jax.tree.leaves_with_path(tree), jax.tree.leaves(shardings), strict=True
    ):
        leaf = f"{what}{jax.tree_util.keystr(path)}"
        assert x.sharding.is_equivalent_to(sharding, x.ndim), (
            f"{leaf} has {x.sharding}, not {sharding.spec}"
        )
        assert x.shape != (8, 4) or not x.is_fully_replicated, f"{leaf} is whole on every device"


def _on_axes(subject: Subject, mesh: Any, grads: list[Tree]) -> Tree:
    """The last parameters. Their shardings and the state's must last, or `jit` compiles again."""
    where = f"on {mesh.axis_types[0].name} axes,"
    params = subject.wrap_params(_placed(sample(0), mesh))
    shardings = jax.tree.map(lambda x: x.sharding, params), state_shardings(subject.tx, params)
    carry, step = (params, subject.tx.init(params)), jax.jit(subject.step)
    _assert_split(carry[1], shardings[1], f"{where} the first state")
    for g in grads:
        carry = step(carry, _placed(g, mesh))
        _assert_split(carry, shardings, f"{where} after a step, (params, state)")
    return carry[0]


def _in_shard_map(subject: Subject, mesh: Any, grads: list[Tree]) -> Tree:
    """The last parameters, with `init` called inside too."""
    stacked = {k: jax.P(None, *spec) for k, spec in _SPECS.items()}
    specs = jax.tree.map(lambda x: x.sharding.spec, subject.wrap_params(_placed(sample(0), mesh)))
    run = jax.shard_map(
        lambda *args: subject.run(*args)[0], mesh=mesh, in_specs=(_SPECS, stacked), out_specs=specs
    )
    return jax.jit(run)(sample(0), jax.tree.map(lambda *xs: np.stack(xs), *grads))


def check_sharding(subject: Subject) -> None:
    """On Auto and Explicit axes, and inside `shard_map`, it gives the result of one device.

    State is born split as `state_shardings` says, and stays so. Inside `shard_map` it may ask for
    `sharded`, which in turn may refuse to call a function such as `value_fn`.
    """
    meshes = [_mesh(kind) for kind in (AxisType.Auto, AxisType.Explicit)]
    grads = [sample(1 + step) for step in range(_STEPS)]
    want = functools.reduce(subject.step, grads, subject.start(sample(0)))[0]
    for mesh in meshes:
        _assert_same(_on_axes(subject, mesh, grads), want, f"on {mesh.axis_types[0].name} axes")
    wrapped = dataclasses.replace(subject, tx=sharded(subject.tx, _SPECS))
    for each, way_out in ((subject, "`sharded(tx, specs)`"), (wrapped, "outside `shard_map`")):
        try:
            got = _in_shard_map(each, meshes[0], grads)
        except Refusal as refusal:
            assert way_out in str(refusal), f"inside shard_map, {refusal}"
        else:
            return _assert_same(got, want, f"inside shard_map, with {each.tx}")
