"""The founding methods against their equations in float64, and against Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_follows, assert_matches_optax, problem, trajectory

LR = 0.01


def constant(t):
    return LR


def falling(t):
    return LR / t


def sgd(rate=constant, decay=0.0, nesterov=False):
    def reference(p, grads):
        v = 0
        for t, g in enumerate(grads, 1):
            v = decay * v + g
            yield -rate(t) * (decay * v + g if nesterov else v)

    return reference


def classical_momentum(p, grads):
    v = 0
    for t, g in enumerate(grads, 1):
        v = 0.9 * v - falling(t) * g
        yield v


def adagrad(p, grads):
    return -LR * grads / (np.sqrt(np.cumsum(grads**2, 0)) + 1e-8)


def rmsprop(decay=0.9, first=False, centered=False):
    def reference(p, grads):
        s = m = 0
        for t, g in enumerate(grads, 1):
            s = g**2 if first and t == 1 else decay * s + (1 - decay) * g**2
            m = decay * m + (1 - decay) * g
            yield -LR * g / (np.sqrt(s - centered * m**2) + 1e-8)

    return reference


def adadelta(rho=0.9, eps=1e-6):
    def reference(p, grads):
        a = b = 0
        for g in grads:
            a = rho * a + (1 - rho) * g**2
            d = g * np.sqrt((b + eps) / (a + eps))
            b = rho * b + (1 - rho) * d**2
            yield -d

    return reference


def adam(lr=LR, b1=0.9, b2=0.999, eps=1e-8, root=0, debias=True, l2=0, decay=0, nesterov=False):
    def reference(p, grads):
        m = v = 0
        for t, g in enumerate(grads, 1):
            g = g + l2 * p
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
            mean, power = (m / (1 - b1**t), v / (1 - b2**t)) if debias else (m, v)
            if nesterov:
                mean = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
            update = -lr * (mean / (np.sqrt(power + root) + eps) + decay * p)
            p += update
            yield update

    return reference


ROOT_RATE = gx.scale_by_learning_rate(gx.inverse_time_schedule(LR, 0.5))
EQUATIONS = [
    (gx.sgd(LR), sgd()),
    (gx.sgd(gx.inverse_time_schedule(LR)), sgd(falling)),
    (gx.scale_by_schedule(gx.inverse_time_schedule(-LR)), sgd(falling)),
    (gx.sgd(gx.inverse_time_schedule(LR), 0.9), sgd(falling, 0.9)),
    (gx.sgd(LR, 0.9, nesterov=True), sgd(decay=0.9, nesterov=True)),
    (gx.momentum(gx.inverse_time_schedule(LR)), classical_momentum),
    (gx.adagrad(LR), adagrad),
    (gx.chain(gx.accumulate_squares(average=True), ROOT_RATE), adagrad),
    (gx.rmsprop(LR), rmsprop()),
    (gx.rmsprop(LR, 0.999999), rmsprop(0.999999)),
    (gx.rmsprop(LR, initial_scale="first"), rmsprop(first=True)),
    (gx.rmsprop(LR, centered=True), rmsprop(centered=True)),
    (gx.adadelta(), adadelta()),
    (gx.adadelta(rho=0.0, eps=0.1), adadelta(0.0, 0.1)),
    (gx.adam(), adam(1e-3)),
    (gx.adam(LR, 0.0, 0.0), adam(b1=0, b2=0)),
    (gx.adam(LR, b2=0.999999, eps=0.1), adam(b2=0.999999, eps=0.1)),
    (gx.adam(LR, eps=0, eps_root=0.1), adam(eps=0, root=0.1)),
    (gx.adam(LR, bias_correction=False), adam(debias=False)),
    (gx.adam(LR, nesterov=True), adam(nesterov=True)),
    (gx.chain(gx.add_decayed_weights(0.1), gx.adam(LR)), adam(l2=0.1)),
    (gx.adamw(LR, weight_decay=0.1), adam(decay=0.1)),
]


@pytest.mark.parametrize(("tx", "reference"), EQUATIONS, ids=[repr(tx) for tx, _ in EQUATIONS])
def test_follows_its_equations(tx, reference):
    assert_follows(tx, reference)


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


SHARED_WITH_OPTAX = {
    "sgd": lambda o: o.sgd(o.cosine_decay_schedule(LR, 80, 0.1)),
    "nesterov": lambda o: o.sgd(LR, 0.9, True),
    "rmsprop": lambda o: o.rmsprop(LR, eps_in_sqrt=False, momentum=0.5, bias_correction=True),
    "centred": lambda o: o.rmsprop(LR, eps=0.1, initial_scale=1.0, eps_in_sqrt=True, centered=True),
    "adadelta": lambda o: o.adadelta(0.5, weight_decay=0.1),
    "adam": lambda o: o.adam(LR),
    "mask tree": lambda o: o.adamw(LR, weight_decay=0.1, mask={"bias": False, "kernel": True}),
    "mask function": lambda o: o.adamw(LR, weight_decay=0.1, mask=matrices, nesterov=True),
    "scheduled decay": lambda o: o.adamw(LR, weight_decay=o.constant_schedule(0.1)),
    "clipped": lambda o: o.chain(o.clip_by_global_norm(3.0), o.sgd(LR)),
}


@pytest.mark.parametrize("make", SHARED_WITH_OPTAX.values(), ids=SHARED_WITH_OPTAX)
def test_matches_optax(make):
    assert_matches_optax(make(gx), make(optax))


def test_adagrad_matches_optax_given_its_defaults():
    assert_matches_optax(gx.adagrad(LR, 0.1, 1e-7, eps_in_sqrt=True), optax.adagrad(LR))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_uncorrected_first_step_is_too_large_by_root_ten(self):
        tx = gx.adam(1.0, bias_correction=False)
        update, _ = self.variant(tx.update)(jnp.ones(()), tx.init(1.0))
        assert_close(update, -(10**0.5))


@pytest.mark.parametrize("make", [gx.adam, gx.rmsprop, gx.adagrad, gx.adadelta])
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_a_huge_gradient_gives_the_usual_step(make, size):
    tx = make(1.0)
    assert_close(tx.update(size, tx.init(1.0), 1.0)[0], tx.update(10.0, tx.init(1.0), 1.0)[0])


@pytest.mark.parametrize("tx", [gx.adam(), gx.rmsprop(LR), gx.sgd(LR, 0.9), gx.sgd(LR)], ids=repr)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_gradient_is_not_hidden(tx, bad):
    assert not np.isfinite(tx.update(bad, tx.init(1.0), 1.0)[0])


def test_complex_adam_normalises_by_the_modulus():
    tx, p = gx.adam(1.0), jnp.complex64(1)
    assert_close(tx.update(jnp.complex64(3 + 4j), tx.init(p), p)[0], -0.6 - 0.8j)


def test_float64_keeps_its_precision():
    with jax.enable_x64(True):
        params, grads = problem(10, {"w": (3,)}, dtype=np.float64)
        updates, _ = trajectory(gx.adamw(LR, weight_decay=0.1), params, grads)
    assert_close(updates, np.array(list(adam(decay=0.1)(params["w"].copy(), grads["w"]))), 1e-12)


def test_centred_rmsprop_stays_finite_under_a_steady_gradient():
    g = np.linspace(0.5, 5, 100, dtype="f4")
    updates, _ = trajectory(gx.rmsprop(1.0, centered=True), g, np.tile(g, (300, 1)))
    assert np.isfinite(updates).all()
    assert (updates < 0).all()


def test_the_learning_rate_has_the_right_derivative_at_a_zero_gradient():
    def loss(lr):
        tx, p = gx.adam(lr), jnp.array([0.0, 1.0])
        return jnp.sum(gx.apply_updates(p, tx.update(2 * p, tx.init(p))[0]) ** 2)

    assert_close(jax.grad(loss)(0.1), -2 * 0.9)
