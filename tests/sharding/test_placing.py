"""State placement and communication under `jit`. The contract suite compares the numbers."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import gradxform as gx
from gradxform import testing
from tests.support import assert_close, needs_devices, problem

P = jax.P
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
SHAPES = {"bias": (64,), "kernel": (256, 64)}
SPECS = {"bias": P("y"), "kernel": P("x", "y")}
ADAMW = gx.adamw(0.01)
INT8 = gx.compress_state(gx.adam(0.01))
FACTORED = gx.adafactor(0.01, 2)


def on_grid(kind, specs=SPECS, shape=(2, 2)):
    mesh = jax.make_mesh(shape, ("x", "y"), (kind, kind))
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def first_step(shapes=SHAPES, dtype=np.float32):
    params, grads = problem(1, shapes, dtype=dtype)
    return params, {key: g[0] for key, g in grads.items()}


def stepper(tx):
    return testing.Subject(tx).step


def adding(tx):
    """A step that adds as Flax does, so that only the optimizer's own rounding noise counts."""

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return jax.tree.map(jnp.add, carry[0], updates), state

    return step


def collectives(compiled):
    pattern = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return re.findall(pattern, compiled.as_text())


@KINDS
def test_reduced_state_takes_the_matching_part_of_the_split(kind):
    params = jax.device_put(first_step()[0], on_grid(kind))
    factored, blocks = (gx.state_shardings(tx, params)[0] for tx in (FACTORED, INT8))
    assert (factored.v_row["kernel"].spec, factored.v_col["kernel"].spec) == (P("y"), P("x"))
    assert (factored.v["bias"].spec, factored.count.spec) == (P("y"), P())
    assert blocks.nu["kernel"].scales.spec == P("x", "y")
    for tx in (FACTORED, INT8):
        wanted = jax.tree.leaves(gx.state_shardings(tx, params))
        for x, sharding in zip(jax.tree.leaves(jax.jit(tx.init)(params)), wanted, strict=True):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)


def test_state_shardings_takes_shapes_and_refuses_what_it_cannot_place():
    params, shardings = first_step()[0], on_grid(AxisType.Auto)
    shapes = jax.eval_shape(lambda: params)
    assert gx.state_shardings(gx.adam(0.1), shapes, shardings)[0].mu == shardings
    with pytest.raises(ValueError, match="must be on one mesh"):
        gx.state_shardings(INT8, params)
    with pytest.raises(ValueError, match="`split_over` is 'data'"):
        gx.state_shardings(INT8, params, shardings, split_over="data")
    with pytest.raises(ValueError, match="`shardings` must have the parameters' structure"):
        gx.state_shardings(INT8, params, {"bias": shardings["bias"]})


@KINDS
@pytest.mark.parametrize("tx", [ADAMW, INT8], ids=["adamw", "int8"])
def test_elementwise_steps_compile_once_and_do_not_communicate(tx, kind, caplog):
    params, grads = first_step(dtype=jnp.bfloat16)
    want = params, tx.init(params)
    params, placed = jax.device_put((params, grads), (on_grid(kind),) * 2)
    step = jax.jit(adding(tx))
    carry = step((params, tx.init(params)), placed)
    with jax.log_compiles():
        last = step(step(carry, placed), placed)
    assert "Compiling" not in caplog.text
    assert collectives(step.lower(carry, placed).compile()) == []
    if tx is not INT8:  # Its blocks depend on the mesh.
        for _ in range(3):
            want = step(want, grads)
        assert_close(*(jax.tree.map(np.float32, each[0]) for each in (last, want)), 0)


@KINDS
def test_clipping_takes_one_all_reduce(kind):
    shapes = {**SHAPES, "other": (64, 32)}
    shardings = on_grid(kind, {"bias": P(), "kernel": P("x"), "other": P(None, "x")}, (4, 1))
    params, grads = jax.device_put(first_step(shapes), (shardings,) * 2)
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.01))
    compiled = jax.jit(stepper(tx)).lower((params, tx.init(params)), grads).compile()
    assert collectives(compiled) == ["all-reduce"]


@pytest.mark.parametrize(
    ("tx", "kind"),
    [(ADAMW, AxisType.Auto), (ADAMW, AxisType.Explicit), (FACTORED, AxisType.Explicit)],
    ids=["adamw-Auto", "adamw-Explicit", "adafactor"],
)
def test_state_split_over_data_beside_replicated_parameters(tx, kind):
    params, grads = first_step()
    want, whole = testing.Subject(tx).start(params), on_grid(kind, P())
    params, placed = jax.device_put((params, grads), whole)
    shardings = gx.state_shardings(tx, params, split_over=("x", "y"))
    carry = params, jax.jit(tx.init, out_shardings=shardings)(params)
    step = jax.jit(stepper(tx), out_shardings=(whole, shardings))
    for _ in range(2):
        carry, want = step(carry, placed), stepper(tx)(want, grads)
    assert_close(carry[0], want[0], 1e-3)
    for x in jax.tree.leaves(carry[1]):
        assert x.size <= 64 or x.addressable_shards[0].data.size == x.size // 4


@pytest.mark.parametrize(
    "tx",
    [FACTORED, gx.sm3(0.01), gx.novograd(0.01), INT8, gx.galore(0.01, 3), gx.scale_by_lbfgs(3)],
    ids=["adafactor", "sm3", "novograd", "int8", "galore", "lbfgs"],
)
def test_linen_metadata_stays_only_where_it_fits(tx):
    params, grads = first_step()
    tx, mesh = gx.chain(gx.zero_nans(), tx), on_grid(AxisType.Auto, P()).mesh
    boxed = [{k: nn.Partitioned(x, tuple(SPECS[k])) for k, x in t.items()} for t in (params, grads)]
    state = jax.eval_shape(tx.init, boxed[0])
    # Lowering refuses a sharding that does not fit its array, or a result of another structure.
    shardings = nn.get_sharding(state, mesh)
    jax.jit(lambda *x: tx.update(*x)[1], out_shardings=shardings).lower(boxed[1], state, boxed[0])
    for box in jax.tree.leaves(state, lambda node: isinstance(node, nn.Partitioned)):
        if isinstance(box, nn.Partitioned):
            assert {x.ndim for x in jax.tree.leaves(box)} == {len(box.names)}


@pytest.mark.parametrize("tx", [FACTORED, INT8], ids=["adafactor", "int8"])
def test_nnx_metadata_stays_only_where_it_fits(tx):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self, params):
            self.bias = nnx.Param(jnp.array(params["bias"]), out_sharding=("y",))
            self.kernel = nnx.Param(jnp.array(params["kernel"]), out_sharding=("x", "y"))

    params, grads = first_step()
    with jax.set_mesh(on_grid(AxisType.Auto, P()).mesh):
        model = Model(params)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx.jit(nnx.Optimizer.update)(optimizer, model, nnx.state(Model(grads)))
    assert model.kernel[...].sharding.spec == P("x", "y")
    assert_close(nnx.state(model), stepper(tx)((params, tx.init(params)), grads)[0], 1e-3)


@needs_devices
def test_the_check_finds_a_norm_of_one_shard_and_says_what_it_needs(monkeypatch):
    local = gx.stateless_with_tree_map(lambda g, p: g / jnp.sqrt(jnp.sum(g * g)))
    with pytest.raises(AssertionError, match="inside shard_map"):
        testing.check_sharding(testing.Subject(local))
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    with pytest.raises(RuntimeError, match="jax_num_cpu_devices"):
        testing.check_sharding(testing.Subject(local))
