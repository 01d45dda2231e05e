"""A large leaf's arithmetic is rearranged to spare temporaries, which must change no number."""

import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.jaxpr import without_rewrites
from tests.support import assert_close, problem

pytestmark = pytest.mark.sampled

SHAPES = {"large": (256, 128), "small": (3,)}
ADAMW = gx.adamw(0.1, weight_decay=0.1, eps=0.01)
CLIP = gx.clip_by_global_norm(100.0)


def is_odd(step):
    return step % 2 == 1


REARRANGED = {
    "schedule_free": gx.chain(CLIP, gx.schedule_free_adamw(0.1, eps=0.01, weight_decay=0.1)),
    "dadapt_adamw": gx.dadapt_adamw(eps=0.01, estim_lr0=0.1),
    "mars": gx.mars(0.1, eps=0.01, max_norm=100.0),
    "optimistic Adam": gx.optimistic_adam_v2(0.1, eps=0.01),
    "sm3": gx.sm3(0.1, eps=0.01),
    "lookahead": gx.lookahead(ADAMW, 2, 0.5),
    "conditionally_transform": gx.conditionally_transform(ADAMW, is_odd),
    "an update from old state": gx.conditionally_mask(gx.optimistic_gradient_descent(0.1), is_odd),
    "sam": gx.sam(ADAMW, gx.chain(gx.normalize(), gx.sgd(0.05))),
}


def train(tx, params, grads):
    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        return (gx.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), grads)[0]


def results_and_derivatives(tx, params, grads):
    def total(grads):
        end = train(tx, params, grads)
        return sum(leaf.sum() for leaf in jax.tree.leaves(end[0])), end

    return jax.jit(jax.grad(total, has_aux=True))(grads)


@pytest.mark.parametrize("name", REARRANGED)
def test_results_and_derivatives_are_those_of_the_plain_arithmetic(name):
    params, grads = problem(4, SHAPES)
    if name == "lookahead":
        params = gx.LookaheadParams.init_synced(params)
    got = results_and_derivatives(REARRANGED[name], params, grads)
    with without_rewrites():
        assert_close(got, results_and_derivatives(REARRANGED[name], params, grads), 1e-3)


@pytest.mark.parametrize("tx", [gx.schedule_free_adamw(), gx.prodigy(), gx.mars(0.1)])
def test_a_skipped_step_leaves_the_state_alone(tx):
    params, grads = problem(3, SHAPES)
    grads["large"][1, 0, 0] = np.nan
    run = jax.jit(train)
    end, state = run(gx.apply_if_finite(tx, 1), params, grads)
    want = run(tx, params, jax.tree.map(lambda g: g[::2], grads))
    assert_close((end, state.inner_state), want, 1e-3)


def test_a_branch_that_is_not_taken_spoils_no_derivative():
    params, grads = problem(1, SHAPES)
    tx = gx.conditionally_transform(optax.rmsprop(0.1, eps_in_sqrt=False), is_odd)

    def total(state):
        return tx.update(jax.tree.map(lambda g: g[0], grads), state, params)[0]["large"].sum()

    slopes = jax.jit(jax.grad(total, allow_int=True))(tx.init(params))
    assert not slopes.inner_state[0].nu["large"].any()  # That of `sqrt` at zero is infinite.


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_no_barriers(platform):
    params = {"large": jax.ShapeDtypeStruct(SHAPES["large"], "f4")}
    tx = gx.cautious(gx.schedule_free_adamw())
    traced = jax.jit(lambda p: tx.update(p, tx.init(p), p)).trace(params)
    assert "barrier" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "barrier" not in traced.lower(lowering_platforms=(platform,)).as_text()
