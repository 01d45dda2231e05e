"""Clipping, constraints, plain functions, monitoring and the conditional wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.transforms import monitoring, per_example
from gradxform.transforms.clipping import unitwise_clip, unitwise_norm
from tests.support import assert_close, assert_matches_optax, layout, problem, trajectory

RANKS = {"a": (3,), "b": (1, 3), "c": (4, 3), "d": (2, 3, 2), "e": (2, 2, 2, 3), "f": (2,) * 5}
HALF = [jnp.bfloat16, jnp.float16]


def first(tx, params, grads, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


def sometimes(step):
    return step % 3 == 1


def total(tree):
    return sum(jnp.sum(x * x) for x in jax.tree.leaves(tree))


BOTH = {
    "clip": lambda lib: lib.clip(0.5),
    "adaptive_grad_clip": lambda lib: lib.adaptive_grad_clip(0.7, axis=-1),
    "normalize_by_update_norm": lambda lib: lib.normalize_by_update_norm(-0.5, 0.1),
    "centralize": lambda lib: lib.centralize(),
    "zero_nans": lambda lib: lib.zero_nans(),
    "keep_params_nonnegative": lambda lib: lib.keep_params_nonnegative(),
    "set_to_zero": lambda lib: lib.set_to_zero(),
    "apply_every": lambda lib: lib.apply_every(3),
    "stateless": lambda lib: lib.stateless(lambda g, p: jax.tree.map(jnp.subtract, g, p)),
    "stateless_with_tree_map": lambda lib: lib.stateless_with_tree_map(jnp.subtract),
    "snapshot": lambda lib: lib.snapshot("total", total),
    "conditionally_mask": lambda lib: lib.conditionally_mask(lib.sgd(0.1, 0.9), sometimes),
    "conditionally_transform": lambda lib: lib.conditionally_transform(lib.trace(0.9), sometimes),
}


@pytest.mark.parametrize("name", BOTH)
def test_follows_optax(name):
    assert_matches_optax(BOTH[name](gx), BOTH[name](optax))


def test_units_of_every_rank_follow_optax():
    assert_matches_optax(gx.adaptive_grad_clip(0.7), optax.adaptive_grad_clip(0.7), shapes=RANKS)


def test_unitwise_functions():
    x = np.array([[3.0, 0.0], [4.0, 1.0]], "f4")
    norms = jax.jit(unitwise_norm)(x)
    assert_close(norms, np.array([[5, 1], [5, 1]]))
    assert_close(jax.jit(unitwise_clip)(norms, 2.5, x), np.array([[1.5, 0], [2, 1]]))
    assert jax.eval_shape(unitwise_norm, np.ones((2,) * 6, "f4")).shape == (2,) * 6


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e30), ("f4", 1e-30), ("f2", 1e4)])
def test_norms_neither_overflow_nor_underflow(dtype, size):
    direction = np.array([0.6, 0.8])
    g, p = (5 * size * direction).astype(dtype), np.array([1, 0], dtype)
    assert_close(first(gx.normalize_by_update_norm(eps=0.0), p, g), direction, 1e-3)
    assert_close(first(gx.adaptive_grad_clip(size), p, g), size * direction, 1e-3)
    summed, count = per_example.per_example_global_norm_clip([g[:1], g[1:]], size)
    assert_close([x.astype("f4") for x in summed], list(size * direction), 1e-3)
    assert count == 1


def test_normalizing_zero_gives_zero():
    assert not first(gx.normalize_by_update_norm(eps=0.0), np.ones(2), np.zeros(2)).any()


def test_complex_clip_keeps_the_phase():
    g = np.array([3 + 4j, 0.5j], "c8")
    assert_close(first(gx.clip(1.0), g, g), np.array([0.6 + 0.8j, 0.5j]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("per_example_global_norm_clip", {}),
        ("per_example_layer_norm_clip", {}),
        ("per_example_layer_norm_clip", {"uniform": False}),
    ],
)
def test_per_example_clipping_follows_optax(name, options):
    def clipped(lib):
        return jax.jit(lambda g: getattr(lib, name)(g, 3.0, **options))(problem(8)[1])

    assert_close(clipped(per_example), clipped(optax))


def test_an_example_with_nan_cannot_pass_unclipped():
    summed, _ = per_example.per_example_global_norm_clip(np.array([[np.nan, 100.0]]), 1.0)
    assert np.isnan(summed).all()


def test_zero_nans_notes_the_last_step_only():
    grads = {"a": np.array([[1, 1], [np.nan, np.inf]], "f4"), "b": np.array([np.nan, 2], "f4")}
    updates, state = trajectory(gx.zero_nans(), {"a": np.ones(2), "b": np.ones(())}, grads)
    assert updates["a"].tolist() == [[1, 1], [0, np.inf]]
    assert updates["b"].tolist() == [0, 2]
    assert state.found_nan == {"a": True, "b": False}


def test_zero_nans_does_not_take_infinities_for_nan():
    g, tx = np.array([np.inf, -np.inf], "f4"), gx.zero_nans()
    assert not tx.update(g, tx.init(g))[1].found_nan


def test_set_to_zero_ignores_nan():
    assert first(gx.set_to_zero(), 1.0, np.nan) == 0


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("add", [gx.apply_updates, jnp.add])
def test_half_precision_parameters_stay_nonnegative(dtype, add):
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-8, 1, 2000)
    tx = gx.chain(gx.sgd(0.3), gx.keep_params_nonnegative())

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        params = add(carry[0], updates)
        return (params, state), params

    params, grads = sizes.astype(dtype), (sizes * rng.normal(0.5, 1, (30, 2000))).astype("f4")
    visited = np.asarray(jax.lax.scan(step, (params, tx.init(params)), grads)[1], "f4")
    assert visited.min() == 0
    assert (visited[-1] > 0).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_apply_every_shows_a_bad_gradient_and_recovers(bad):
    updates, _ = trajectory(gx.apply_every(2), np.ones(()), np.array([bad, 1, 1, 2], "f4"))
    np.testing.assert_array_equal(updates, [0, np.nan, 0, 3])


def test_apply_every_sums_half_precision_exactly():
    ones = np.ones(1024, jnp.bfloat16)
    assert trajectory(gx.apply_every(1024), ones[0], ones)[0][-1] == 1024


def test_extra_arguments_are_dropped_for_a_pair_that_takes_none():
    assert first(gx.with_extra_args_support(optax.scale(2.0)), 1.0, 3.0, value=1.0) == 6


def test_monitor_follows_optax_with_a_state_that_scans():
    def make(lib):
        large = lib.measure_with_ema(lambda g: total(g) > 20, 0.5)
        return lib.monitor({"z": large, "a": total, "m": lib.measure_with_ema(total, 0.9, False)})

    params, grads = problem(4)
    updates, state = trajectory(make(monitoring), params, grads, apply=lambda p, u: p)
    assert_close(updates, grads, 0)

    @jax.jit
    def theirs(grads):
        state = make(optax).init(params)
        for k in range(4):
            _, state = make(optax).update(jax.tree.map(lambda g, k=k: g[k], grads), state, params)
        return state

    assert layout(state) == layout(theirs(grads))
    assert_close(state, theirs(grads))


def test_snapshot_is_wide_and_shares_no_buffer():
    half, params = np.full(2, 300, "f2"), jnp.ones(2)
    assert gx.snapshot("total", total).init(half).measurement["total"] == 180000
    copy = gx.snapshot("all", lambda g: g).init(params).measurement["all"]
    assert copy.unsafe_buffer_pointer() != params.unsafe_buffer_pointer()


@pytest.mark.parametrize("lib", [gx, optax])
@pytest.mark.parametrize(
    ("name", "skipped"), [("conditionally_mask", 0), ("conditionally_transform", 1)]
)
def test_conditions_in_half_precision(lib, name, skipped):
    tx, ones = getattr(gx, name)(lib.sgd(0.5, 0.5), sometimes), np.ones(5, jnp.bfloat16)
    updates, _ = trajectory(tx, ones[0], ones)
    assert updates.dtype == jnp.bfloat16
    assert updates.tolist() == [skipped, -0.5, skipped, skipped, -0.75]


def test_conditions_forward_extra_arguments():
    inner = (lambda params: (), lambda g, state, params, *, value: (g * value, state))
    tx = gx.conditionally_mask(inner, lambda step, value: value < 5, forward_extra_args=True)
    assert [first(tx, 1.0, 1.0, value=value) for value in (3.0, 7.0)] == [3, 0]
    assert first(gx.conditionally_mask(inner, lambda step: True), 1.0, 1.0, value=7.0) == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.clip(-1.0), "max_delta"),
        (lambda: gx.adaptive_grad_clip(-1.0), "clipping"),
        (lambda: first(gx.adaptive_grad_clip(1.0, axis=1), *[{"b": np.ones(2)}] * 2), "'b'.*axis"),
        (lambda: gx.apply_every(0), "`k`"),
        (lambda: gx.keep_params_nonnegative().update(1.0, gx.EmptyState()), "needs the param"),
        (lambda: first(gx.keep_params_nonnegative(), 1j, 1j), "complex"),
        (lambda: per_example.per_example_global_norm_clip([np.ones(2)], -1.0), "l2_norm_clip"),
        (lambda: per_example.per_example_layer_norm_clip([np.ones(2), np.ones(1)], 1), "batch"),
        (lambda: gx.conditionally_mask(gx.sgd(0.1), True), "function of the step"),
        (lambda: gx.measure_with_ema(total, 1.5), "decay"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
