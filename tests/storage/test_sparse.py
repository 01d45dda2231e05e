"""SparseRows: a step changes the listed rows as a dense step would, and nothing else."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradxform as gx
from gradxform.base.checks import Refusal
from gradxform.testing import Subject
from gradxform.wrappers.compensation import compensate_rounding
from tests.examples import NAMES, subject_of
from tests.support import assert_close

pytestmark = pytest.mark.sampled

BF16 = jnp.bfloat16
SHAPE = (8, 4)
# Repeats and padding. Row 3 is never listed, nor is row 7, which -1 and 99 might be taken for.
IDS = np.array([[0, 2, 2, -1, 5], [2, 99, 4, 4, 4], [6, 0, 8, -8, 1], [0, 2, 5, 5, 1]], np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def densified(ids, values, shape=SHAPE):
    table = np.zeros(shape)
    for row, value in zip(ids.ravel(), values.reshape(ids.size, *shape[1:]), strict=True):
        if 0 <= row < shape[0]:
            table[row] += value
    return table


PARAMS = {"bias": normal(4), "kernel": normal(*SHAPE)}
VALUES = normal(*IDS.shape, 4, seed=1)
SPARSE = {"bias": normal(4, 4, seed=2), "kernel": gx.SparseRows(IDS, VALUES, SHAPE)}
DENSE = {**SPARSE, "kernel": np.array(list(map(densified, IDS, VALUES)), "f4")}
TOUCHED = DENSE["kernel"] != 0


def lazily(subject):
    """Dense steps, after each of which the rows that were not listed are put back."""

    def step(old, inputs):
        def restore(new, old):
            if new.shape != SHAPE:
                return new
            space, device = jax.typeof(new).memory_space, jax.memory.Space.Device
            return jax.device_put(jnp.where(inputs[1], *jax.device_put((new, old), device)), space)

        return jax.tree.map(restore, subject.step(old, inputs[0]), old), None

    return jax.lax.scan(step, subject.start(PARAMS), (DENSE, TOUCHED))[0]


def assert_is_lazy(subject, grads=SPARSE):
    assert_close(*jax.jit(lambda: (subject.run(PARAMS, grads), lazily(subject)))())


@pytest.fixture(scope="module")
def summed():
    """The same gradients, which then compile in half the time."""
    return {**SPARSE, "kernel": jax.jit(jax.vmap(gx.SparseRows.summed))(SPARSE["kernel"])}


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


ACCEPTED = """
    acprop adabelief adadelta adagrad adam adam_atan2 adamax adamaxw adamw adan ademamix adopt
    amsgrad cocob lion mars momentum nadam nadamw optimistic_adam optimistic_gradient_descent radam
    rmsprop rprop sgd sign_sgd signum simplified_ademamix yogi add_cautious_weight_decay
    add_decayed_weights apply_if_finite clip clip_by_global_norm inject_hyperparams named_chain
"""


@pytest.mark.parametrize("name", NAMES)
def test_each_transformation_is_lazy_or_refuses_by_name(name, summed):
    # MARS clips a difference of gradients, which in a dense step has other rows too.
    subject = Subject(gx.mars(0.01, max_norm=1e3)) if name == "mars" else subject_of(name)
    try:
        carry = jax.eval_shape(subject.start, PARAMS)
        jax.eval_shape(subject.step, carry, first(summed))
    except Refusal as refusal:
        assert name not in ACCEPTED.split()
        assert subject.tx.update.name in refusal.where
        assert "SparseRows" in refusal.reason
    else:
        # The first run inside their optimizers, and the second is lazy over a whole window. The
        # third averages weights, whether or not they have moved.
        if not name.startswith(("scale_by_", "MultiSteps", "average_params")):
            assert_is_lazy(subject, summed)


@pytest.mark.parametrize("mean", [True, False])
def test_multi_steps_takes_the_step_of_the_summed_rows(mean):
    tx = gx.adamw(0.1, weight_decay=0.3)
    windows = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), SPARSE)
    windows["bias"] = windows["bias"].sum(1)
    got = Subject(gx.MultiSteps(tx, 2, mean)).run(PARAMS, SPARSE)
    want = Subject(gx.chain(gx.scale(0.5 if mean else 1.0), tx)).run(PARAMS, windows)
    assert_close((got[0], got[1].inner_opt_state), want)


class Peak(NamedTuple):
    peak: jax.Array


def own_rule(g, peak, *, param):
    peak = jnp.maximum(0.9 * peak, jnp.abs(g))
    return -0.1 * (g / peak + jnp.tanh(param)), peak


@pytest.mark.parametrize(
    "tx",
    [
        gx.chain(gx.lift(own_rule, Peak, peak=gx.Slot(0.5))),
        gx.chain(gx.clip_by_global_norm(0.5), gx.adamw(0.1, weight_decay=0.3)),
        gx.adamw(0.1, weight_decay=0.3, mask={"bias": False, "kernel": True}),
        gx.chain(gx.masked(gx.clip(0.1), {"bias": True, "kernel": False}), gx.sgd(0.1, 0.9)),
        gx.partition({"a": gx.adam(0.1), "b": gx.lamb(0.1)}, {"bias": "b", "kernel": "a"}),
    ],
)
def test_compositions_are_lazy(tx):
    assert_is_lazy(Subject(tx))


@pytest.mark.parametrize("tx", [gx.sgd(0.1), gx.adagrad(0.1)])
def test_sgd_and_adagrad_equal_their_dense_results(tx):
    assert_close(Subject(tx).run(PARAMS, SPARSE), Subject(tx).run(PARAMS, DENSE), 1e-6)


def test_adamw_follows_a_float64_reference():
    p, m, v = PARAMS["kernel"].astype(float), np.zeros(SHAPE), np.zeros(SHAPE)
    for t, (g, rows) in enumerate(zip(DENSE["kernel"].astype(float), TOUCHED, strict=True), 1):
        m[rows] = 0.9 * m[rows] + 0.1 * g[rows]
        v[rows] = 0.999 * v[rows] + 0.001 * g[rows] ** 2
        step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        p[rows] -= 0.1 * (step + 0.3 * p)[rows]
    params, state = Subject(gx.adamw(0.1, weight_decay=0.3)).run(PARAMS, SPARSE)
    assert_close([params["kernel"], state[0].mu["kernel"], state[0].nu["kernel"]], [p, m, v], 1e-5)
    np.testing.assert_array_equal(params["kernel"][3::4], PARAMS["kernel"][3::4])


def test_adam_matches_sparse_adam():
    torch = pytest.importorskip("torch")
    table = torch.tensor(PARAMS["kernel"], requires_grad=True)
    # SparseAdam adds its epsilon before the bias correction, so make that negligible.
    optimizer = torch.optim.SparseAdam([table], 0.1, eps=1e-12)
    for ids, values in zip(IDS, VALUES, strict=True):
        valid = (ids >= 0) & (ids < SHAPE[0])
        optimizer.zero_grad()
        rows = torch.nn.functional.embedding(torch.tensor(ids[valid]).long(), table, sparse=True)
        rows.backward(torch.tensor(values[valid]))
        optimizer.step()
    params, state = Subject(gx.adam(0.1, eps=1e-12)).run(PARAMS, SPARSE)
    theirs = table.detach(), optimizer.state[table]["exp_avg"], optimizer.state[table]["exp_avg_sq"]
    ours = params["kernel"], state[0].mu["kernel"], state[0].nu["kernel"]
    assert_close(ours, [x.numpy() for x in theirs], 1e-5)


@pytest.mark.parametrize(
    ("ids", "shape"),
    [
        (IDS, SHAPE),
        (IDS, (8,)),
        (IDS[0], (8, 2, 3)),
        (np.array(2), SHAPE),
        (np.zeros(0, int), SHAPE),
        (np.array([-1, 8]), SHAPE),
        (np.array([2**32 + 1, 1 - 2**32, 5]), SHAPE),
        (np.array([2**64 - 1, 5], np.uint64), SHAPE),
        (np.array([2**32 - 1, 5], np.uint32), SHAPE),
        (np.array([-1, 127, 127], np.int8), (300, 2)),
    ],
)
def test_any_ids_reach_their_own_rows_only(ids, shape):
    values, table = normal(*ids.shape, *shape[1:]), normal(*shape, seed=1)
    values[(ids < 0) | (ids >= shape[0])] = np.nan
    rows, want = gx.SparseRows(ids, values, shape), densified(ids, values, shape)

    @jax.jit
    def results(rows):
        stepped, _ = Subject(gx.adagrad(1.0)).step((table, gx.adagrad(1.0).init(table)), rows)
        return [rows.to_dense(), gx.global_norm(rows), stepped, (rows + rows) + table]

    assert_close(
        results(rows), [want, np.linalg.norm(want), table - np.sign(want), table + 2 * want]
    )


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_eager_steps_equal_those_under_vmap(dtype):
    subject, params = Subject(gx.adam(0.1)), jax.tree.map(lambda x: x.astype(dtype), PARAMS)
    start = subject.start(params)
    batch = jax.jit(jax.vmap(functools.partial(subject.step, start)))(SPARSE)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        alone = subject.step(start, first(SPARSE))
    assert_close(*jax.tree.map(lambda x: np.asarray(x, float), (first(batch), alone)))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_derivatives_pass_through_a_step(dtype):
    def total(values):
        tx, table = gx.sgd(0.5), PARAMS["kernel"].astype(dtype)
        rows = gx.SparseRows(IDS[0], values, SHAPE)
        return Subject(tx).step((table, tx.init(table)), rows)[0].astype("f4").sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(VALUES[0])[:, 0], -0.5 * (IDS[0] >= 0))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_table_sharded_by_rows_stays_so(kind, dtype):
    subject, table = Subject(gx.adam(0.1)), PARAMS["kernel"].astype(dtype)
    step = jax.jit(lambda table: subject.step(subject.start(table), first(SPARSE)["kernel"]))
    want = step(table)[0]
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
        table = jax.device_put(table, jax.sharding.PartitionSpec("rows"))
        got, state = step(table)
    assert got.sharding.is_equivalent_to(table.sharding, 2)
    assert state[0].mu.sharding.is_equivalent_to(table.sharding, 2)
    assert_close(np.asarray(got, float), np.asarray(want, float))


def test_a_bad_step_is_skipped():
    subject = Subject(gx.apply_if_finite(gx.adam(0.1), 3))
    before = subject.step(subject.start(PARAMS), first(SPARSE))
    bad = {**first(SPARSE), "kernel": gx.SparseRows(IDS[1], np.inf * VALUES[1], SHAPE)}
    params, state = subject.step(before, bad)
    assert state.notfinite_count == 1
    assert_close((params, state.inner_state), (before[0], before[1].inner_state), 0)


@pytest.mark.parametrize(
    ("tx", "apply"),
    [
        (gx.adam(1e-3), gx.apply_updates),
        (gx.adam(1e-3), optax.apply_updates),
        (compensate_rounding(gx.adam(1e-3), BF16), optax.apply_updates),
    ],
)
def test_bfloat16_tables_lose_no_updates(tx, apply):
    table = jnp.ones((64, 64), BF16)
    rows = gx.SparseRows(np.array([3, 9, 3, -1]), jnp.ones((4, 64), BF16), table.shape)

    def step(_, carry):
        updates, state = tx.update(rows, carry[1], carry[0])
        return apply(carry[0], updates), state

    table, _ = jax.lax.fori_loop(0, 500, step, (table, tx.init(table)))
    table = np.asarray(table, float)
    np.testing.assert_allclose(table[[3, 9]].mean(1), 0.5, atol=0.01)
    np.testing.assert_array_equal(np.delete(table, [3, 9], 0), 1)


@pytest.mark.parametrize("dtype", [BF16, jnp.int8])
def test_compressed_rows_are_rounded_as_in_a_dense_step(dtype):
    subject, table = Subject(gx.compress_state(gx.adam(0.1), dtype)), normal(64, 64)
    ids, values = np.tile([3, 9, 3, -1], (20, 1)), normal(20, 4, 64)
    dense = np.array(
        [densified(*pair, table.shape) for pair in zip(ids, values, strict=True)], "f4"
    )
    got, state = subject.run(table, gx.SparseRows(ids, values, table.shape))
    assert jax.tree.leaves(state[0].mu)[0].dtype == dtype
    assert_close(got, subject.run(table, dense)[0])


def test_flax_train_state_adds_sparse_updates():
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=gx.sgd(0.1))
    params = jax.jit(state.apply_gradients)(grads=first(SPARSE)).params
    assert_close(params["kernel"], PARAMS["kernel"] - 0.1 * DENSE["kernel"][0])


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (gx.apply_if_finite(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw()), 3), np.float32),
        (gx.adan(0.1), np.float32),
        (gx.compress_state(gx.adamw(), BF16), BF16),
        (gx.compress_state(gx.adamw(), jnp.int8), np.float16),
    ],
)
def test_a_donated_step_copies_no_table(tx, dtype):
    table, subject = jax.ShapeDtypeStruct((100_000, 32), dtype), Subject(tx)
    rows = gx.SparseRows(IDS[0], np.ones((5, 32), dtype), table.shape)
    step = jax.jit(subject.step, donate_argnums=0).lower(jax.eval_shape(subject.start, table), rows)
    memory = step.compile().memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.temp_size_in_bytes + fresh < 100_000


@pytest.mark.parametrize(
    ("tx", "rows", "message"),
    [
        (gx.adam(), gx.SparseRows(IDS[0] / 2, VALUES[0], SHAPE), "integer ids"),
        (gx.adam(), gx.SparseRows(IDS[0], VALUES[0, :3], SHAPE), r"values of shape \(5, 4\)"),
        (gx.adam(), gx.SparseRows(IDS[0], VALUES[0], (9, 4)), r"the shape is \(9, 4\)"),
        (gx.chain(optax.adam(0.1)), first(SPARSE)["kernel"], "cannot take SparseRows"),
        (gx.chain(gx.lift(lambda g: g / len(g))), first(SPARSE)["kernel"], "cannot take"),
        (gx.chain(gx.lift(lambda g: g - g.mean(0))), first(SPARSE)["kernel"], "cannot take"),
    ],
)
def test_refusals_name_the_leaf(tx, rows, message):
    with pytest.raises(ValueError, match=rf"\['kernel'\].*{message}"):
        tx.update({**first(SPARSE), "kernel": rows}, tx.init(PARAMS), PARAMS)
