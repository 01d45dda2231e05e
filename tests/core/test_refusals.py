"""Bad input gets an error that names the transformation, the culprit and the fix."""

import inspect
from typing import NamedTuple

import numpy as np
import pytest

import gradxform as gx

P = {"a": np.ones(3, "f4"), "b": np.ones(2, "f4")}
CONSTANTS = [gx.constant_schedule(1.0)] * 3


def first(tx, grads=P, params=P):
    return tx.update(grads, tx.init(P), params)


class Pair(NamedTuple):
    x: object


REFUSALS = {
    r"adamw: `b1` must be a number in \[0, 1\), but is 1.0": lambda: gx.adamw(b1=1.0),
    r"`b2` must be .* but is -0.5": lambda: gx.adam(b2=-0.5),
    r"`eps` must be a number >= 0": lambda: gx.adam(eps=np.array(-1.0)),
    r"`weight_decay` must be .* or a schedule": lambda: gx.adamw(weight_decay=-1),
    r"`learning_rate` .* is nan": lambda: gx.adam(np.nan),
    r"`learning_rate` .* is None": lambda: gx.adam(None),
    r"`learning_rate` .* is '1e-3'": lambda: gx.adam("1e-3"),
    r"`initial_scale` must be .* or 'first'": lambda: gx.rmsprop(0.1, initial_scale="last"),
    r"cannot be kept as int32": lambda: gx.adam(mu_dtype=np.int32),
    r"`nesterov` must be True or False": lambda: gx.adam(nesterov="False"),
    r"`max_norm`": lambda: gx.clip_by_global_norm(-1.0),
    r"sgd: `nesterov=True` needs a momentum": lambda: gx.sgd(0.1, nesterov=True),
    r"MultiSteps: `every_k_schedule`": lambda: gx.MultiSteps(gx.adam(), 0),
    r"Call it: `adam\(...\)`": lambda: gx.chain(gx.adam),
    r"3 schedules need 2 boundaries": lambda: gx.join_schedules(CONSTANTS, [10]),
    r"rising order": lambda: gx.join_schedules(CONSTANTS, [20, 10]),
    r"must exceed": lambda: gx.warmup_cosine_decay_schedule(0, 1, 10, 10),
    r"names must differ": lambda: gx.named_chain(("a", gx.adam()), ("a", gx.adam())),
    r"one `Slot` for each field": lambda: gx.lift(lambda g: g, Pair),
    r"adamw > .*add_decayed_weights: .*needs the parameters": lambda: first(
        gx.adamw(), params=None
    ),
    r"`updates\['a'\]`, the shape is \(3, 1\), but `state.mu` has shape \(3,\)": lambda: first(
        gx.adam(), {**P, "a": np.ones((3, 1))}, None
    ),
    r"only `params` has \['b'\]": lambda: first(gx.sgd(0.1), {"a": P["a"]}),
    r"gradient is complex": lambda: first(gx.adam(), {**P, "a": 1j * P["a"]}),
    r"`jax.vmap` to sweep": lambda: first(gx.sgd(np.ones((4, 1)))),
    r"has 2 stages, but `state` has type dict": lambda: gx.adam().update(P, P),
    r"should be a ScaleByAdamState": lambda: gx.adam().update(P, gx.sgd(0.1).init(P)),
    r"`mask\['a'\]` is 'decay'": lambda: first(gx.adamw(mask={"a": "decay", "b": "no"})),
    r"one plain Python value": lambda: first(gx.adamw(mask={"a": P["a"] > 0, "b": True})),
    r"parameters' structure, or a prefix": lambda: first(gx.adamw(mask={"a": True})),
    r"`None` for a leaf": lambda: first(gx.adamw(mask={"a": True, "b": None})),
    r"`param_labels\['b'\]` is 'y'": lambda: first(
        gx.partition({"x": gx.adam()}, {"a": "x", "b": "y"})
    ),
    r"apply_updates: at `updates\['a'\]`": lambda: gx.apply_updates(P, {**P, "a": np.ones(1)}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


def test_a_traceback_ends_at_the_call_and_help_is_short():
    with pytest.raises(ValueError, match="needs the parameters") as caught:
        first(gx.adamw(), params=None)
    assert len(caught.traceback) == 3
    assert str(inspect.signature(gx.adamw)).startswith("(learning_rate=0.001, b1=0.9, b2=0.999,")
