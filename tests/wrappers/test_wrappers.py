"""Masks, accumulation, guards and packing."""

import dataclasses
import enum
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import SHAPES, assert_close, assert_matches_optax, problem, trajectory

MASK = {"bias": True, "kernel": False}
OTHER = {"bias": False, "kernel": True}

SHARED_WITH_OPTAX = {
    "masked": lambda o: o.chain(o.masked(o.scale_by_adam(), MASK), o.scale(-0.1)),
    "two masked": lambda o: o.chain(o.masked(o.adam(0.1), MASK), o.masked(o.sgd(0.1), OTHER)),
    "partition": lambda o: o.partition({0: o.adam(0.1), 1: o.sgd(0.1)}, {"bias": 1, "kernel": 0}),
    "freeze": lambda o: o.chain(o.adam(0.1), o.freeze(MASK)),
    "selective": lambda o: o.selective_transform(o.adamw(0.1), freeze_mask=MASK),
    "named_chain": lambda o: o.named_chain(("first", o.trace(0.5)), ("second", o.adam(0.1))),
    "flatten": lambda o: o.flatten(o.adamw(0.1)),
    "apply_if_finite": lambda o: o.apply_if_finite(o.adamw(0.1), 2),
    "MultiSteps": lambda o: o.MultiSteps(o.adamw(0.1), 3),
    "MultiSteps sum": lambda o: o.MultiSteps(o.sgd(0.1), lambda step: 1 + step, False),
    "MultiSteps skipping": lambda o: o.MultiSteps(
        o.sgd(0.1), 3, True, functools.partial(o.skip_large_updates, max_squared_norm=50.0)
    ),
    "MultiSteps finite": lambda o: o.MultiSteps(o.sgd(0.1), 4, False, o.skip_not_finite),
}


@pytest.mark.parametrize("make", SHARED_WITH_OPTAX.values(), ids=SHARED_WITH_OPTAX)
def test_matches_optax(make):
    assert_matches_optax(make(gx), make(optax))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda o, tx: o.apply_if_finite(tx, 2),
        lambda o, tx: o.MultiSteps(tx, 2),
        lambda o, tx: o.partition({"a": tx}, "a"),
        lambda o, tx: o.chain(o.clip(1.0), tx),
    ],
)
def test_either_librarys_wrapper_takes_the_others_optimizer(wrap):
    for outer, inner in [(gx, optax), (optax, gx)]:
        assert_matches_optax(wrap(outer, inner.adamw(0.1)), wrap(optax, optax.adamw(0.1)), 10)


@pytest.mark.parametrize(
    "tx",
    [
        gx.masked(gx.sgd(0.1), MASK),
        gx.masked(gx.chain(gx.scale_by_adam(), gx.scale(-0.1)), lambda params: MASK),
        gx.chain(gx.clip_by_global_norm(1.0), gx.masked(gx.adam(), MASK), gx.scale(0.5)),
        gx.MultiSteps(gx.masked(gx.adam(), MASK), 2),
    ],
)
def test_a_masked_optimizer_may_not_climb(tx):
    with pytest.raises(ValueError, match=r"params\['kernel'\].*partition"):
        tx.init(problem(1)[0])


def test_labels_may_be_a_callable_tree():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        w: object

        def __call__(self, x):
            return self.w * x

    tx = gx.partition({"a": gx.sgd(0.1)}, Layer("a"))
    assert_close(tx.update(Layer(1.0), tx.init(Layer(1.0)))[0].w, -0.1)


def test_masked_extra_arguments():
    def update(updates, state, params=None, *, grad, value):
        return jax.tree.map(lambda g: value * g, grad), state

    inner = gx.GradientTransformation(lambda p: (), update)
    tx, p = gx.masked(inner, MASK, mask_compatible_extra_args=True), {"bias": 1.0, "kernel": 1.0}
    assert tx.update(p, tx.init(p), p, grad=p, value=3.0)[0] == {"bias": 3.0, "kernel": 1.0}


INNERS = {
    "ours": gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(gx.linear_schedule(0.1, 0.0, 9))),
    "uncompiled": gx.adamw(lambda count: 0.1 / (count + 1)),
    "optax": optax.adamw(0.1),
    "nested": gx.apply_if_finite(gx.MultiSteps(gx.lamb(0.1), 2), 9),
}


@pytest.mark.parametrize("inner", INNERS.values(), ids=INNERS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_skipped_step_leaves_no_trace(inner, bad):
    params, grads = problem(6)
    spoiled = jax.tree.map(lambda g: np.insert(g, 3, 1.0, 0), grads)
    spoiled["bias"][3, 0] = bad
    got, state = trajectory(gx.apply_if_finite(inner, 1), params, spoiled)
    want, inner_state = trajectory(inner, params, grads)
    assert_close(got, jax.tree.map(lambda u: np.insert(u, 3, 0.0, 0), want))
    assert_close(state.inner_state, inner_state)
    assert (state.notfinite_count, state.total_notfinite) == (0, 1)


def test_apply_if_finite_gives_up_eagerly_too():
    tx = gx.apply_if_finite(optax.sgd(1.0), 1)
    first, state = tx.update(np.nan, tx.init(1.0))
    assert first == 0
    assert np.isnan(tx.update(np.nan, state)[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_multisteps_recovers(bad):
    grads = np.array([bad, 1, 2, 4], "f4")
    guarded = gx.MultiSteps(gx.apply_if_finite(gx.sgd(1.0), 5), 2)
    np.testing.assert_array_equal(trajectory(guarded, 1.0, grads)[0], [0, 0, 0, -3])
    skipping = gx.MultiSteps(gx.sgd(1.0), 2, should_skip_update_fn=gx.skip_not_finite)
    np.testing.assert_array_equal(trajectory(skipping, 1.0, grads)[0], [0, 0, -1.5, 0])


def test_multisteps_runs_the_optimizer_only_when_it_emits():
    runs = []

    def update(updates, state, params=None):
        jax.debug.callback(lambda: runs.append(1))
        return updates, state

    tx = gx.MultiSteps(gx.GradientTransformation(lambda p: (), update), 4)
    updates, state = trajectory(tx, 1j, np.full(8, 2j, "c8"))
    jax.effects_barrier()
    assert len(runs) == 2
    assert updates[-1] == 2j
    assert tx.has_updated(state)
    assert isinstance(tx, gx.MultiSteps)


@pytest.mark.parametrize("inner", [gx.lamb(0.1), gx.adafactor(0.1), INNERS["ours"], gx.lars(0.1)])
def test_flatten_changes_no_numbers(inner):
    params, grads = problem(5, {**SHAPES, "large": (130, 128), "scalar": ()})
    params["bias"] = params["bias"].astype(jnp.bfloat16)
    got, want = (trajectory(tx, params, grads)[0] for tx in (gx.flatten(inner), inner))
    chex.assert_trees_all_equal_dtypes(got, want)
    chex.assert_trees_all_close(got, want, rtol=1e-5, atol=1e-7)


def test_flatten_packs_only_small_leaves():
    mu = gx.flatten(gx.adam()).init(problem(1, {**SHAPES, "large": (5000,)})[0])[0].mu
    assert [leaf.shape for leaf in jax.tree.leaves(mu)] == [(15,), (5000,)]


def test_flatten_of_many_leaves_also_under_vmap():
    params, grads = problem(2, {f"leaf{k}": (k % 4, 2) for k in range(20)})
    plain, flat = gx.adamw(0.1), gx.flatten(gx.adamw(0.1))
    got, want = (
        jax.jit(jax.vmap(lambda g, tx=tx: tx.update(g, tx.init(params), params)[0]))(grads)
        for tx in (flat, plain)
    )
    chex.assert_trees_all_close(got, want, rtol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        *(make(0.1) for make in (gx.prodigy, gx.momo, gx.madgrad, gx.adafactor, gx.muon, gx.rprop)),
        gx.polyak_sgd(),
        gx.lbfgs(),
        gx.scale_by_schedule(gx.linear_schedule(0.0, -0.1, 10)),
        gx.inject_hyperparams(gx.adam)(0.1),
    ],
    ids=lambda tx: tx.update.name,
)
def test_every_kind_of_optimizer_is_known_to_descend(tx):
    params, _ = problem(1)
    with pytest.raises(ValueError, match="partition"):
        gx.masked(tx, OTHER).init(params)
    for other in (gx.sgd(0.1), gx.scale(0.0)):
        jax.eval_shape(gx.chain(gx.masked(tx, OTHER), gx.masked(other, MASK)).init, params)


def test_a_masked_optimizer_is_found_inside_inject_hyperparams():
    with pytest.raises(ValueError, match="partition"):
        gx.inject_hyperparams(lambda rate: gx.masked(gx.sgd(rate), MASK))(0.1).init(problem(1)[0])


@pytest.mark.parametrize("labels", [list(enum.Enum("Group", "A B")), [1.0, 0.5], [True, "x"]])
def test_any_hashable_is_a_label(labels):
    tx = gx.partition(dict(zip(labels, [gx.sgd(1.0), gx.sgd(2.0)], strict=True)), labels)
    assert_close(tx.update([1.0, 1.0], tx.init([1.0, 1.0]))[0], [-1.0, -2.0])


def test_a_mask_of_zeros_and_ones():
    tx = gx.add_decayed_weights(-0.5, [1.0, jnp.array(0)])
    assert_close(tx.update([1.0, 1.0], tx.init([1.0, 1.0]), [1.0, 1.0])[0], [0.5, 1.0])


def test_named_chain_runs_in_the_order_given():
    tx = gx.named_chain(("z", gx.clip(1.0)), ("a", gx.scale(3.0)))
    assert tx.update(2.0, tx.init(1.0))[0] == 3


def test_accumulation_under_vmap_runs_its_optimizer_only_when_some_member_is_due():
    runs = []

    def counted(updates, params):
        jax.debug.callback(lambda: runs.append(1))
        return updates

    def optimizer(k):
        return gx.MultiSteps(gx.chain(gx.stateless(counted), gx.adamw(0.1)), lambda step: k)

    params, grads = problem(12)
    lengths = jnp.array([3, 4])
    together = jax.block_until_ready(
        jax.vmap(lambda k: trajectory(optimizer(k), params, grads))(lengths)
    )
    jax.effects_barrier()
    assert len(runs) == 6  # At calls 3, 4, 6, 8, 9 and 12.
    for index, k in enumerate(lengths):
        member = jax.tree.map(lambda x, index=index: x[index], together)
        assert_close(member, trajectory(optimizer(k), params, grads), 1e-5)


def test_calls_between_steps_change_no_bit_of_the_parameters():
    params = jnp.array([-0.0, 0.0, 1.5])
    tx = gx.MultiSteps(gx.adamw(0.1), 2)
    updates, _ = tx.update(jnp.ones(3), tx.init(params), params)
    assert np.asarray(gx.apply_updates(params, updates)).tobytes() == np.asarray(params).tobytes()
