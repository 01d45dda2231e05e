"""Transformations as plain data."""

import json

import jax
import jax.numpy as jnp
import pytest

import gradxform as gx
from tests.examples import NAMES, subject_of


@gx.transformation
def halved(rate: float = 1.0, *rest, **options):
    return gx.sgd(rate / 2)


def through_json(tx):
    text = json.dumps(gx.to_config(tx), allow_nan=False, sort_keys=True)
    return gx.from_config(json.loads(text))


def test_every_example_comes_back_equal_unless_it_holds_a_function():
    for tx in (subject_of(name).tx for name in NAMES):
        if tx.recipe.is_traceable:
            assert through_json(tx) == tx and type(through_json(tx)) is type(tx)


@pytest.mark.parametrize(
    "tx",
    [
        gx.groups({"z": gx.adam(), "1e3": gx.sgd(0.1), gx.select("a", ("b", "c")): gx.lion(0.1)}),
        gx.sgd(gx.piecewise_constant_schedule(1.0, {10: 0.5, 9: 0.1})),
        gx.MultiSteps(gx.clip(float("inf")), 2, should_skip_update_fn=gx.skip_not_finite),
        gx.muon(0.1, mu_dtype=jnp.bfloat16, routes={"type": gx.MatrixParts((0, 1), 2, 3)}),
        gx.inject_hyperparams(gx.adamw, "b2")(gx.constant_schedule(0.1), mask=gx.select("a")),
        gx.add_noise(0.1, 0.5, jax.random.key(3)),
        gx.sharded(gx.scale(jnp.array([1.0, 2.0])), jax.P(("x", "y"), None)),
        halved(0.5, "more", key=3),
    ],
)
def test_awkward_arguments_come_back_equal(tx):
    assert through_json(tx) == tx


def test_defaults_are_filled_in_and_may_be_left_out():
    assert gx.to_config(gx.adam())["b2"] == 0.999
    config = {"type": "chain", "args": [{"type": "adam", "learning_rate": "3e-4", "eps": "1.E-6"}]}
    assert gx.from_config(config) == gx.chain(gx.adam(3e-4, eps=1e-6))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "adamww"}, "no factory 'adamww'. Did you mean 'adamw'"),
        ({"type": "adamw", "weight_decy": 0}, "adamw: .* Did you mean 'weight_decay'"),
        ({"type": "describe"}, "no factory 'describe'"),
        ({"type": "function", "value": "describe"}, "no function 'describe'"),
        ({"type": "adam", "b1": "1 - 0.1"}, "`b1` must be a number"),
        ({"type": "sgd"}, "sgd: needs `learning_rate`"),
        ({"name": "sgd"}, "expected a mapping such as"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        gx.from_config(config)


def test_a_function_is_not_data():
    with pytest.raises(ValueError, match=r"adamw > mask: .* is not plain data.*`select"):
        gx.to_config(gx.adamw(mask=lambda params: True))
