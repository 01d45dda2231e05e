"""L-BFGS and the line searches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.optimizers.curvature.linesearch import value_and_grad_from_state
from tests.support import assert_close, layout

RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(40, 4)), RNG.choice([-1.0, 1.0], 40)
START = np.array([-1.2, 1.0, 0.5, -0.7])


def quadratic(x):
    return jnp.sum((FEATURES @ (x * np.array([1, 3, 10, 30])) - LABELS) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(x):
    return jnp.mean(jax.nn.softplus(-LABELS * (FEATURES @ (5 * x))))


def any_loss(x, which):
    return jax.lax.switch(which, [quadratic, rosenbrock, logistic], x)


def minimise(tx, loss, x, steps, **extra):
    """The parameters and the state after each step."""

    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(loss)(x, **extra)
        grad = grad.conj()
        u, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss, **extra)
        return (x + u, state), (x + u, state)

    return jax.lax.scan(step, (x, tx.init(x)), length=steps)[1]


METHODS = {
    "lbfgs": lambda lib: lib.lbfgs(memory_size=3),
    "zoom": lambda lib: lib.chain(
        lib.sgd(0.1), lib.scale_by_zoom_linesearch(15, 3.0, curv_rtol=0.1, approx_dec_rtol=None)
    ),
    "backtracking": lambda lib: lib.chain(
        lib.sgd(0.01), lib.scale_by_backtracking_linesearch(40, 0.1, store_grad=True)
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_follows_optax(name):
    ours, theirs = METHODS[name](gx), METHODS[name](optax)
    start = START.astype("f4")
    assert layout(ours.init(start)) == layout(theirs.init(start))
    with jax.enable_x64(True):
        runs = [
            jax.jit(functools.partial(minimise, tx, any_loss, START, 12)) for tx in (ours, theirs)
        ]
        for which in range(3):
            got, want = jax.device_get([run(which=which) for run in runs])
            if which == 0:
                # On a parabola Optax's cubic is rounding noise, which can cost it another trial.
                got, want = (
                    [x for x in jax.tree.leaves(t) if x.dtype == float] for t in (got, want)
                )
            assert_close(got, want, 1e-6)


def test_complex_parameters_follow_optax():
    def loss(z):
        return jnp.sum(abs(z * jnp.array([1, 2j, 3]) - 1j) ** 4)

    z = np.array([1 + 2j, -1j, 0.5], "c8")
    got, want = (
        jax.jit(lambda lib=lib: minimise(lib.lbfgs(), loss, z, 5))() for lib in (gx, optax)
    )
    assert_close(got, want, 1e-3)


@pytest.mark.parametrize("is_scaled", [True, False])
def test_direction_is_that_of_dense_bfgs(is_scaled):
    points = np.random.default_rng(1).normal(size=(9, 4)).astype("f4")
    grads = (points @ FEATURES.T @ FEATURES / 20 + points**3).astype("f4")
    tx = gx.scale_by_lbfgs(3, is_scaled)

    def step(state, item):
        return tx.update(item[0], state, item[1])[::-1]

    def split(x):
        return {"a": x[..., 0], "b": x[..., 1:]}

    got = jax.lax.scan(step, tx.init(split(points[0])), (split(grads), split(points)))[1]
    all_s, all_y = (np.diff(x.astype(float), axis=0) for x in (points, grads))
    want = []
    for k, g in enumerate(grads.astype(float)):
        s, y = all_s[k - 1], all_y[k - 1]
        gamma = s @ y / (y @ y) if k else min(1, 1 / np.linalg.norm(g))
        inverse = np.eye(4) * (gamma if is_scaled else 1)
        for s, y in zip(all_s[:k][-3:], all_y[:k][-3:], strict=True):
            v = np.eye(4) - np.outer(y, s) / (s @ y)
            inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
        want.append(inverse @ g)
    assert_close(got, split(np.array(want)))


def along_gradient(search, sizes):
    """For directions of many lengths: the step size, and the loss and slope at any step size."""
    x = START.astype("f4")

    def one(size):
        value, grad = jax.value_and_grad(rosenbrock)(x)
        u, extra = -size * grad, {"value": value, "grad": grad, "value_fn": rosenbrock}
        return u, search.update(u, search.init(x), x, **extra)[1].learning_rate

    u, steps = (np.asarray(y, float) for y in jax.jit(jax.vmap(one))(sizes))

    def loss(a):
        y = (START + a[:, None] * u).T
        return np.sum(100 * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2, 0)

    return steps, loss, lambda a: loss(a + 1e-20j).imag / 1e-20


def test_zoom_meets_the_strong_wolfe_conditions():
    search = gx.scale_by_zoom_linesearch(40, slope_rtol=0.05, curv_rtol=0.1)
    a, loss, slope = along_gradient(search, np.logspace(-7, 0, 30))
    assert np.all(loss(a) <= loss(0 * a) + 0.05 * a * slope(0 * a))
    assert np.all(abs(slope(a)) <= 0.1 * abs(slope(0 * a)))


def test_backtracking_takes_the_first_step_that_meets_armijo():
    search = gx.scale_by_backtracking_linesearch(40, 0.3, 0.5)
    a, loss, slope = along_gradient(search, np.logspace(-2, 1, 30))
    assert np.all(loss(a) <= loss(0 * a) + 0.3 * a * slope(0 * a))
    assert np.all(loss(2 * a) > loss(0 * a) + 0.3 * 2 * a * slope(0 * a))


def test_approximate_decrease_sees_through_rounding():
    def loss(x):
        return 1e6 + jnp.sum(jnp.array([1.0, 10.0]) * x**2)

    x = jax.jit(lambda: minimise(gx.lbfgs(), loss, jnp.array([0.01, 0.01]), 10)[0])()
    assert np.abs(x[-1]).max() < 1e-6


def test_relative_slack_loosens_a_negative_loss_too():
    tx = gx.chain(gx.sgd(0.1), gx.scale_by_backtracking_linesearch(9, rtol=0.1))
    x = jax.jit(lambda: minimise(tx, lambda x: x**2 - 100, jnp.ones(()), 1)[0])()
    assert_close(x, np.array([0.8]))


@pytest.mark.parametrize(
    "search", [gx.scale_by_zoom_linesearch(3), gx.scale_by_backtracking_linesearch(3)], ids=repr
)
def test_recovers_after_a_loss_that_is_not_finite(search):
    @jax.jit
    def step(state, offset):
        extra = {"value": 1.0, "grad": 2.0, "value_fn": lambda x: x**2 + offset}
        return search.update(-1.0, state, 1.0, **extra)

    u, state = step(search.init(1.0), np.nan)
    assert (u, state.value) == (0, 1)
    assert step(state, 0.0)[0] == -1


def test_value_and_grad_are_reused():
    def loss(x, shift):
        return jnp.sum((x - shift) ** 4)

    tx, x = gx.lbfgs(), START.astype("f4")
    fetch = jax.jit(lambda x, state: value_and_grad_from_state(loss)(x, 1.0, state=state))
    direct = jax.jit(jax.value_and_grad(loss))
    value, grad = fetch(x, tx.init(x))
    assert_close((value, grad), direct(x, 1.0))
    u, state = tx.update(grad, tx.init(x), x, value=value, grad=grad, value_fn=loss, shift=1.0)
    assert_close(fetch(0 * x, state), direct(x + u, 1.0))
    narrow = x.astype(jnp.bfloat16)
    assert_close(fetch(narrow, state)[0], np.float32(direct(narrow, 1.0)[0]), 1e-2)


def test_refusals():
    tx, x = gx.lbfgs(), np.ones(2, "f4")
    state, extra = tx.init(x), {"value": 2.0, "grad": x, "value_fn": lambda x: x.sum()}
    for name in extra:
        with pytest.raises(ValueError, match=f"needs `{name}`"):
            tx.update(x, state, x, **{key: v for key, v in extra.items() if key != name})
    with pytest.raises(ValueError, match="btach"):
        tx.update(x, state, x, **extra, btach=1)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(x, state, **extra)
    with pytest.raises(ValueError, match="store_grad=True"):
        value_and_grad_from_state(jnp.sum)(x, state=gx.scale_by_backtracking_linesearch(3).init(x))
    with pytest.raises(ValueError, match="`decrease_factor` must be"):
        gx.scale_by_backtracking_linesearch(3, decrease_factor=1.0)
