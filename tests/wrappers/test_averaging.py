"""Averaged weights, and the weights to evaluate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, problem, sampled

SGD = gx.sgd(0.1, momentum=0.5)
DECAY = gx.linear_schedule(0.5, 0.9, 4)
STEPS = 12


def history(tx, params, grads):
    """The parameters and the weights to evaluate, after each call."""

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        params = gx.apply_updates(carry[0], updates)
        return (params, state), (params, gx.eval_params(state, params))

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[1])(params, grads)


def averages(first, path, steps):
    average, made, rows = first.astype(float), 0, []
    for k, p in enumerate(np.asarray(path, float)):
        if k in steps:
            decay = 0.5 + 0.1 * min(made, 4)
            average, made = decay * average + (1 - decay) * p, made + 1
        rows.append(average)
    return np.array(rows)


def averaged(tx):
    return gx.average_params(tx, DECAY)


ALL, THIRDS, FINITE = range(STEPS), range(2, STEPS, 3), {*range(STEPS)} - {4}
CASES = [
    (averaged(gx.chain(gx.clip(1.0), gx.MultiSteps(SGD, 3), gx.scale(0.5))), THIRDS),
    (gx.MultiSteps(averaged(SGD), 3), THIRDS),
    (averaged(optax.MultiSteps(optax.sgd(0.1), 3)), THIRDS),
    (averaged(gx.apply_if_finite(SGD, 3)), FINITE),
    (gx.apply_if_finite(averaged(SGD), 3), FINITE),
    (averaged(gx.with_loss_scaling(gx.skip_spikes(SGD), 1.0)), FINITE),
    (gx.chain(averaged(gx.sgd(gx.linear_schedule(0.1, 0.0, 5))), gx.scale(2.0)), ALL),
    (averaged(gx.groups({"bias": gx.MultiSteps(SGD, 3)}, gx.set_to_zero())), THIRDS),
    (averaged(gx.chain(gx.freeze(gx.select("kernel")), gx.sgd(0.1), gx.apply_every(3))), THIRDS),
    (averaged(gx.conditionally_mask(SGD, lambda step: step % 3 == 2)), THIRDS),
    (gx.flatten(gx.compress_state(averaged(gx.schedule_free_sgd(0.1)))), ALL),
    (gx.split_real_and_imaginary(averaged(SGD)), ALL),
]


@pytest.mark.parametrize(("tx", "steps"), sampled(CASES, 4))
def test_the_average_moves_at_each_step_and_only_then(tx, steps):
    params, grads = problem(STEPS)
    if steps is FINITE:
        grads["bias"][4] = np.nan
    path, got = history(tx, params, grads)
    assert_close(got, {key: averages(p, path[key], steps) for key, p in params.items()})


def test_the_average_of_bfloat16_parameters_keeps_small_changes():
    tx, params = gx.average_params(gx.sgd(1.0), 0.999), jnp.ones(3, jnp.bfloat16)
    grads = np.zeros((300, 3), jnp.bfloat16)
    grads[0] = -1
    _, got = history(tx, params, grads)
    assert got.dtype == jnp.bfloat16
    assert_close(got[-1].astype("f4"), np.full(3, 2 - 0.999**300), 4e-3)


@pytest.mark.wide
def test_schedule_free_beside_frozen_leaves():
    params, grads = problem(STEPS)
    inner = gx.apply_if_finite(gx.schedule_free_sgd(0.1), 1)
    _, got = history(gx.groups({"bias": inner}, gx.set_to_zero()), params, grads)
    iterates = params["bias"] - 0.1 * grads["bias"].cumsum(0)
    assert_close(got["bias"][-1], iterates.mean(0))
    np.testing.assert_array_equal(got["kernel"][-1], params["kernel"])


@pytest.mark.wide
def test_lookahead_is_evaluated_at_its_slow_weights_unless_it_is_averaged():
    params, grads = problem(STEPS)
    both, tx = gx.LookaheadParams.init_synced(params), gx.lookahead(SGD, 5, 0.5)
    path, got = history(tx, both, grads)
    assert_close(got, path.slow)
    path, got = history(averaged(tx), both, grads)
    assert_close(got["bias"], averages(params["bias"], path.fast["bias"], ALL))


@pytest.mark.wide
@pytest.mark.usefixtures("on_cpu")
def test_the_average_takes_no_copy_of_the_parameters():
    tx, params = averaged(gx.adam(0.1)), jax.ShapeDtypeStruct((256, 256), "f4")

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < params.size


def test_another_models_parameters_are_refused():
    state = averaged(SGD).init({"kernel": jnp.ones(2)})
    with pytest.raises(ValueError, match="eval_params: `state` has a leaf 'kernel'"):
        gx.eval_params(state, {"params": {"kernel": jnp.ones(2)}})
