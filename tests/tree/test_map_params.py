"""`map_params` on state that is compressed, or holds what only rounding needs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import needs_devices

PARAMS = {"bias": np.ones(4, np.float32), "kernel": np.ones((64, 96), jnp.bfloat16)}
INT8 = gx.compress_state(gx.sgd(0.1, 0.9))


def test_it_sees_the_values_of_int8_state():
    state = INT8.update(PARAMS, INT8.init(PARAMS), PARAMS)[1]
    mapped = gx.tree.map_params(INT8, jnp.multiply, state, {"bias": 3.0, "kernel": -0.5})
    assert jax.tree.structure(mapped) == jax.tree.structure(state)
    trace = gx.convert_state(mapped, gx.sgd(0.1, 0.9), PARAMS)[0].trace
    assert (trace["bias"] == 3).all() and (trace["kernel"] == -0.5).all()


@pytest.mark.parametrize(
    "tx",
    [
        INT8,
        gx.MultiSteps(gx.compress_state(gx.rmsprop(gx.constant_schedule(0.1))), 2),
        gx.compress_state(gx.prodigy()),
        gx.schedule_free_adamw(0.1),
        gx.compensate_rounding(gx.adam(0.1)),
    ],
)
def test_it_maps_a_state_to_specs(tx):
    state, specs = jax.eval_shape(tx.init, PARAMS), {"bias": jax.P("y"), "kernel": jax.P("x")}
    got = gx.tree.map_params(
        tx, lambda _, x: x, state, specs, transform_non_params=lambda _: jax.P()
    )
    assert jax.tree.structure(got) == jax.tree.structure(state)
    for spec, leaf in zip(jax.tree.leaves(got), jax.tree.leaves(state), strict=True):
        assert tuple(spec)[:1] == [(), ("y",), ("x",)][leaf.ndim]


@needs_devices
def test_scales_are_split_only_where_they_can_be():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    params, tx = nn.Partitioned(PARAMS["kernel"], ("x", "y")), gx.compress_state(gx.trace(0.9))
    sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
    state = tx.init(params)
    got = gx.tree.map_params(tx, lambda _, x: x, state, params.replace(value=sharding))
    assert (got.trace.codes.value, got.trace.scales.value.spec[0]) == (sharding, "x")
    jax.device_put(state.trace, got.trace)  # Three scales a row cannot be split in two.
