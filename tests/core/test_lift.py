"""What a user's rule can ask of `lift`, and what it is told when it gets that wrong."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import problem, trajectory

pytestmark = pytest.mark.sampled

PARAMS = {"block": {"kernel": np.ones((2, 3), "f4")}, "bias": np.ones(4, "f4")}


class Moments(NamedTuple):
    mu: object
    nu: object


class Totals(NamedTuple):
    count: object
    mu: object
    total: object


class Keyed(NamedTuple):
    rng_key: object


def first(tx, params=PARAMS, **extra):
    return tx.update(params, tx.init(params), params, **extra)


def test_slots_go_to_the_arguments_of_their_names():
    tx = gx.lift(lambda g, mu, nu: (g, mu + 1, nu + 2), Moments, nu=gx.Slot(), mu=gx.Slot())
    assert first(tx, jnp.ones(()))[1] == (1, 2)
    with pytest.raises(ValueError, match="`mu` would get the slot `nu`"):
        gx.lift(lambda g, mu, v: (g, mu, v), Moments, nu=gx.Slot(), mu=gx.Slot())


@pytest.mark.parametrize("rule", [lambda g, mu, nu: (g, mu), lambda g, mu, nu: g])
def test_a_rule_that_returns_too_few_slots_is_told_so(rule):
    with pytest.raises(ValueError, match=r"must return the update, mu, nu, .* but returned [12] "):
        first(gx.lift(rule, Moments, mu=gx.Slot(), nu=gx.Slot()))


def test_path_and_extra_arguments_also_under_flatten():
    def rule(g, trace, *, path, value):
        return value * len(path) * g, trace

    tx = gx.flatten(gx.chain(gx.lift(rule, optax.TraceState, trace=gx.Slot())))
    updates, _ = first(tx, value=2.0)
    assert (updates["bias"][0], updates["block"]["kernel"][0, 0]) == (8, 2 * len("block/kernel"))
    with pytest.raises(ValueError, match="needs `value`"):
        first(tx)


def test_each_leaf_gets_a_new_key_at_each_step():
    tx = gx.lift(lambda g, *, key: jax.random.uniform(key, g.shape), Keyed, seed=0)
    draws, _ = trajectory(tx, [jnp.ones(2)] * 2, [jnp.ones((3, 2))] * 2)
    assert len(np.unique(draws)) == 12


@pytest.mark.parametrize("wrap", [gx.chain, gx.flatten, gx.compress_state])
def test_sums_see_the_slots_however_they_are_stored(wrap):
    def scalars(t, *, state, leaves):
        total = leaves.sum(lambda g, mu, *, param: mu * param)
        return total, {"total": state.total + total}

    def rule(g, mu, *, scalars):
        return scalars + 0 * g, mu + g

    tx = wrap(gx.lift(rule, Totals, scalars=scalars, shared={"total": 1.0}, mu=gx.Slot()))
    params = [jnp.ones(4), jnp.ones((64, 65))]
    _, state = tx.update(params, tx.init(params), params)
    updates, state = tx.update(params, state, params)
    assert (updates[0][0], jax.tree.leaves(state)[-1]) == (4164, 4165)


@pytest.mark.parametrize("make", [gx.prodigy, gx.dadapt_adamw, gx.momo_adam, gx.sophia])
def test_compression_and_packing_reach_the_methods_with_global_sums(make):
    def extra(params, grads):
        return {"value": 9.0, "obj_fn": lambda p: sum((x**2).sum() for x in p.values())}

    params, grads = problem(6, {"a": (3,), "b": (2, 2), "large": (65, 64)})
    tx = make(0.1)
    got, state = trajectory(gx.flatten(gx.compress_state(tx)), params, grads, extra)
    shapes = {(x.shape, x.dtype.name) for x in jax.tree.leaves(state)}
    assert {((7,), "float32"), ((65, 64), "int8")} <= shapes
    want, _ = trajectory(tx, params, grads, extra)
    for key, steps in want.items():
        assert np.linalg.norm(got[key] - steps) < 0.15 * np.linalg.norm(steps)


def test_state_that_is_not_a_slot_is_refused():
    tx = gx.trace(0.9)
    with pytest.raises(ValueError, match="not floats or int8"):
        tx.update(jnp.ones(2), optax.TraceState(jnp.ones(2, int)), jnp.ones(2))


def test_refs_are_read_and_other_gradients_refused():
    params, tx = {"w": jnp.ones(3)}, gx.sgd(0.5)
    for update in (tx.update, jax.jit(tx.update)):
        assert update({"w": jax.new_ref(jnp.ones(3))}, tx.init(params), params)[0]["w"][0] == -0.5
    with pytest.raises(ValueError, match=r"`updates\['w'\]` is a str"):
        tx.update({"w": "1.0"}, tx.init(params), params)


def test_an_extra_argument_may_have_a_default():
    tx = gx.lift(lambda g, *, weight=2.0: weight * g)
    assert [first(tx, 1.0, **extra)[0] for extra in ({}, {"weight": 5.0})] == [2, 5]
