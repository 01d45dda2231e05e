"""`sharded`, and what happens inside `shard_map` without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import gradxform as gx
from tests.sharding.test_placing import (
    FACTORED,
    INT8,
    SPECS,
    P,
    adding,
    collectives,
    first_step,
    on_grid,
    stepper,
)
from tests.support import assert_close, needs_devices, problem

pytestmark = pytest.mark.sampled

SMALL = {"bias": (4,), "kernel": (8, 4)}
CLIP = gx.clip_by_global_norm(1.0)


def inside(function, in_specs, out_specs, shape=(2, 2), **options):
    mesh = on_grid(AxisType.Auto, P(), shape).mesh
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


def once(tx, **extra):
    return lambda params, grads: tx.update(grads, tx.init(params), params, **extra)[0]


def two_steps(tx, params, grads, specs=SPECS, kind=AxisType.Auto, **options):
    """With `init` outside `shard_map`, beside the same steps on one device."""
    wrapped, shardings = gx.sharded(tx, specs), on_grid(kind, specs)
    want, placed = (params, tx.init(params)), jax.device_put((params, grads), (shardings,) * 2)
    split = specs, jax.tree.map(lambda s: s.spec, gx.state_shardings(wrapped, placed[0]))
    mesh = shardings["kernel"].mesh
    step = jax.jit(
        jax.shard_map(
            adding(wrapped), mesh=mesh, in_specs=(split, specs), out_specs=split, **options
        )
    )
    got, alone = (placed[0], wrapped.init(placed[0])), jax.jit(adding(tx))
    for _ in range(2):
        got, want = step(got, placed[1]), alone(want, grads)
    return got, want


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (FACTORED, {"kind": AxisType.Explicit}),
        (gx.chain(CLIP, INT8), {"check_vma": False}),
        (gx.flatten(gx.lamb(0.01)), {"specs": {"bias": P(), "kernel": P(("y", "x"))}}),
        (gx.shampoo(0.01, block_size=32), {"specs": {"bias": P(), "kernel": P(None, "y")}}),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.lars(0.1)), {}),
    ],
    ids=["explicit", "unchecked int8", "two axes", "shampoo", "optax"],
)
def test_state_made_outside(tx, options):
    got, want = two_steps(tx, *first_step(), **options)
    assert_close(got[0], want[0], 2e-3)


def test_rounding_noise_is_global_and_replicas_stay_identical():
    params, grads = first_step(dtype=jnp.bfloat16)
    specs, tx = {"bias": P(), "kernel": P("x")}, gx.sgd(1e-3, 0.9, accumulator_dtype=jnp.bfloat16)
    got, want = two_steps(tx, params, grads, specs)
    assert np.mean(got[0]["kernel"] != params["kernel"]) > 0.1
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        for shard in ours.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(theirs)[shard.index])


def test_one_bad_shard_stops_every_device():
    params, grads = first_step(SMALL)
    grads["kernel"][7, 3] = np.nan
    (got, state), _ = two_steps(gx.apply_if_finite(gx.adam(0.1), 5), params, grads)
    assert_close(got, params, 0)
    assert [int(shard.data) for shard in state.total_notfinite.addressable_shards] == [2] * 4


def test_derivatives_are_those_of_one_device():
    params, grads = first_step(SMALL)
    grads["bias"] *= 0  # Only a custom derivative is finite here.
    tx = gx.chain(gx.scale_by_rms(eps=0.1, eps_in_sqrt=False), gx.scale_by_trust_ratio())

    def slope(update):
        return jax.jit(jax.grad(lambda *x: gx.tree.sum(update(*x)), (0, 1)))(params, grads)

    assert_close(
        slope(inside(once(gx.sharded(tx, SPECS)), (SPECS, SPECS), SPECS)), slope(once(tx)), 1e-3
    )


def test_an_axis_that_no_spec_names_holds_separate_models():
    _, stack = problem(2, SMALL)
    tx, specs = gx.MultiSteps(gx.chain(CLIP, gx.lamb(0.1)), 1), {"bias": P(), "kernel": P("y")}
    stacked = {"bias": P("x"), "kernel": P("x", "y")}

    def own(stack):
        model = jax.tree.map(lambda x: x[0], stack)
        return jax.tree.map(lambda x: x[None], once(gx.sharded(tx, specs))(model, model))

    assert_close(inside(own, (stacked,), stacked)(stack), jax.vmap(once(tx))(stack, stack))
    alone = inside(once(gx.sharded(CLIP, P())), P("x"), P("x"))(*[np.full(8, 3.0, "f4")] * 2)
    np.testing.assert_allclose(alone, 0.5, rtol=1e-6)


def test_a_second_wrapper_changes_nothing():
    twice = once(gx.sharded(gx.chain(gx.sharded(CLIP, SPECS)), SPECS))
    arguments = first_step(SMALL)
    assert_close(inside(twice, (SPECS, SPECS), SPECS)(*arguments), once(CLIP)(*arguments))


@needs_devices
def test_pmap_with_averaged_gradients():
    params, stack = problem(4, SMALL)
    update = once(gx.chain(CLIP, gx.lamb(0.1)))
    got = jax.pmap(lambda g: update(params, jax.lax.pmean(g, "i")), "i")(stack)
    want = update(params, jax.tree.map(lambda g: g.mean(0), stack))
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], got), want)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (INT8, []),
        (gx.sharded(INT8, P("x")), []),
        (gx.sharded(gx.chain(CLIP, INT8), P("x")), ["all-reduce"]),
    ],
    ids=["plain", "elementwise", "clipped"],
)
def test_no_needless_communication(tx, expected):
    step = inside(once(tx), P("x"), P("x"), (4, 1))
    assert collectives(step.lower(*first_step()).compile()) == expected


def test_muon_divides_its_matrices():
    params, grads = first_step({f"w{k}": (64, 64) for k in range(4)})
    tx = gx.scale_by_muon(ns_steps=1)
    shared = (
        inside(once(gx.sharded(tx, P("x"))), P("x"), P("x"), (4, 1)).lower(params, grads).compile()
    )
    alone = jax.jit(once(tx)).lower(params, grads).compile()
    assert shared.cost_analysis()["flops"] < 0.3 * alone.cost_analysis()["flops"]
    assert_close(shared(params, grads), alone(params, grads), 1e-3)


def refusal(function, in_specs=(SPECS, SPECS)):
    with pytest.raises(ValueError) as caught:
        inside(function, in_specs, SPECS).trace(*first_step(SMALL))
    return str(caught.value)


def test_without_sharded_a_reduction_shows_both_calls():
    message = refusal(once(gx.lamb(0.1)))
    assert message.startswith("lamb > ")
    assert "sharded(tx, jax.P('y'))" in message
    assert "sharded(tx, jax.P())" in message
    assert "`sharded(tx, specs)`" in refusal(once(gx.lift(lambda g: g / g.size)))


def test_refusals():
    clip = functools.partial(gx.sharded, CLIP)
    assert "`params['kernel']` varies over 'y'" in refusal(once(clip({**SPECS, "kernel": P("x")})))
    assert "too few for its spec" in refusal(once(clip(P("x", "y"))))
    assert "`specs` name ['z']" in refusal(once(clip(P("z"))))
    assert "`specs` must have the parameters' structure" in refusal(once(clip({"bias": P()})))
    with pytest.raises(ValueError, match="must be partition specs"):
        clip("x")

    search = gx.sharded(gx.lbfgs(), SPECS)
    extra = {"value": 1.0, "value_fn": gx.tree.sum}
    assert "cannot call `value_fn`" in refusal(lambda p, g: once(search, grad=g, **extra)(p, g))
    polyak = gx.sharded(gx.polyak_sgd(), SPECS)
    assert "`value` varies" in refusal(lambda p, g: once(polyak, value=g["bias"].sum())(p, g))
    averaging = gx.sharded(gx.stateless(lambda g, p: jax.lax.pmean(g, "y")), SPECS)
    assert "leave that collective out" in refusal(once(averaging))


def test_sparse_rows_need_a_whole_table():
    table, rows = (
        np.ones((8, 4), "f4"),
        gx.SparseRows(np.array([1, 6, 1]), np.ones((3, 4), "f4"), (8, 4)),
    )
    params, tx = {"table": table, "w": table}, gx.chain(CLIP, gx.adam(0.1))

    def step(specs, params):
        wrapped = gx.sharded(tx, specs)
        return stepper(wrapped)((params, wrapped.init(params)), {**params, "table": rows})[0]

    specs = {"table": P(), "w": P("x")}
    got = inside(functools.partial(step, specs), (specs,), specs)(params)
    assert_close(got, step(specs, params))
    with pytest.raises(ValueError, match="SparseRows cannot update a table"):
        inside(functools.partial(step, P("x")), P("x"), P("x")).trace(params)
