"""Optax's state objects, subclasses of its classes, and NNX as the host."""

import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from pytest import approx

import gradxform as gx
from gradxform import optax_compat as compat
from tests.support import assert_close, sampled

PARAMS = {"a": jnp.ones(2), "b": [jnp.full((2, 2), 2.0), jnp.ones(())]}
MASK, LABELS = {"a": True, "b": [False, True]}, {"a": "x", "b": ["y", "x"]}


def groups(o, inner):
    return o.multi_transform({"x": inner, "y": o.sgd(0.1, 0.9)}, LABELS)


def is_vector(params):
    return jax.tree.map(lambda x: x.ndim == 1, params)


RECIPES = [
    lambda o: o.MultiSteps(groups(o, o.adamw(0.1, mask=is_vector)), 2),
    lambda o: o.chain(o.masked(o.trace(0.9), MASK), o.adamw(0.1, mask=MASK)),
    lambda o: groups(o, o.chain(o.masked(o.ema(0.9), is_vector), o.adafactor(0.1))),
    lambda o: groups(o, optax.adam(0.1)),
    lambda o: o.named_chain(("z", o.clip(1.0)), ("a", o.adam(o.linear_schedule(0.1, 0.0, 5)))),
    lambda o: o.inject_hyperparams(o.adamw)(o.linear_schedule(0.1, 0.0, 5), b2=0.9999),
    lambda o: groups(o, o.inject_hyperparams(o.sgd)(0.1, momentum=0)),
    lambda o: o.apply_if_finite(o.noisy_sgd(0.1, eta=0.0, key=jax.random.key(0)), 2),
    lambda o: o.selective_transform(o.adam(0.1), freeze_mask=MASK),
    lambda o: o.conditionally_mask(groups(o, o.adam(0.1)), lambda count: count > 0),
    lambda o: o.flatten(o.adam(0.1)),
    lambda o: o.contrib.muon(0.1),
]


def scanned(tx, state):
    def step(state, is_due):
        return jax.lax.cond(is_due, lambda: tx.update(PARAMS, state, PARAMS)[1], lambda: state), ()

    return jax.lax.scan(step, state, jnp.array([True, False, True, True]))[0]


def numbers(state):
    return [x for x in jax.tree.leaves(state) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


@pytest.mark.parametrize("make", sampled(RECIPES, len(RECIPES)))
def test_optaxs_state_goes_through_scan_and_cond(make):
    state = pickle.loads(pickle.dumps(make(optax).init(PARAMS)))
    ours, theirs = (scanned(make(library), state) for library in (compat, optax))
    assert jax.tree.structure(ours) == jax.tree.structure(state)
    assert_close(numbers(ours), numbers(theirs), 1e-3)


@pytest.mark.wide
def test_optaxs_half_precision_hyperparameters_keep_their_dtype():
    params = jnp.zeros(2, jnp.bfloat16)
    state = optax.inject_hyperparams(optax.adam)(0.125).init(params)
    tx = compat.inject_hyperparams(compat.adam)(0.125)
    _, steps = jax.lax.scan(lambda s, _: tx.update(params + 1, s, params)[::-1], state, length=2)
    assert steps.astype(float) == approx(-0.125, rel=0.02)


@pytest.mark.wide
@pytest.mark.parametrize(("outer", "inner"), [(optax, compat), (compat, optax)])
def test_masks_of_both_libraries_nest(outer, inner):
    def make(outer, inner):
        return groups(outer, inner.chain(inner.masked(inner.ema(0.9), is_vector), inner.adam(0.1)))

    mixed, pure = make(outer, inner), make(optax, optax)
    assert_close(*(numbers(scanned(tx, tx.init(PARAMS))) for tx in (mixed, pure)))


def two_steps(tx):
    first, state = tx.update(jnp.array(1.0), tx.init(jnp.zeros(())))
    return [first, tx.update(jnp.array(3.0), state)[0]]


def test_a_subclass_of_multi_steps_may_override(o):
    class Doubled(o.MultiSteps):
        def __init__(self, rate):
            super().__init__(o.sgd(rate), every_k_schedule=2)
            self.factor = 2

        def update(self, updates, state, params=None):
            return super().update(self.factor * updates, state, params)

    tx = Doubled(0.5)
    for each in tx, tx.gradient_transformation(), o.chain(tx):
        assert two_steps(each) == [0, -2]


def test_the_attributes_of_multi_steps(o):
    tx = o.MultiSteps(o.sgd(1.0), 2)
    assert isinstance(tx, o.MultiSteps)
    assert (tx._every_k_schedule(0), tx._use_grad_mean, tx._opt) == (2, True, tx.inner_opt)
    assert tx._acc_update(3.0, 1.0, n_acc=1) == 2
    assert tx._should_skip_update_fn(1.0, 0, None) == (False, ())


def test_multi_steps_is_still_a_value():
    tx = compat.MultiSteps(compat.sgd(1.0), 2)
    copy = pickle.loads(pickle.dumps(tx))
    assert (copy, copy._every_k_schedule(0), jax.jit(two_steps)(tx)) == (tx, 2, [0, -2])


HOLDING_ARRAYS = [
    lambda o, rate: o.chain(o.clip(9.0), o.noisy_sgd(rate, 0.0, key=jax.random.key(0))),
    lambda o, rate: o.sgd(o.linear_schedule(rate, 0.0, jnp.array(5))),
    lambda o, rate: o.inject_hyperparams(o.sgd)(rate),
    lambda o, rate: o.MultiSteps(o.sgd(rate), 1),
    lambda o, rate: o.multi_transform({"x": o.sgd(rate)}, lambda params: "x"),
]


def test_the_main_namespace_turns_a_known_scalar_into_a_float():
    assert list(map(type, jax.tree.leaves(gx.sgd(jnp.array(0.5))))) == [float]


@pytest.mark.parametrize("make", sampled(HOLDING_ARRAYS, len(HOLDING_ARRAYS)))
def test_nnx_takes_arrays_as_hyperparameters(o, make):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def trained(rate, wrap=lambda step: step):
        model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
        optimizer = nnx.Optimizer(model, make(o, rate), wrt=nnx.Param)
        step = wrap(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
        step(model, optimizer)
        return model["w"][...]

    def loss(model):
        return 2 * model["w"][...]

    assert trained(jnp.array(0.25), nnx.jit) == approx(-0.5)
    assert jax.grad(trained)(0.25) == approx(-2)
