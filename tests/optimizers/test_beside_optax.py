"""The catalogue's optimizers beside Optax, and on inputs where optimizers often go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_matches_optax, problem, trajectory

pytestmark = pytest.mark.sampled

LR = 0.01
KERNEL = {"bias": False, "kernel": True}


def falling(o):
    return o.linear_schedule(0.05, 0.01, 80)


SHARED_WITH_OPTAX = {
    "adabelief": lambda o: o.adabelief(LR, 0.8, 0.9, 0.1, 0.01, 0.1, KERNEL, nesterov=True),
    "adamaxw": lambda o: o.adamaxw(LR, 0.8, 0.9, 0.1, 0.1, KERNEL),
    # Optax weights the gradient's change by `1 - b2` instead of `b2`.
    "adan": lambda o: o.adan(LR, 0.9, 0.5, 0.95, 0.1, 0.01, 0.1, KERNEL),
    "amsgrad": lambda o: o.amsgrad(LR, 0.8, 0.9, 0.1, 0.01),
    "dog": lambda o: o.scale_by_distance_over_gradients(0.01, 0.1, global_scale=-0.5),
    "fromage": lambda o: o.fromage(falling(o), 1.5),
    "lamb": lambda o: o.lamb(falling(o), 0.8, 0.9, 0.1, 0.01, 0.1, KERNEL),
    "lamb with scheduled decay": lambda o: o.lamb(LR, weight_decay=falling(o)),
    "lars": lambda o: o.lars(0.1, 0.1, KERNEL, 0.1, 0.1, KERNEL, 0.8, True),
    "lion": lambda o: o.lion(LR, 0.95, 0.98, None, 0.1, KERNEL),
    "lion refined": lambda o: o.scale_by_lion(0.5, 0.8, mode="refined"),
    "lion smooth": lambda o: o.scale_by_lion(mode="smooth", smooth_beta=2.0),
    "nadamw": lambda o: o.nadamw(LR, 0.8, 0.9, 0.1, 0.01, None, 0.1, KERNEL),
    "novograd": lambda o: o.novograd(LR, 0.8, 0.5, 0.1, 0.01, 0.1),
    "optimistic adam": lambda o: o.optimistic_adam_v2(falling(o), alpha=0.5, beta=2.0, b2=0.9),
    "radam": lambda o: o.radam(LR, 0.8, 0.9, 0.1, 0.01, 6.0, nesterov=True),
    "signum": lambda o: o.signum(LR, 0.8),
    "yogi": lambda o: o.scale_by_yogi(0.8, 0.9, 0.1, 0.01, 0.5),
}


@pytest.mark.parametrize("make", SHARED_WITH_OPTAX.values(), ids=SHARED_WITH_OPTAX)
def test_matches_optax(make):
    assert_matches_optax(make(gx), make(optax))


def capped_decay(step, rate):
    return jnp.minimum(1 - (step + 1.0) ** -rate, 0.9)


BY_AXIS = {
    "adafactor": lambda o: o.adafactor(falling(o), 3, 0.7, -2, True, 1.1, 0.5, "float32", 0.01),
    "bare adafactor": lambda o: o.adafactor(None, 3, 0.8, 0, False, None, eps=0.1, factored=False),
    "own decay": lambda o: o.scale_by_factored_rms(True, 0.8, 0, 4, 0.1, capped_decay),
    "sm3": lambda o: o.sm3(LR, 0.5, 0.1),
    "decaying sm3": lambda o: o.scale_by_sm3(0.5, 0.9),
}


@pytest.mark.parametrize("make", BY_AXIS.values(), ids=BY_AXIS)
def test_matches_optax_axis_by_axis(make):
    shapes = {"square": (3, 3), "stack": (5, 2, 4), "vector": (4,)}
    assert_matches_optax(make(gx), make(optax), shapes=shapes)


@pytest.mark.parametrize(
    ("tx", "stages"),
    [
        (gx.lamb(LR), [gx.scale_by_adam(eps=1e-6), gx.scale_by_trust_ratio()]),
        (
            gx.adafactor(LR, 2),
            [
                gx.scale_by_factored_rms(min_dim_size_to_factor=2),
                gx.clip_by_block_rms(1.0),
                gx.scale_by_param_block_rms(),
            ],
        ),
    ],
    ids=["lamb", "adafactor"],
)
def test_equals_the_chain_of_its_public_parts(tx, stages):
    params, grads = problem(20)
    parts = gx.chain(*stages, gx.scale(-LR))
    assert_close(trajectory(tx, params, grads)[0], trajectory(parts, params, grads)[0])


@pytest.mark.parametrize(
    "tx", [gx.adafactor(LR), gx.lamb(LR, weight_decay=0.1, mask=True), gx.lion(LR)], ids=repr
)
def test_needs_no_copy_of_a_parameter(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state

    p = [jax.ShapeDtypeStruct((512, 1024), np.float32)] * 2
    program = jax.jit(step, donate_argnums=(0, 1)).lower(p, jax.eval_shape(tx.init, p), p).compile()
    assert program.memory_analysis().temp_size_in_bytes < p[0].size


def test_unscaled_polyak_matches_optax():
    ours, theirs = (o.polyak_sgd(0.2, o.constant_schedule(1.0), 1.0, 0.1) for o in (gx, optax))
    assert_matches_optax(ours, theirs, extra=lambda p, g: {"value": 3 * g["bias"][0]})


def test_noise_is_drawn_as_in_optax():
    params, grads = problem(100)
    got, state = trajectory(gx.noisy_sgd(LR, 0.5, 0.3, 7), params, grads)
    want, theirs = trajectory(optax.noisy_sgd(LR, 0.5, 0.3, 7), params, grads)
    assert_close(got, want)
    np.testing.assert_array_equal(state[0].rng_key, jax.random.key_data(theirs[0].rng_key))


def test_any_form_of_a_key_starts_the_same_noise():
    for key in (3, jax.random.key(3), jax.random.PRNGKey(3)):
        np.testing.assert_array_equal(gx.add_noise(1.0, 0.0, key).init(1.0).rng_key, [0, 3])


def first(tx, param, grad, **extra):
    param, grad = np.float32(param), np.float32(grad)
    return jax.jit(lambda p, g: tx.update(g, tx.init(p), p, **extra)[0])(param, grad)


def test_adafactor_takes_a_row_without_gradient():
    grad = np.array([[0, 0], [1e4, 1e4]])
    assert_close(first(gx.adafactor(LR, 2), np.ones((2, 2)), grad), -LR * np.sign(grad))


def test_adafactor_waits_for_its_offset():
    assert_close(first(gx.adafactor(LR, decay_offset=100), 1, 3), -LR)


def test_sm3_is_adagrad_on_a_scalar():
    updates, _ = trajectory(gx.sm3(1.0, 0.0), 1.0, np.float32([3, 4]))
    assert_close(updates, np.array([-1, -0.8]))


@pytest.mark.parametrize(
    ("tx", "size"),
    [
        (gx.scale_by_trust_ratio(), 1e-37),
        (gx.scale_by_trust_ratio(), 3e38),
        (gx.clip_by_block_rms(100.0), 3e38),
        (gx.scale_by_novograd(), 3e38),
        (gx.adafactor(LR, 2), 3e38),
    ],
    ids=repr,
)
def test_normalised_steps_ignore_an_extreme_scale(tx, size):
    ones = np.ones((3, 3))
    assert_close(first(tx, 100 * ones, size * ones), first(tx, 100 * ones, 1e3 * ones))


def test_polyak_step_where_the_squared_norm_overflows():
    assert_close(first(gx.polyak_sgd(), 1, 1e25, value=1e25), -1.0)


def test_polyak_plus_stays_put_below_the_bound():
    assert first(gx.polyak_sgd(variant="sps+"), 1, 2, value=-1.0) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gx.radam(LR, threshold=3.0), "rectifier"),
        (lambda: gx.rprop(LR, eta_minus=1.2, eta_plus=0.5), "eta_minus"),
        (lambda: gx.rprop(LR, min_step_size=100.0), "max_step_size"),
        (lambda: gx.scale_by_lion(mode="soft"), "'smooth'"),
        (lambda: gx.optimistic_adam(falling(gx)), "optimistic_adam_v2"),
        (lambda: gx.add_noise(1.0, 0.5, 0.1), "key"),
        (lambda: gx.adafactor().update(np.ones(2), gx.adafactor().init(np.ones(3))), "shape"),
        (lambda: first(gx.polyak_sgd(), 1, 1), "value="),
        (lambda: first(gx.polyak_sgd(), 1, 1, value=np.ones(2)), "scalar"),
    ],
)
def test_refuses(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
