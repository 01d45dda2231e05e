"""Values that Optax makes sense of, and that the main namespace refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gradxform as gx
from gradxform import optax_compat as compat
from tests.support import sampled


def steps(tx, gradients=(1.0, 3.0)):
    """Each update, for a parameter that stays at 2."""
    param, updates = jnp.array(2.0), []
    state = tx.init(param)
    for gradient in gradients:
        update, state = tx.update(jnp.array(gradient), state, param)
        updates.append(float(update))
    return updates


def injected(o, factory, **hyperparameters):
    return o.inject_hyperparams(factory)(**hyperparameters)


def decaying_if_asked(o):
    return lambda rate, decay: o.adamw(rate, weight_decay=decay) if decay > 0 else o.sgd(rate)


OPTIMIZERS = [
    (lambda o: o.adam(-0.1, b1=0, b2=0), [0.1, 0.1]),
    (lambda o: o.sgd(np.float32(-0.5)), [0.5, 1.5]),
    (lambda o: o.chain(o.clip(2.0), o.sgd(jnp.array(-0.5))), [0.5, 1.0]),
    (lambda o: o.sgd(-1), [1, 3]),
    (lambda o: o.chain(o.sgd(None), o.scale(-0.5)), [-0.5, -1.5]),
    (lambda o: o.adamw(1.0, b1=0.0, b2=0.0, weight_decay=-0.25), [-0.5, -0.5]),
    (lambda o: o.adam(1.0, b1=-0.5, b2=0.0), [-1, -(-0.75 + 4.5) / 0.75 / 3]),
    (lambda o: o.sgd(1.0, momentum=1.0), [-1, -4]),
    (lambda o: o.sgd(1.0, momentum=-0.5), [-1, -2.5]),
    (lambda o: o.sgd(1.0, nesterov=True), [-1, -3]),
    (lambda o: o.rmsprop(1.0, decay=1.0, initial_scale=4.0), [-0.5, -1.5]),
    (lambda o: o.lion(1.0, b2=1, weight_decay=0), [-1, -1]),
    (lambda o: o.fromage(-0.75), [0.8, 0.8]),
    (lambda o: o.contrib.scale_by_cocob(), [-0.01, -4 / 300]),
    (lambda o: o.ema(-0.5), [1, 5]),
    (lambda o: o.MultiSteps(o.sgd(-1.0), 2), [0, 2]),
    (lambda o: injected(o, o.sgd, learning_rate=-0.5), [0.5, 1.5]),
    (lambda o: injected(o, o.sgd, learning_rate=o.linear_schedule(-1.0, 1.0, 1)), [1, -3]),
    (lambda o: injected(o, o.ema, decay=-0.5), [1, 5]),
    (lambda o: injected(o, decaying_if_asked(o), rate=-0.5, decay=0.0), [0.5, 1.5]),
]


@pytest.mark.parametrize(("make", "expected"), sampled(OPTIMIZERS, 4))
def test_hyperparameters(o, make, expected):
    assert steps(make(o)) == approx(expected, rel=1e-4)


def test_a_rate_for_each_entry_may_be_negative(o):
    tx, ones = o.sgd(np.array([1.0, -2.0])), jnp.ones(2)
    assert tx.update(ones, tx.init(ones))[0].tolist() == [-1, 2]


def test_a_negative_rate_survives_pickle_and_jit():
    tx = pickle.loads(pickle.dumps(compat.chain(compat.sgd(-0.5))))
    assert jax.jit(lambda tx: tx.update(1.0, tx.init(1.0))[0])(tx) == 0.5
    for other in compat.inject_hyperparams(compat.sgd)(-0.5), compat.sgd(jnp.array(0.5)):
        assert pickle.loads(pickle.dumps(other)) == other


@pytest.mark.parametrize(
    "make",
    [
        lambda: gx.adam(-0.1),
        lambda: compat.adam(np.nan),
        lambda: compat.adam(0.1, b1=1.0),
        lambda: compat.adam(0.1, b2=-0.5),
        lambda: compat.rmsprop(0.1, decay=1.0, bias_correction=True),
        lambda: compat.clip(-1.0),
    ],
)
def test_nonsense_is_still_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def joined(o, values, boundaries):
    return o.join_schedules([o.constant_schedule(value) for value in values], boundaries)


# Each with its values at steps 0, 2, 4 and 12.
SCHEDULES = [
    (lambda o: joined(o, [1, 2], [4, 10]), [1, 1, 2, 2]),
    (lambda o: joined(o, [1, 2, 3], [4]), [1, 1, 2, 2]),
    (lambda o: joined(o, [1, 2, 3], np.array([4, 4])), [1, 1, 3, 3]),
    (lambda o: joined(o, [1, 2, 3], [10, 2]), [1, 3, 3, 3]),
    (lambda o: joined(o, [1, 2], [-1]), [2, 2, 2, 2]),
    (lambda o: joined(o, [np.inf, 2], [2]), [np.inf, 2, 2, 2]),
    (lambda o: o.linear_schedule(1.0, 2.0, -3), [1, 1, 1, 1]),
    (lambda o: o.linear_schedule(1.0, 2.0, 0), [1, 1, 1, 1]),
    (lambda o: o.linear_schedule(1.0, 0.0, np.inf), [1, 1, 1, 1]),
    (lambda o: o.linear_schedule(1.0, 0.0, 4, -2), [1, 0.5, 0, 0]),
    (lambda o: o.cosine_decay_schedule(1.0, np.inf), [1, 1, 1, 1]),
    (lambda o: o.exponential_decay(1.0, 0, 0.5, end_value=2.0), [1, 1, 1, 1]),
    (lambda o: o.exponential_decay(1.0, 2, 0.0), [1, 1, 1, 1]),
    (lambda o: o.exponential_decay(1.0, 4, 16.0, -5, end_value=np.inf), [1, 4, 16, 4096]),
    (lambda o: o.warmup_exponential_decay_schedule(0.0, 1.0, 4, 0, 0.5), [0, 0.5, 1, 1]),
    (lambda o: o.warmup_cosine_decay_schedule(0.0, 0.0, 2, 10, 1e-5), [0, 0, 0, 0]),
    (lambda o: o.warmup_cosine_decay_schedule(0.0, 1.0, -4, 4), [0.5, 0.5 - 0.125**0.5, 0, 0]),
    (lambda o: o.piecewise_constant_schedule(1.0, {-1: 0.5, 4: 0.0}), [0.5, 0.5, 0, 0]),
    (lambda o: o.linear_onecycle_schedule(6, 1.0, 0.4, 1.0, 2.0, 5.0), [0.5, 1, 0.6, 0.2]),
]


@pytest.mark.parametrize(("make", "expected"), sampled(SCHEDULES, 2))
def test_schedules(o, make, expected):
    schedule = make(o)
    assert [schedule(count) for count in (0, 2, 4, 12)] == approx(expected, rel=1e-5, abs=1e-7)


def test_a_warm_up_of_no_steps_still_trains():
    assert compat.linear_schedule(0.0, 0.5, 0)(0) == 0.5
    assert compat.warmup_constant_schedule(0.1, 0.5, 0)(0) == 0.5


def test_one_cycle_peaks_at_the_same_step(o):
    assert o.cosine_onecycle_schedule(90, 1.0, 0.7)(62) == approx(1, rel=1e-6)


def test_apply_updates(o):
    params = {"absent": None, "count": jnp.array(1), "w": jnp.ones(2)}
    new = o.apply_updates(params, {"absent": {"w": jnp.ones(3)}, "count": 2, "w": 0.5})
    assert (new["absent"], new["count"], new["w"].tolist()) == (None, 3, [1.5, 1.5])


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int16", "float16"])
def test_counters_stop_at_their_largest_value(o, dtype):
    largest = (np.finfo if dtype == "float16" else np.iinfo)(dtype).max
    new = o.safe_increment(jnp.asarray(np.array([3, largest], dtype)))
    assert (new.dtype, new.tolist()) == (dtype, [4, largest])


def test_shares_outside_zero_to_one(o):
    assert o.incremental_update(jnp.array([3.0]), 1.0, 1.5).tolist() == [4]
    assert o.smooth_labels(jnp.array([1.0, 0.0]), -0.5).tolist() == [1.25, -0.25]
    focal = o.sigmoid_focal_loss(jnp.zeros(()), jnp.ones(()), gamma=-1.0)
    assert focal == approx(2 * np.log(2))


ONES = jnp.ones(2)


def update(tx, state=None, gradient=ONES, **extra):
    return tx.update(gradient, tx.init(ONES) if state is None else state, ONES, **extra)


def misspelt(o):
    tx = o.inject_hyperparams(o.sgd)(0.1)
    state = tx.init(ONES)
    state.hyperparams["rate"] = 0.2
    return update(tx, state)


MISTAKES = [
    (TypeError, lambda o: update(o.polyak_sgd())),
    (TypeError, lambda o: update(o.adam("1e-3"))),
    (TypeError, lambda o: update(o.adamw(0.1, weight_decay=None))),
    (TypeError, lambda o: update(o.adam(0.1), gradient=jnp.ones(3))),
    (TypeError, lambda o: update(o.scale_by_schedule(0.1))),
    (TypeError, lambda o: update(o.lbfgs(), value=1.0, grad=ONES, value_fn=jnp.sum, x=1)),
    (TypeError, lambda o: o.softmax_cross_entropy_with_integer_labels(jnp.ones(2), jnp.ones(()))),
    (TypeError, lambda o: o.softmax_cross_entropy_with_integer_labels(ONES, ONES)),
    (TypeError, lambda o: o.huber_loss(jnp.ones(2), jnp.ones(3))),
    (TypeError, lambda o: o.join_schedules([0.1], [])(0)),
    (TypeError, lambda o: o.contrib.scale_by_galore(rank=2.5)),
    (TypeError, misspelt),
    (AttributeError, lambda o: o.chain(o.adam)),
    (AttributeError, lambda o: update(o.scale_by_adam(), o.EmptyState())),
    (KeyError, lambda o: update(o.named_chain(("a", o.identity())), {"b": ()})),
    (AssertionError, lambda o: o.tree.vdot(jnp.ones(2), jnp.ones(3))),
    (ValueError, lambda o: o.cosine_decay_schedule(1.0, 0)),
    (ValueError, lambda o: o.warmup_cosine_decay_schedule(0.0, 1.0, 5, 5)),
    (ValueError, lambda o: o.lookahead(o.identity(), 0, 0.5)),
    (ValueError, lambda o: o.safe_increment(jnp.array(True))),
]


@pytest.mark.parametrize(("error", "call"), MISTAKES)
def test_mistakes_raise_the_same_types(o, error, call):
    with pytest.raises(error):
        call(o)


def test_each_factory_is_one_object():
    assert compat.multi_transform is compat.partition is compat.transforms.partition
    assert compat.dpsgd is compat.contrib.dpsgd is not optax.contrib.dpsgd
