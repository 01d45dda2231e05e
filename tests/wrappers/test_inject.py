"""Hyperparameters in the state."""

import functools
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.wrappers.inject import inject_hyperparams as inject
from gradxform.wrappers.injectable import WrappedSchedule
from tests.support import assert_close, assert_matches_optax, problem, trajectory

ONE = np.ones((), "f4")


def matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


def injected(tx, params=ONE):
    return jax.eval_shape(tx.init, params).hyperparams


def test_follows_optax():
    def make(inject, lib):
        return inject(lib.adamw)(
            lib.linear_schedule(0.1, 0.01, 50), b1=lambda t: 0.9 - 0.5 / (t + 1)
        )

    assert_matches_optax(make(inject, gx), make(optax.inject_hyperparams, optax))


def test_is_a_compiled_value():
    tx = inject(gx.adam)(0.01, b1=WrappedSchedule(gx.constant_schedule(0.5)))
    assert pickle.loads(pickle.dumps(tx)) == tx
    assert tx.update.is_traceable
    assert inject(gx.adam)(0.01) == inject(gx.adam)(learning_rate=0.01) != inject(gx.adam)(0.02)
    assert repr(inject(gx.adam)(0.01)) == "inject_hyperparams(adam)(learning_rate=0.01)"
    assert repr(inject(gx.adam, "b1")()) == "inject_hyperparams(adam, static_args=('b1',))()"


@pytest.mark.parametrize(
    "factory", [gx.sgd, optax.sgd, lambda learning_rate: gx.sgd(learning_rate)]
)
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_an_integer_rate_can_be_edited(factory, wrap):
    tx = inject(factory)(learning_rate=1)
    update, state = wrap(tx.update), tx.init(ONE)
    before, state = update(ONE, state, ONE)
    state.hyperparams["learning_rate"] = 0.25
    after, state = update(ONE, state, ONE)
    assert (before, after) == (-1, -0.25)
    assert jax.typeof(state.hyperparams["learning_rate"]) == jax.typeof(ONE)


@pytest.mark.parametrize("lib", [gx, optax])
def test_mask_functions_stay_static(lib):
    params = {"bias": np.ones(1, "f4"), "kernel": np.ones((1, 1), "f4")}
    for mask in (matrices, lambda p: {"bias": False, "kernel": p["kernel"].ndim > 1}):
        tx = inject(lib.adamw)(1.0, weight_decay=0.5, mask=mask, mu_dtype=jnp.float32)
        updates, _ = trajectory(tx, params, jax.tree.map(lambda x: 0 * x[None], params))
        assert [u.item() for u in updates.values()] == [0, -0.5]


def test_sizes_flags_and_dtypes_stay_static():
    def own(rate, size, decay=0, nesterov=True, **others):
        factored = optax.scale_by_factored_rms(min_dim_size_to_factor=size)
        return gx.chain(factored, gx.trace(decay, nesterov), gx.sgd(rate, **others))

    assert set(injected(inject(own)(1, 2, momentum=0.5))) == {"rate", "decay", "momentum"}
    assert set(injected(inject(optax.lbfgs)(1.0))) == {"learning_rate"}
    assert not injected(inject(gx.apply_every)(2))
    assert not injected(inject(gx.scale_by_schedule)(gx.constant_schedule(1.0)))
    assert "b1" not in injected(inject(functools.partial(gx.adam, b2=0.5), "b1")(0.1))
    names = set(injected(inject(optax.adafactor)(0.1), np.ones((3, 3), "f4")))
    assert not names & {"min_dim_size_to_factor", "dtype_momentum", "factored"}


def test_dtypes():
    def dtype(params, **options):
        return injected(inject(gx.adam, **options)(0.1), params)["b2"].dtype

    assert dtype(ONE.astype(jnp.bfloat16)) == np.float32
    assert dtype(ONE, hyperparam_dtype=jnp.bfloat16) == jnp.bfloat16
    with jax.enable_x64(True):
        assert (dtype(np.ones(2)), dtype(ONE)) == (np.float64, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_gives_the_unwrapped_numbers(dtype):
    options = {"b2": 0.999999, "bias_correction": False}
    params, grads = problem(20, dtype=dtype)
    got, state = trajectory(inject(gx.adam)(1e-3, **options), params, grads)
    want, unwrapped = trajectory(gx.adam(1e-3, **options), params, grads)
    assert_close(*jax.tree.map(np.float32, ((got, state.inner_state), (want, unwrapped))), 1e-5)


def test_a_decay_near_one_can_be_edited_and_differentiated():
    tx = inject(gx.scale_by_rms)(0.999999, eps=0.0, initial_scale=0.0)

    def size(b2):
        state = tx.init(ONE)
        state.hyperparams["decay"] = b2
        return tx.update(ONE, state, ONE)[0]

    assert_close(jax.vmap(size)(np.array([0.999999, 0.75], "f4")), np.array([1000, 2]), 1e-5)
    b2 = np.float32(0.999999)
    assert_close(jax.grad(size)(b2), 0.5 * (1 - float(b2)) ** -1.5)


def test_a_stateful_schedule_follows_extra_arguments():
    class Sum:
        def init(self):
            return jnp.ones(())

        def update(self, state, *, value):
            return state + value

        def __call__(self, state, **extra):
            return state

    tx = inject(gx.sgd)(Sum())
    updates, state = trajectory(tx, ONE, np.ones(3, "f4"), lambda p, g: {"value": 2.0})
    assert updates.tolist() == [-1, -3, -5]
    assert (state.hyperparams["learning_rate"], state.count) == (5, 3)


def test_continues_from_an_optax_checkpoint():
    ours, theirs = inject(gx.sgd)(1, 0.5), optax.inject_hyperparams(optax.sgd)(1, 0.5)
    saved = jax.jit(theirs.update)(ONE, theirs.init(ONE))[1]
    saved.hyperparams["momentum"] = np.float32(0.25)
    loaded = flax.serialization.from_bytes(ours.init(ONE), flax.serialization.to_bytes(saved))
    assert ours.update(ONE, loaded)[0] == ours.update(ONE, saved)[0] == -1.25


def test_inside_optax_s_own():
    params, grads = problem(10)
    got, _ = trajectory(optax.inject_hyperparams(gx.adam)(0.1), params, grads)
    assert_close(got, trajectory(gx.adam(0.1), params, grads)[0])


def misspelt():
    tx = inject(gx.sgd)(0.1)
    state = tx.init(ONE)
    state.hyperparams["lr"] = 0.5
    tx.update(ONE, state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: inject(gx.adam)(0.1, b1=1.5), "inject_hyperparams > adam: `b1`"),
        (lambda: inject(lambda rate: gx.adam(rate))(-1), "learning_rate"),
        (lambda: inject(gx.adam)(0.1, b2=gx.constant_schedule(2.0)), "`b2`"),
        (lambda: inject(gx.adam, "beta"), "static_args"),
        (lambda: inject(gx.adam, hyperparam_dtype=jnp.int32), "hyperparam_dtype"),
        (lambda: inject(gx.adam(0.1)), "function that makes"),
        (misspelt, "'lr'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
