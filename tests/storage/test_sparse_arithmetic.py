"""Outside an optimizer, SparseRows count as their table, and nobody can compute with their ids."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform import projections, tree
from gradxform.microbatching import AccumulationType, micro_vmap
from gradxform.storage.sparse import densified, is_sparse
from tests.support import assert_close

SHAPE = (6, 2)
RNG = np.random.default_rng(0)


def sparse(*ids):
    values = RNG.normal(size=(*np.shape(ids), 2)).astype("f4")
    return gx.SparseRows(np.array(ids), values, SHAPE)


def table_of(rows):
    table, ids = np.zeros(SHAPE, "f4"), np.asarray(rows.ids)
    is_row = (ids >= 0) & (ids < 6)
    np.add.at(table, ids[is_row], np.asarray(rows.values)[is_row])
    return table


X, Y, LONG = sparse(1, 4, 1, -1), sparse(4, 9, 0, 2), sparse(0, 1, 2, 3, 4, 5, 5)
TABLE = RNG.normal(size=SHAPE).astype("f4")
KEY = jax.random.key(0)

# Each is called with three trees of rows and one of a table.
STAY_SPARSE = {
    "add": lambda x, y, z, t: tree.add(x, y, z),
    "sub": lambda x, y, z, t: tree.sub(x, z),
    "mul": lambda x, y, z, t: [tree.mul(x, y), tree.mul(t, x)],
    "div": lambda x, y, z, t: tree.div(x, t),
    "scale": lambda x, y, z, t: tree.add_scale(tree.scale(jnp.float32(2), x), -3, y),
    "complex": lambda x, y, z, t: tree.real(tree.scale(1j, tree.conj(tree.scale(1j, x)))),
    "clip": lambda x, y, z, t: tree.clip(x, -0.3, 0.4),
    "where": lambda x, y, z, t: [tree.where(c, x, o) for c in (True, False) for o in (y, z)],
    "cast": lambda x, y, z, t: tree.cast_like(tree.cast(y, "f2"), x),
    "zeros": lambda x, y, z, t: tree.zeros_like(x),
    "unwrap": lambda x, y, z, t: tree.unwrap_random_key_data(x),
    "bias": lambda x, y, z, t: gx.scale_gradient(tree.bias_correction(x, 0.9, 2), 3.0),
    "balls": lambda x, y, z, t: [
        projections.projection_l1_ball(x),
        projections.projection_l2_ball(x, 0.5),
        projections.projection_non_negative(x),
    ],
}
OTHERS = {
    "mixed": lambda x, y, z, t: [tree.add(t, x), tree.sub(x, t), tree.div(t, z)],
    "clip": lambda x, y, z, t: [tree.clip(x, 0.1), tree.where(TABLE > 0, x, y)],
    "filled": lambda x, y, z, t: [tree.ones_like(x), tree.batch_shape(x, (2,))],
    "random": lambda x, y, z, t: tree.random_like(KEY, x),
    "totals": lambda x, y, z, t: [tree.size(x), tree.sum(x), tree.dtype(x) == "f4"],
    "extremes": lambda x, y, z, t: [tree.min(tree.mul(z, z)), tree.min(tree.mul(x, x))],
    "norms": lambda x, y, z, t: [tree.norm(x, order) for order in (1, 2, "inf")],
    "safe": lambda x, y, z, t: [gx.safe_norm(x[0], 0, 1), gx.safe_root_mean_squares(x[0], 0)],
    "vdot": lambda x, y, z, t: [tree.vdot(x, y), tree.vdot(t, x), tree.allclose(x, densified(x))],
    "moments": lambda x, y, z, t: tree.update_moment_per_elem_norm(x, t, 0.9, 2),
    "lookup": lambda x, y, z, t: tree.get(x, "values", 0),
    "projections": lambda x, y, z, t: [
        projections.projection_box(x, 0.1, 0.5),
        projections.projection_simplex(x),
        projections.projection_l2_sphere(x),
        projections.projection_hyperplane(x, y, 1.0),
    ],
}


@pytest.mark.parametrize("cases", [STAY_SPARSE, OTHERS], ids=["sparse", "others"])
def test_tree_functions_give_what_they_give_for_the_table(cases):
    def run(*trees):
        return {name: case(*trees) for name, case in cases.items()}

    @jax.jit
    def run_on_rows(*trees):
        results = run(*trees)
        assert cases is OTHERS or all(map(is_sparse, jax.tree.leaves(results, is_sparse)))
        return densified(results)

    got = run_on_rows([X], [Y], [LONG], [TABLE])
    want = jax.jit(run)(*([table_of(rows)] for rows in (X, Y, LONG)), [TABLE])
    for name in cases:
        assert_close(got[name], want[name])


def each(function):
    return lambda rows: jax.tree.map(function, rows)


def across(collective):
    return lambda rows: jax.vmap(lambda x: collective(x, "i"), axis_name="i")(rows)


def across_devices(collective):
    def run(rows):
        mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": jax.P("i"), "out_specs": jax.P()}
        return jax.shard_map(lambda x: collective(x, "i"), mesh=mesh, **specs)(rows)

    return run


MISTAKES = {
    "times": each(lambda g: 2 * g),
    "over": each(lambda g: g / 2),
    "negative": each(lambda g: -g),
    "astype": each(lambda g: g.astype(jnp.bfloat16)),
    "mean": each(lambda g: g.mean(0)),
    "clip": each(lambda g: jnp.clip(g, -1, 1)),
    "sum": lambda rows: jax.tree.map(jnp.add, rows, Y),
    "psum": across(jax.lax.psum),
    "psum on devices": across_devices(jax.lax.psum),
    "pmean on devices": across_devices(jax.lax.pmean),
    "optax norm": jax.jit(optax.tree.norm),
    "optax sum": optax.tree.sum,
    "optax cast": lambda rows: optax.tree.cast(rows, jnp.bfloat16),
    "optax scale": lambda rows: optax.scale(2).update(rows, ())[0],
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_arithmetic_on_the_ids_is_refused(name, staged):
    with pytest.raises((TypeError, ValueError)):
        staged(MISTAKES[name])(X)


def test_a_function_of_one_array_asks_for_the_table():
    with pytest.raises(TypeError, match="to_dense"):
        gx.orthogonalize(X)


def test_rows_travel_unharmed():
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), X, Y)
    axes = gx.SparseRows(0, 0, SHAPE)
    for rows in (
        pickle.loads(pickle.dumps(X)),
        copy.deepcopy(X),
        jax.device_put(jax.device_get(X)),
        jax.lax.cond(True, lambda: X, lambda: Y),
        jax.lax.scan(lambda _, rows: (rows, None), Y, stacked, reverse=True)[0],
        jax.tree.map(lambda x: x[0], jax.vmap(lambda rows: rows, (axes,))(stacked)),
    ):
        assert rows.ids.tolist() == [1, 4, 1, -1]
        np.testing.assert_array_equal(rows.values, X.values)
    abstract = jax.eval_shape(lambda: X)
    assert abstract.ids.dtype == np.int32
    made = gx.SparseRows(jax.ShapeDtypeStruct((4,), np.int32), abstract.values, SHAPE)
    assert jax.tree.leaves(made)[0].dtype == jax.tree.leaves(X)[0].dtype


def test_summed_rows_that_others_rearrange_are_still_right():
    rows = X.summed()
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)
    assert_close(gx.global_norm(twice), 2 * np.linalg.norm(table_of(X)))
    tx = gx.adamw(0.1, weight_decay=0.5)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, rows), tx.init(TABLE), TABLE)
    np.testing.assert_array_equal(gx.apply_updates(TABLE, updates), TABLE)


def test_devices_can_gather_their_rows():
    gathered = across_devices(
        lambda x, axis: jax.lax.all_gather(x, axis, tiled=True, to="invarying")
    )
    assert_close(jax.jit(gathered)(X).to_dense(), table_of(X))


def test_nnx_steps_with_rows():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Embed(*SHAPE, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, gx.sgd(1.0), wrt=nnx.Param), model.embedding[...]
    grads = jax.tree.map(lambda _: X, nnx.state(model))
    nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))(model, optimizer, grads)
    assert_close(model.embedding[...], before - table_of(X))


def loss(params, ids):
    return jnp.sum(jnp.sin(params["table"][ids] @ params["head"]))


PARAMS, IDS = {"table": TABLE, "head": TABLE[0]}, RNG.integers(5, size=(6, 3))


def sparse_grad(ids):
    return gx.sparse_value_and_grad(loss, {"table": True, "head": False})(PARAMS, ids)[1]


def assert_same_as_dense(function):
    got = jax.jit(lambda: function(sparse_grad))()
    assert any(map(is_sparse, jax.tree.leaves(got, is_sparse)))
    want = jax.jit(lambda: function(lambda ids: jax.grad(loss)(jax.device_put(PARAMS), ids)))()
    assert_close(jax.jit(densified)(got), want)


@pytest.mark.parametrize("real", [None, 2])
def test_microbatches_of_rows_are_summed_and_averaged(real):
    kinds = AccumulationType.SUM, AccumulationType.MEAN, AccumulationType.RUNNING_MEAN
    options = {"microbatch_size": 2, "accumulator": kinds, "num_real_microbatches": real}
    assert_same_as_dense(
        lambda grad: [
            gx.microbatch(lambda ids: (grad(ids),) * 3, 0, **options)(IDS),
            micro_vmap(lambda ids: (grad(ids),) * 3, **options)(IDS),
        ]
    )


def test_each_examples_rows_are_clipped_as_its_table_is():
    def clipped(grad):
        grads = micro_vmap(grad, microbatch_size=2)(IDS)
        return [
            gx.per_example_layer_norm_clip(grads, 1.0, uniform=False),
            gx.microbatch(lambda g: gx.per_example_global_norm_clip(g, 1.0), 0, 3)(grads),
        ]

    assert_same_as_dense(clipped)


@pytest.mark.parametrize("per_shard", [False, True])
def test_microbatches_of_rows_on_a_mesh(per_shard):
    rows_of = gx.microbatch(lambda ids, values: gx.SparseRows(ids, values, SHAPE), (0, 1), 2)
    run = jax.shard_map(rows_of, out_specs=jax.P("i")) if per_shard else rows_of
    rows = sparse(0, 1, 2, 2, -1, 4, 5, 0)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        got = jax.jit(run)(*jax.device_put((np.asarray(rows.ids), rows.values), jax.P("i")))
        assert_close(table_of(got), table_of(rows))
