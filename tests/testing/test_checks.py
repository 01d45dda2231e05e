"""Each check of the contract fails on a transformation that breaks it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax
import pytest

import gradxform as gx
from gradxform import testing


def stateless(function):
    return gx.GradientTransformation(
        lambda params: (), lambda g, state, params: (jax.tree.map(function, g), state)
    )


CALLS = itertools.count()
BREACHES = [
    (testing.check_value, gx.GradientTransformation(id, functools.partial(id))),
    (testing.check_calling_modes, stateless(lambda g: g * next(CALLS))),
    (testing.check_derivatives, stateless(lambda g: jnp.sqrt(g * g))),
    (testing.check_stable_state, optax.adam(0.1)),
    (testing.check_extreme_gradients, optax.chain(stateless(jnp.asarray), optax.adam(0.1))),
    (testing.check_refusals, stateless(lambda g: g.ravel() if g.shape == (4, 1) else g)),
]


@pytest.mark.parametrize(("check", "tx"), BREACHES, ids=lambda x: getattr(x, "__name__", ""))
def test_a_breach_is_caught(check, tx):
    with pytest.raises(AssertionError):
        check(testing.Subject(tx))


def test_odd_leaves_and_host_callbacks_are_caught():
    with pytest.raises(TypeError, match="float0"):
        testing.check_any_tree(testing.Subject(optax.sgd(0.1)))
    with pytest.raises(NotImplementedError, match="callback"):
        testing.check_lowering(testing.Subject(stateless(lambda g: jax.pure_callback(abs, g, g))))


def test_check_transformation_runs_the_checks():
    with pytest.raises(AssertionError, match="not finite"):
        testing.check_transformation(rooted())


@gx.transformation
def rooted():
    return gx.lift(lambda g: jnp.sqrt(g * g))
