"""Transformations as values, and chains with foreign members."""

import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close

P = {"w": np.ones(3, "f4")}


def first(tx, grads=P, params=P, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


def test_equality_follows_the_arguments():
    assert gx.adam(1e-3) == gx.adam(learning_rate=np.float64(1e-3), b1=0.9)
    assert len({gx.adam(1e-3), gx.adam(), gx.adam(2e-3), gx.adamw(1e-3)}) == 3
    assert gx.adam(1e-3) != gx.adam(1e-3, nesterov=True)
    assert gx.sgd(gx.linear_schedule(1.0, 0.0, 9)) != gx.sgd(gx.linear_schedule(1.0, 0.1, 9))


def test_repr_is_the_call():
    text = (
        "chain(clip_by_global_norm(max_norm=1.0), adam(learning_rate=constant_schedule(value=0.1)))"
    )
    assert repr(eval(text, vars(gx))) == text


def test_halves_and_schedules_pickle_on_their_own():
    tx = gx.adam(gx.linear_schedule(1.0, 0.0, 9))
    assert pickle.loads(pickle.dumps(tx.update)) == tx.update
    assert copy.deepcopy(tx) == tx


def test_as_a_jit_argument_a_new_rate_needs_no_new_trace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(tx):
        return first(tx)

    for rate in (0.1, 0.2):
        assert_close(step(gx.chain(gx.clip_by_global_norm(9.0), gx.sgd(rate))), -rate * P["w"])


def test_eager_calls_with_new_rates_compile_once():
    traces = []

    @gx.transformation
    def counted(rate: gx.Rate):
        return gx.lift(lambda g: traces.append(1) or rate * g)

    for rate in (0.1, 0.2, 0.3):
        assert_close(first(counted(rate)), rate * P["w"])
    assert len(traces) == 1


def test_vmap_over_stacked_transformations():
    rates = jnp.array([0.1, 0.2])
    assert_close(jax.vmap(first)(jax.vmap(gx.adam)(rates))["w"], -np.outer(rates, P["w"]))


def test_leaves_of_one_shape_share_a_trace_through_a_chain():
    traces = []

    @gx.transformation
    def counted():
        return gx.lift(lambda g: traces.append(1) or g)

    params = {k: np.ones(2 + k % 2, "f4") for k in range(20)}
    first(gx.chain(gx.scale_by_adam(), counted(), gx.scale(-1.0)), params, params)
    assert len(traces) == 2


def test_eager_calls_leave_the_callers_arrays_alive():
    tx, params = gx.adamw(), {"w": jnp.ones(3)}
    state = tx.init(params)
    gx.apply_updates(params, tx.update(params, state, params)[0])
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))


def test_a_plain_pair_need_not_be_traceable():
    def update(updates, state, params=None):
        return {"w": updates["w"] * (2 if float(updates["w"][0]) > 0 else 0)}, state + "!"

    tx = gx.chain(gx.scale(3.0), (lambda params: "", update), gx.scale(-1.0))
    updates, state = tx.update(P, tx.init(P))
    assert_close(updates, -6 * P["w"])
    assert state[1] == "!"


def test_a_python_schedule_is_read_at_every_eager_step():
    rate = [0.1]
    tx = gx.sgd(lambda count: rate[0] if count < 5 else 0.0)
    assert_close(first(tx), -0.1 * P["w"])
    rate[0] = 0.2
    assert_close(first(tx), -0.2 * P["w"])


def test_members_get_only_the_extra_arguments_they_take():
    def update(updates, state, params=None, *, value):
        return jax.tree.map(lambda g: value * g, updates), state

    tx = gx.chain(optax.clip(0.5), gx.GradientTransformation(lambda p: (), update), gx.sgd(1.0))
    assert_close(first(tx, value=4.0, value_fn=print), -2 * P["w"])
    with pytest.raises(ValueError, match=r"needs `value`.*to_optax"):
        first(tx)


@pytest.mark.parametrize("given", [True, False])
def test_optax_state_keeps_its_dtype_after_our_float32_stage(given):
    params = {"w": jnp.ones(3, jnp.bfloat16)}
    tx = gx.chain(gx.clip_by_global_norm(1.0), optax.adam(0.1))
    state = tx.init(params)
    chex.assert_trees_all_equal_dtypes(
        tx.update(params, state, params if given else None)[1], state
    )


def test_replacing_a_half_gives_a_plain_pair():
    tx = gx.sgd(0.1)._replace(update=lambda updates, state, params: (updates, state))
    assert_close(first(gx.chain(tx)), P)


def test_init_takes_abstract_parameters():
    state = gx.adam().init({"w": jax.ShapeDtypeStruct((3,), jnp.bfloat16)})
    chex.assert_trees_all_equal(state[0].mu, {"w": jnp.zeros(3)}, strict=True)


def test_a_missing_gradient_leaves_its_leaf_and_state_alone():
    params, tx = {"a": jnp.ones(2), "b": jnp.ones(2), "f": jax.nn.relu}, gx.adamw(0.1)
    updates, state = tx.update({"a": jnp.ones(2), "b": None, "f": None}, tx.init(params), params)
    new = gx.apply_updates(params, updates)
    assert new["f"] is jax.nn.relu
    assert_close(
        [new["a"], new["b"], state[0].mu["b"]], [np.full(2, 0.89999), np.ones(2), np.zeros(2)]
    )


def test_a_partial_schedule_is_read_at_every_eager_step():
    rate = [0.1]
    tx = gx.sgd(jax.tree_util.Partial(lambda factor, count: factor * rate[0], 1.0))
    first(tx)
    rate[0] = 0.2
    assert_close(first(tx), -0.2 * P["w"])


def test_a_decay_that_warms_up_is_traced_once():
    traces = []

    @gx.transformation
    def counted(decay: gx.Decay):
        return gx.lift(lambda g: traces.append(1) or decay * g)

    for t in range(100, 105):
        first(counted((1 + t) / (10 + t)))
    assert len(traces) == 1


def test_init_leaks_no_tracer_and_takes_host_memory():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    params = jax.device_put(P, jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host"))
    with jax.checking_leaks():
        assert not gx.inject_hyperparams(gx.adam)(0.1).init(params).inner_state[0].mu["w"].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_exports_with_a_symbolic_size(dtype):
    step = jax.jit(lambda p: first(gx.chain(gx.clip_by_global_norm(1.0), gx.lamb(0.1)), p, p))
    exported = jax.export.export(step)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), dtype)
    )
    assert (exported.call(jnp.ones((3, 8), dtype)) == step(jnp.ones((3, 8), dtype))).all()
