"""`sparse_value_and_grad` gives the gradient that `jax.grad` gives, for unchanged models."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import gradxform as gx
from gradxform.jaxpr import without_rewrites
from gradxform.sparse_grad import sparse_value_and_grad
from gradxform.storage.sparse import is_sparse
from tests.support import assert_close

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
PARAMS = {"table": RNG.normal(size=(9, 4)).astype("f4"), "w": RNG.normal(size=4).astype("f4")}
TABLES = {"table": True, "w": False}
IDS = np.array([[1, 3, 3], [0, -1, 20]], np.int32)


def dense(grads):
    return jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, grads, is_leaf=is_sparse)


def loss_of(look_up):
    return lambda params, ids: jnp.sin(look_up(params["table"], ids) * params["w"]).sum()


def assert_same_gradient(loss, tables, params, *args):
    def both(params, *args):
        value, grads = sparse_value_and_grad(loss, tables)(params, *args)
        assert any(map(is_sparse, jax.tree.leaves(grads, is_sparse)))
        return (value, dense(grads)), jax.value_and_grad(loss)(params, *args)

    assert_close(*jax.jit(both)(params, *args), 1e-5)


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take": lambda t, i: jnp.take(t, i, axis=0, fill_value=0),
    "clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "one row": lambda t, i: t[i[1, 2]],
    "slices": lambda t, i: t[1:7:2] * t[4] + t[:3],
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]), 1, 1)(i),
    "twice": lambda t, i: t[i] * t[i[0] + 1],
    "jit and cast": lambda t, i: jax.jit(lambda t: t.astype("f2"))(t)[i[0, :2]].astype("f4"),
    "ids from rows": lambda t, i: t[t[i].argmax(-1)],
    "stopped": lambda t, i: t[i] * jax.lax.stop_gradient(t).mean(),
    "unused": lambda t, i: 1.0,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name):
    assert_same_gradient(loss_of(LOOKUPS[name]), TABLES, PARAMS, IDS)


def test_a_vector_is_a_table_too():
    assert_same_gradient(
        lambda p, i: jnp.sin(p["table"][i] + p["w"][i, None]).sum(), True, PARAMS, IDS % 4
    )


def test_linen():
    model = nn.Sequential([nn.Embed(21, 4), nn.relu, nn.Dense(2)])
    tables = {"params": {"layers_0": True, "layers_2": False}}
    params = jax.jit(model.init)(KEY, IDS)
    assert_same_gradient(lambda p, i: jnp.sin(model.apply(p, i)).sum(), tables, params, IDS)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Embed(21, 4, rngs=nnx.Rngs(0), embedding_init=nnx.initializers.ones)
    optimizer = nnx.Optimizer(model, gx.sgd(1.0), wrt=nnx.Param)
    graph, params = nnx.split(model)
    _, grads = sparse_value_and_grad(lambda p: nnx.merge(graph, p)(IDS).sum(), True)(params)
    optimizer.update(model, grads)
    want = 1 - np.bincount(IDS.ravel() % 21)
    np.testing.assert_array_equal(model.embedding[...][:, 0], want)


def test_equinox():
    model = (eqx.nn.Embedding(weight=jnp.asarray(PARAMS["table"])), eqx.nn.Lambda(jnp.sin))

    def loss(model):
        return model[1](jax.vmap(model[0])(IDS.ravel())).sum()

    @eqx.filter_jit
    def both(model):
        _, grads = sparse_value_and_grad(loss, (True, False))(model)
        return gx.apply_updates(model, grads), eqx.apply_updates(
            model, eqx.filter_grad(loss)(model)
        )

    assert_close(*eqx.filter(both(model), eqx.is_array))


def test_aux_keywords_and_integer_leaves():
    def loss(params, *, power):
        return (params["table"][params["ids"]] ** power).sum(), {"table": params["table"]}

    params = {"table": jnp.ones((9, 2), jnp.bfloat16), "ids": IDS[0]}
    (value, aux), grads = sparse_value_and_grad(loss, True, has_aux=True)(params, power=2)
    assert (value, aux["table"].shape, grads["ids"]) == (6, (9, 2), None)
    assert grads["table"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(grads["table"].to_dense()[:4, 0].astype(float), [0, 2, 0, 4])


def test_under_vmap_and_shard_map_each_part_gets_its_own_rows():
    loss = loss_of(LOOKUPS["index"])

    def rows(params, ids):
        return sparse_value_and_grad(loss, TABLES)(params, ids)[1]["table"]

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(rows, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    for spread in (jax.vmap(rows, (None, 0)), sharded):
        got = jax.jit(lambda p, i, f=spread: f(p, i).to_dense())(PARAMS, IDS)
        assert_close(got, jax.jit(jax.grad(loss))(PARAMS, IDS)["table"])


def test_a_training_step_makes_no_dense_gradient():
    model, tx = nn.Embed(100_000, 32, dtype=jnp.bfloat16), gx.adamw()

    def step(params, state, ids):
        _, grads = sparse_value_and_grad(lambda p: (model.apply(p, ids) ** 2).sum(), True)(params)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state

    params = jax.eval_shape(model.init, KEY, IDS)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), IDS
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100_000


def training_step(tx):
    def step(table, state, ids):
        value, grads = sparse_value_and_grad(lambda t: (t[ids].astype("f4") ** 2).sum(), True)(
            table
        )
        updates, state = tx.update(grads, state, table)
        return gx.apply_updates(table, updates), state, value

    return step


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("tx", [gx.sgd(0.1), gx.compress_state(gx.adamw(), jnp.bfloat16)])
def test_no_kernel_of_a_step_passes_over_a_bfloat16_table(tx):
    table = jax.ShapeDtypeStruct((400_000, 32), jnp.bfloat16)
    step = jax.jit(training_step(tx), donate_argnums=(0, 1))
    program = step.lower(table, jax.eval_shape(tx.init, table), IDS).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100_000
    # A kernel that ends on any other operation writes all of its result, even if in place.
    last = re.findall(r"ROOT \S+ = \w+\[400000,32\]\S* ([\w-]+)\(", program.as_text())
    assert set(last) <= {"scatter", "custom-call"}


def test_a_large_bfloat16_table_gets_the_numbers_of_a_plain_scatter():
    table, tx = jnp.asarray(RNG.normal(size=(8192, 32)), jnp.bfloat16), gx.sgd(0.1)
    before, state = np.array(table), tx.init(table)

    def trained(table):
        return training_step(tx)(table, state, IDS)[0]

    with without_rewrites():
        want = jax.jit(trained)(table)
    assert np.flatnonzero((want != table).any(1)).tolist() == [0, 1, 3, 20, 8191]
    np.testing.assert_array_equal(jax.jit(trained)(table), want)
    np.testing.assert_array_equal(table, before)  # It was not donated.
    np.testing.assert_array_equal(jax.jit(jax.vmap(trained))(table[None])[0], want)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), P("x"))
    np.testing.assert_array_equal(jax.jit(trained, in_shardings=rows)(before), want)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda t, i: (t[i] @ t.T).sum(), "transpose"),
        (lambda t, i: t[i, :2].sum(), "gather"),
        (lambda t, i: jnp.take(t, i, axis=1).sum(), "gather"),
        (lambda t, i: t[:, :2].sum(), "slice"),
        (lambda t, i: jax.lax.map(lambda k: t[k], i), "scan"),
    ],
)
def test_other_uses_of_a_table_are_refused(use, name):
    with pytest.raises(ValueError, match=rf"sparse_value_and_grad: .*\['table'\]` .* `{name}`"):
        jax.eval_shape(sparse_value_and_grad(loss_of(use), TABLES), PARAMS, IDS)
