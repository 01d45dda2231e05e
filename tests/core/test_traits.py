"""The core acts on what a stage declares, be it ours or a user's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform.testing import Subject
from tests.support import assert_close

PARAMS, FIRST, SECOND = [jnp.ones(2), jnp.ones(2)], [True, False], [False, True]
DECAYING = gx.adamw(0.1, weight_decay=1.0)


def first(tx, params=PARAMS):
    return tx.update(params, tx.init(params), params)[0]


def users_sgd(yields):
    return gx.transformation(lambda: gx.lift(lambda g: -0.2 * g, yields=yields))()


@pytest.mark.parametrize(
    "freezing",
    [
        gx.freeze(FIRST),
        gx.chain(gx.clip(9.0), gx.freeze(FIRST)),
        gx.named_chain(("freeze", gx.freeze(FIRST))),
        gx.apply_if_finite(gx.freeze(lambda params: FIRST), 1),
        gx.masked(gx.freeze(True), FIRST),
        gx.partition({True: gx.freeze(True), False: gx.identity()}, FIRST),
        gx.selective_transform(gx.clip(9.0), freeze_mask=FIRST),
    ],
)
def test_frozen_means_frozen_wherever_it_stands(freezing):
    frozen, trained = first(gx.chain(freezing, gx.add_noise(1e-9, 0.0), DECAYING))
    assert not frozen.any()
    assert_close(trained, np.full(2, -0.2))


@pytest.mark.parametrize("yields", [None, "step"])
def test_masked_optimizers_that_cover_all_leaves_are_accepted(yields):
    tx = gx.chain(gx.masked(gx.sgd(0.1), FIRST), gx.masked(users_sgd(yields), SECOND))
    assert_close(first(tx), [np.full(2, -0.1), np.full(2, -0.2)])


@pytest.mark.parametrize(
    "tx",
    [
        gx.masked(users_sgd("step"), FIRST),
        gx.chain(gx.masked(gx.sgd(0.1), FIRST), gx.masked(gx.scale_by_adam(), SECOND)),
        gx.chain(gx.masked(gx.sgd(0.1), FIRST), gx.trace(0.9)),
        gx.compensate_rounding(gx.masked(gx.adam(), FIRST)),
        gx.partition({0: gx.masked(gx.adam(), lambda params: FIRST)}, 0),
    ],
)
def test_a_leaf_that_no_stage_makes_a_step_of_is_refused(tx):
    with pytest.raises(ValueError, match=r"params\[1\].*climbs"):
        tx.init(PARAMS)


def test_a_misspelt_role_is_refused():
    with pytest.raises(ValueError, match="`yields` must be one of"):
        users_sgd("steps")


def test_a_guard_leaks_no_tracer_into_a_jitted_helper():
    adam = gx.stage(gx.adam(0.1))
    helper = jax.jit(lambda g, state, params: adam.update(g, state, params))

    @gx.transformation
    def mine():
        return gx.GradientTransformation(adam.init, lambda *args: helper(*args))

    for tx in gx.apply_if_finite(mine(), 3), mine():
        assert_close(first(tx)[0], np.full(2, -0.1))


@pytest.mark.parametrize("tx", [gx.adam(), gx.MultiSteps(gx.adam(), 1), gx.prodigy(), gx.muon(0.1)])
def test_any_stage_keeps_its_state_behind_a_closed_gate(tx):
    state = tx.init(PARAMS)
    gated = jax.jit(lambda gate: gx.stage(tx).update(PARAMS, state, PARAMS, only_if=gate)[1])
    assert_close(gated(False), state, 0)
    assert_close(gated(True), tx.update(PARAMS, state, PARAMS)[1])


def test_sam_does_not_climb_in_a_frozen_leaf():
    frozen, trained = first(gx.sam(gx.chain(gx.freeze(FIRST), DECAYING), gx.sgd(0.5)))
    assert (frozen[0], trained[0]) == (0, 0.5)


@gx.transformation
def halved(inner, declares: bool):
    inner = gx.stage(inner)

    def update(updates, state, params=None, **extra):
        updates, state = inner.update(updates, state, params, **extra)
        return gx.extend.map_updates(lambda u: u / 2, updates, params), state

    return (inner.wrapped if declares else gx.GradientTransformation)(inner.init, update)


@pytest.mark.parametrize("declares", [True, False])
def test_a_users_wrapper_hides_no_fault_and_loses_no_step(declares):
    with pytest.raises(ValueError, match="climbs"):
        halved(gx.masked(gx.sgd(0.1), FIRST), declares).init(PARAMS)
    tx = gx.chain(halved(gx.scale_by_adam(), declares), gx.scale_by_learning_rate(0.1))
    assert_close(gx.current_learning_rate(tx, tx.init(PARAMS)), 0.1)
    subject = Subject(halved(gx.compensate_rounding(gx.sgd(1e-3)), declares))
    end, _ = subject.run(jnp.full(512, 1.5, jnp.bfloat16), jnp.ones((400, 512)))
    assert np.asarray(end, float).mean() == pytest.approx(1.3, abs=0.01)


def test_a_reset_keeps_the_state_compressed():
    tx = gx.compress_state(gx.lookahead(gx.adam(), 2, 0.5, reset_state=True))
    subject = Subject(tx, wrap_params=gx.LookaheadParams.init_synced)
    _, state = subject.run(jnp.ones((64, 64)), jnp.ones((2, 64, 64)))
    assert not state.fast_state[0].mu.codes.any()
