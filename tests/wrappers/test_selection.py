"""Choosing leaves by path."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close
from tests.together.test_hosts import import_nnx

LAYER = {"bias": np.ones(2, "f4"), "kernel": np.ones((2, 2), "f4")}
PARAMS = {"block": {"mlp": LAYER}, "head": LAYER}


def firsts(tx, params=PARAMS):
    """The first entry of each leaf's update, for a gradient of ones."""
    updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params), params)
    return [float(x.ravel()[0]) for x in jax.tree.leaves(updates)]


def test_a_selection_is_a_mask_and_a_value():
    mask = gx.select("kernel", exclude="^head/")
    assert jax.tree.leaves(mask(PARAMS)) == [False, True, False, False]
    assert jax.tree.leaves(gx.select(["^head", mask])(PARAMS)) == [False, True, True, True]
    tx = gx.add_decayed_weights(2.0, mask)
    assert tx.recipe.is_traceable and pickle.loads(pickle.dumps(tx)) == tx
    assert tx != gx.add_decayed_weights(2.0, gx.select("kernel"))
    assert firsts(tx) == firsts(optax.add_decayed_weights(2.0, mask)) == [1, 3, 1, 1]


def test_paths_leave_out_boxes_and_name_attributes():
    boxed = {"dense": {"kernel": nn.Partitioned(jnp.ones((2, 2)), ("x", None)), "bias": 1.0}}
    assert firsts(gx.masked(gx.scale(2.0), gx.select("^dense/kernel$")), boxed) == [1, 2]
    model = eqx.filter(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), eqx.is_array)
    assert firsts(gx.freeze(gx.select("^layers/1/weight$")), model) == [1, 1, 0, 1]


@pytest.mark.parametrize(
    "tx",
    [
        gx.adamw(mask=gx.select("kernal")),
        gx.adamw(mask=gx.select("head", exclude="kernal")),
        gx.groups({"head": gx.adamw(mask=gx.select(("bias", "kernal")))}, gx.sgd(1.0)),
        gx.groups({"kernal": gx.sgd(1.0)}, gx.sgd(1.0)),
        gx.scale_by_path({"kernal": 2.0}),
    ],
)
def test_a_pattern_without_a_match_is_refused(tx):
    with pytest.raises(
        ValueError, match=r"'kernal' matches no leaf.*\['block/mlp/kernel', 'head/k"
    ):
        tx.init(PARAMS)


def test_other_refusals():
    with pytest.raises(ValueError, match="not a regular expression"):
        gx.select("*.kernel")
    with pytest.raises(ValueError, match=r"no pattern matches \['head/bias', 'head/kernel'\]"):
        gx.groups({"block": gx.sgd(1.0)}).init(PARAMS)
    with pytest.raises(ValueError, match=r"factors\['head'\]` must be a number >= 0"):
        gx.scale_by_path({"head": -1.0})


def test_the_first_match_wins_whatever_the_keys_order():
    tx = gx.groups({"kernel": gx.sgd(1.0), "head": gx.sgd(2.0)}, default=gx.sgd(3.0))
    twin = pickle.loads(pickle.dumps(jax.tree.map(lambda x: x, tx)))
    assert firsts(twin) == [-3, -1, -2, -1]
    assert tx != gx.groups({"head": gx.sgd(2.0), "kernel": gx.sgd(1.0)}, default=gx.sgd(3.0))
    assert gx.current_learning_rate(tx, tx.init(PARAMS)) == {"kernel": 1, "head": 2, "default": 3}
    scaled = gx.chain(gx.sgd(1.0), gx.scale_by_path({"kernel": 0.5, "head": 0.25}))
    assert firsts(scaled) == [-1, -0.5, -0.25, -0.5]


def test_a_selection_may_have_its_matches_in_another_group():
    inner = gx.chain(
        gx.freeze(gx.select("head/bias")),
        gx.add_decayed_weights(1.0, gx.select("mlp")),
        gx.scale_by_path({"mlp/bias": 2.0}),
        gx.sgd(1.0),
    )
    tx = gx.chain(gx.groups({"head": inner}, inner), gx.scale(1.0))
    assert firsts(tx) == [-4, -2, 0, -1]


def test_sparse_rows_are_scaled():
    rows, tx = gx.SparseRows(jnp.array([1]), jnp.ones((1, 2)), (2, 2)), gx.scale_by_path({"": 3.0})
    assert_close(tx.update(rows, tx.init(LAYER["kernel"]))[0].values, np.full((1, 2), 3.0))


@pytest.mark.parametrize("kind", ["type", "predicate", "group"])
def test_filters_of_nnx_outlast_the_boxes(kind):
    nnx = import_nnx()
    model = nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0))
    second = nnx.All(nnx.LoRAParam, nnx.PathContains("lora_b"))
    tx = {
        "type": gx.selective_transform(
            gx.sgd(1.0), freeze_mask=gx.select(..., exclude=gx.select(nnx.LoRAParam, "lora_a"))
        ),
        "predicate": gx.chain(gx.sgd(1.0), gx.freeze(gx.select(nnx.Not(second)))),
        "group": gx.groups({second: gx.sgd(1.0)}, gx.set_to_zero()),
    }[kind]
    before = jax.tree.leaves(nnx.state(model))
    assert "3 of 4" in repr(gx.describe(tx, nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    ones = jax.tree.map(jnp.ones_like, nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, ones))(model, optimizer)
    moves = [float((a - b).mean()) for a, b in zip(before, jax.tree.leaves(model), strict=True)]
    assert moves == [0, 0, 0, 1]
