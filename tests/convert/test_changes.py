"""Resuming after the optimizer or the model has changed."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradxform as gx
from gradxform.testing.subject import sample
from tests.examples import NAMES, subject_of
from tests.support import sampled

RATE = gx.linear_schedule(0.1, 0.0, 100)
PARAMS = {"bias": np.ones(4, np.float32), "kernel": np.ones((8, 4), np.float32)}
LABELS = {"bias": "a", "kernel": "b"}
GROUPS = {"a": gx.adam(0.1), "b": gx.sgd(0.1, 0.9)}


def saved_by(tx, params=PARAMS):
    """A state of `tx` as Flax restores it. Each count is 7, and each float is different."""
    rng = np.random.default_rng(0)

    def fill(x):
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        return (rng.uniform(1, 2, x.shape) if is_float else np.full(x.shape, 7)).astype(x.dtype)

    return serialization.to_state_dict(jax.tree.map(fill, jax.eval_shape(tx.init, params)))


def converted(saved, tx, params=PARAMS):
    reports = []
    state = gx.convert_state(saved, tx, params, report=reports.append)
    fresh = jax.eval_shape(tx.init, params)
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, fresh)
    return state, reports[0]


def counts(state):
    return [int(value) for _, value in gx.tree.get_all_with_path(state, "count")]


@pytest.mark.parametrize(("name",), sampled(NAMES, 60))
def test_any_state_survives_a_new_stage_and_wrapper(name):
    subject = subject_of(name)
    params = subject.wrap_params(sample(0))
    saved, reports = saved_by(subject.tx, params), []
    tx = gx.chain(gx.zero_nans(), gx.conditionally_mask(subject.tx, lambda step: True))
    if name == "zero_nans":
        tx = gx.chain(gx.identity(), subject.tx)
    state = jax.jit(lambda: gx.convert_state(saved, tx, params, report=reports.append))()
    inner = state[1] if name == "zero_nans" else state[1].inner_state
    chex.assert_trees_all_equal(serialization.to_state_dict(inner), saved)
    assert not reports[0].dropped


def test_a_wrapped_run_goes_on_exactly():
    old = gx.adamw(RATE)
    new = gx.apply_if_finite(gx.chain(gx.clip_by_global_norm(1e9), old), 3)
    saved = saved_by(old)
    state, report = converted(saved, new)
    want = old.update(sample(1), serialization.from_state_dict(old.init(PARAMS), saved), PARAMS)
    chex.assert_trees_all_close(new.update(sample(1), state, PARAMS)[0], want[0], rtol=1e-6)
    assert report.reset == ("notfinite_count", "last_finite", "total_notfinite")
    back, report = converted(state, old)
    chex.assert_trees_all_equal(serialization.to_state_dict(back), saved)
    assert set(report.dropped) == {"notfinite_count", "last_finite", "total_notfinite"}


def test_two_stages_of_a_kind_keep_their_order():
    saved = saved_by(gx.chain(gx.trace(0.9), gx.trace(0.5)))
    state, _ = converted(saved, gx.chain(gx.clip(1.0), gx.trace(0.9), gx.trace(0.5)))
    chex.assert_trees_all_equal([state[1].trace, state[2].trace], [saved[k]["trace"] for k in "01"])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (gx.adam(0.1), gx.adam(RATE), [7, 0]),
        (gx.adam(RATE), gx.chain(gx.adam(RATE), gx.scale_by_schedule(RATE)), [7, 7, 0]),
        (gx.adam(RATE), gx.adamw(RATE, weight_decay=RATE), [7, 0, 7]),
        (gx.adam(RATE), gx.inject_hyperparams(gx.adam)(RATE), [0, 7, 7]),
        (gx.adam(RATE), gx.partition(dict.fromkeys("ab", gx.adam(RATE)), LABELS), [7] * 4),
        (gx.sgd(RATE), gx.partition(dict.fromkeys("ab", gx.sgd(RATE)), LABELS), [7] * 2),
        (gx.sgd(RATE), gx.adam(RATE), [0, 7]),
    ],
)
def test_a_schedule_keeps_its_place_and_a_new_one_starts(old, new, expected):
    assert counts(converted(saved_by(old), new)[0]) == expected


def test_an_unfrozen_group_takes_a_first_step():
    old = gx.partition({"a": gx.adam(RATE), "b": gx.set_to_zero()}, LABELS)
    new = gx.partition({"a": gx.adam(RATE), "b": gx.adam(RATE)}, LABELS)
    state, report = converted(saved_by(old), new)
    assert counts(state) == [7, 7, 0, 0]
    assert not report.dropped + report.uncorrected
    np.testing.assert_allclose(new.update(PARAMS, state, PARAMS)[0]["kernel"], -0.1, rtol=1e-5)


def test_layers_come_and_go_and_a_table_grows(caplog):
    tx = gx.adam(0.1)
    saved = saved_by(tx)
    params = {"kernel": np.ones((10, 4), np.float32), "head": np.ones(4, np.float32)}
    state, report = converted(saved, tx, params)
    np.testing.assert_array_equal(state[0].nu["kernel"][:8], saved["0"]["nu"]["kernel"])
    assert not state[0].nu["kernel"][8:].any() and not state[0].mu["head"].any()
    new = ("0/mu/head", "0/nu/head")
    assert report == gx.Conversion(
        ("0/count",), ("0/mu/kernel", "0/nu/kernel"), new, new, ("0/mu/bias", "0/nu/bias")
    )
    assert not caplog.text
    gx.convert_state(saved, tx, params)
    assert "dropped 2: 0/mu/bias" in caplog.text and "uncorrected 2" in caplog.text


def test_new_rows_start_as_init_makes_them():
    tx, params = gx.adagrad(0.1, 0.25), PARAMS | {"kernel": np.ones((8, 6), np.float32)}
    squares = converted(saved_by(tx), tx, params)[0][0].sum_of_squares["kernel"]
    assert (squares[:, :4] >= 1).all() and (squares[:, 4:] == 0.25).all()


@pytest.mark.parametrize(("rows", "is_kept"), [(6, True), (4, False), (3, False)])
def test_factored_moments_grow_unless_they_change_places(rows, is_kept):
    tx = gx.scale_by_factored_rms(min_dim_size_to_factor=2)
    saved = saved_by(tx, {"kernel": PARAMS["kernel"][:rows]})
    state, _ = converted(saved, tx, {"kernel": PARAMS["kernel"]})
    for name in ("v_row", "v_col"):
        old = saved[name]["kernel"]
        np.testing.assert_array_equal(getattr(state, name)["kernel"][: len(old)], old * is_kept)


@pytest.mark.parametrize("shape", [(6, 4), (4, 8), (9, 5), (32,)])
def test_a_leaf_of_another_shape_is_reset(shape):
    tx = gx.trace(0.9)
    state, report = converted(saved_by(tx), tx, PARAMS | {"kernel": np.ones(shape, np.float32)})
    assert report.reset == report.dropped == ("trace/kernel",)
    assert not state.trace["kernel"].any()


def test_the_dtype_changes_both_ways(caplog):
    tx, narrow = gx.sgd(RATE, 0.9), gx.tree.cast(PARAMS, jnp.bfloat16)
    saved = saved_by(tx)
    back = gx.convert_state(gx.convert_state(saved, tx, narrow), tx, PARAMS)
    chex.assert_trees_all_equal(serialization.to_state_dict(back), saved)
    assert not caplog.text


def test_moments_follow_a_leaf_between_muon_and_adamw():
    params = {"a": PARAMS["kernel"], "b": PARAMS["kernel"]}
    axes = gx.matrix_routes({"kernel": params["a"]})["kernel"]
    old, new = (gx.muon(0.1, routes={x: axes, y: None}) for x, y in ("ab", "ba"))
    saved = saved_by(old, params)
    for group in saved["inner_states"].values():
        group["inner_state"]["0"]["count"] = np.int32(10_000)
    state, report = converted(saved, new, params)
    for leaf, before, after in [("a", "muon", "adam"), ("b", "adam", "muon")]:
        mu = saved["inner_states"][before]["inner_state"]["0"]["mu"][leaf]
        np.testing.assert_array_equal(state.inner_states[after].inner_state[0].mu[leaf], mu)
    assert report.dropped == ("inner_states/adam/inner_state/0/nu/b",)
    assert report.reset == ("inner_states/adam/inner_state/0/nu/a",)
    small = gx.tree.scale(1e-3, params)
    assert np.abs(new.update(small, state, params)[0]["a"]).max() < 0.11


@pytest.mark.parametrize("extra", [{}, {"large": np.ones((65, 64), np.float32)}])
@pytest.mark.parametrize(
    ("make",),
    sampled([lambda: gx.adam(RATE), lambda: gx.partition(GROUPS, group_of)], 2),
)
def test_packed_and_unpacked(make, extra):
    tx, params = make(), PARAMS | extra | {"scale": np.ones((2, 3), np.float32)}
    saved, rng = saved_by(tx, params), np.random.default_rng(1)
    packed, report = converted(saved, gx.flatten(tx), params)
    assert not report.dropped + report.reset
    grads = jax.tree.map(lambda p: rng.normal(size=p.shape).astype(p.dtype), params)
    back, report = converted(serialization.to_state_dict(packed), tx, params)
    assert not report.dropped + report.reset
    chex.assert_trees_all_equal(serialization.to_state_dict(back), saved)
    got, want = gx.flatten(tx).update(grads, packed, params), tx.update(grads, back, params)
    chex.assert_trees_all_close(got[0], want[0], rtol=1e-5)


def group_of(params):
    return {name: "b" if name == "bias" else "a" for name in params}


def test_a_large_layer_joins_packed_ones():
    tx = gx.flatten(gx.trace(0.9))
    saved = saved_by(tx)
    state, report = converted(saved, tx, PARAMS | {"large": np.ones((65, 64), np.float32)})
    np.testing.assert_array_equal(state.trace["packed"]["float32"], saved["trace"])
    assert report.reset == ("trace/large",)


def test_a_vector_packed_for_other_leaves_is_refused_with_the_way_out():
    tx, more = gx.flatten(gx.trace(0.9)), PARAMS | {"head": np.ones(3, np.float32)}
    saved = saved_by(tx)
    with pytest.raises(ValueError, match="two steps"):
        converted(saved, tx, more)
    state, _ = converted(converted(saved, gx.trace(0.9))[0], tx, more)
    np.testing.assert_array_equal(state.trace, np.insert(saved["trace"], 4, np.zeros(3)))


@pytest.mark.parametrize(
    "params",
    [
        PARAMS["kernel"],
        np.float32(1),
        tuple(PARAMS.values()),
        {"count": PARAMS["bias"], "mu": {"value": PARAMS["bias"]}, "value": {"mu": np.float32(1)}},
        {"codes": PARAMS["bias"], "scales": PARAMS["bias"], "ids": np.arange(3), "none": None},
    ],
)
def test_any_tree(params):
    tx = gx.adam(RATE)
    saved = saved_by(tx, params)
    state, report = converted(saved, gx.MultiSteps(tx, 2), params)
    chex.assert_trees_all_equal(serialization.to_state_dict(state.inner_opt_state), saved)
    assert not report.dropped


def test_foreign_stages_and_typed_keys():
    own = gx.GradientTransformation(lambda p: {"sum": p, "n": jnp.zeros(())}, None)
    old = optax.chain(optax.add_noise(1.0, 0.5, jax.random.key(3)), own)
    saved = old.init(sample(1))
    new = optax.chain(optax.clip(1.0), optax.add_noise(1.0, 0.5, jax.random.key(4)), own)
    state = gx.convert_state(saved, new, PARAMS)
    assert state[1].rng_key == saved[0].rng_key
    chex.assert_trees_all_equal(state[2], saved[1])


def test_a_state_that_would_lose_every_slot_is_refused():
    with pytest.raises(ValueError, match="paths must be those of `params`"):
        gx.convert_state(saved_by(gx.adam(0.1)), gx.adam(0.1), {"params": PARAMS})
