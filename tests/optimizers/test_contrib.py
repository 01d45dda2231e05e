"""Research optimizers beside Optax, on a mesh, in half precision and with bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import gradxform as gx
from gradxform.optimizers.matrix.galore import GaLoreDimensionNumbers
from tests.support import assert_close, assert_matches_optax, layout, problem, trajectory

RATE = gx.linear_schedule(1.0, 0.5, 20)
MASK = {"bias": False, "kernel": True}
DECAY = {"weight_decay": 0.1, "mask": MASK}
ADAPT = {"estim_lr0": 0.01, "weight_decay": 0.1, "weight_decay_mask": MASK}


def value(params, grads):
    return {"value": 3 + jnp.sum(grads["bias"] ** 2)}


def climb(lib, more):
    return lib.chain(more.normalize(), lib.sgd(0.1, 0.5))


SAME = {
    "prodigy": lambda lib, more: more.prodigy(RATE, **ADAPT),
    "dadapt_adamw": lambda lib, more: more.dadapt_adamw(RATE, **ADAPT),
    "dog": lambda lib, more: more.dog(RATE, ("learning_rate", 0.1), **DECAY),
    "dowg": lambda lib, more: more.dowg(),
    "cocob": lambda lib, more: more.cocob(RATE, **DECAY),
    "mechanize": lambda lib, more: more.mechanize(lib.adam(1.0), s_init=0.01),
    "momo": lambda lib, more: more.momo(RATE, adapt_lower_bound=True),
    "momo_adam": lambda lib, more: more.momo_adam(RATE),
    "ademamix": lambda lib, more: more.ademamix(0.1, b3=lambda t: 0.9 * RATE(t), **DECAY),
    "simplified_ademamix": lambda lib, more: more.simplified_ademamix(0.01, alpha=RATE),
    "adopt": lambda lib, more: more.adopt(0.1, nesterov=True),
    "madgrad": lambda lib, more: more.madgrad(RATE, weight_decay=0.1),
    "sam": lambda lib, more: more.sam(lib.adamw(0.1, weight_decay=0.1), climb(lib, more), 3),
}


@pytest.mark.parametrize("name", SAME)
def test_matches_optax(name):
    options = {"extra": value} if "momo" in name else {}
    assert_matches_optax(SAME[name](gx, gx), SAME[name](optax, contrib), 30, **options)


def test_galore_on_the_longer_side_matches_optax():
    shapes, options = {"heads": (4, 2, 3), "kernel": (5, 3)}, {"rank": 2, "update_proj_gap": 4}

    def numbers(kind):
        return {"weight_dimension_numbers": {"heads": kind(0, (1, 2)), "kernel": kind()}}

    ours = gx.galore(0.1, **options, **numbers(GaLoreDimensionNumbers), side="longer")
    theirs = contrib.galore(0.1, **options, **numbers(contrib.GaLoreDimensionNumbers))
    assert_matches_optax(ours, theirs, 10, shapes)


@pytest.mark.parametrize("name", ["acprop", "sophia"])
def test_state_has_the_layout_of_optax(name):
    params = problem(1)[0]
    ours, theirs = (jax.eval_shape(getattr(lib, name)(0.1).init, params) for lib in (gx, contrib))
    assert layout(ours) == layout(theirs)


def test_dpsgd_draws_the_noise_of_optax():
    params, grads = problem(12)
    grads = jax.tree.map(lambda g: g.reshape(3, 4, *g.shape[1:]), grads)
    ours, theirs = (
        trajectory(lib.dpsgd(0.1, 2.0, 0.5, 7, 0.9), params, grads)[0] for lib in (gx, contrib)
    )
    assert_close(ours, theirs)


def test_split_parts_are_optimized_as_real_leaves():
    params, grads = problem(5, {"re": (3,), "im": (3,)})
    want = trajectory(gx.adam(0.1), params, grads)[0]
    joined = [tree["re"] + 1j * tree["im"] for tree in (params, grads)]
    got, state = trajectory(gx.split_real_and_imaginary(gx.adam(0.1)), *joined)
    assert_close(got, want["re"] + 1j * want["im"])
    assert layout(state) == layout(
        contrib.split_real_and_imaginary(optax.adam(0.1)).init(joined[0])
    )


def test_hutchinson_averages_to_the_diagonal():
    hessian = np.float32([[2, 1, 0], [1, 3, -1], [0, -1, -4]])
    tx, zeros = gx.hutchinson_estimator_diag_hessian(), np.zeros((2000, 3), "f4")
    draws = trajectory(tx, zeros[0], zeros, lambda p, g: {"obj_fn": lambda x: x @ hessian @ x / 2})
    np.testing.assert_allclose(draws[0].mean(0), np.diag(hessian), atol=0.1)


def test_sophia_prints_its_win_rate(capsys):
    tx, p = gx.sophia(0.1, verbose=True, print_win_rate_every_n_steps=2), np.ones(2, "f4")
    trajectory(tx, p, np.float32([[0, 1]] * 3), lambda p, g: {"obj_fn": lambda x: x @ x})
    jax.effects_barrier()
    assert capsys.readouterr().out == "Sophia's win rate: 0.5\n"


@pytest.mark.parametrize("side", ["shorter", "longer"])
def test_galore_on_explicit_axes(side):
    params, grads = problem(1, {"heads": (4, 2, 6)})
    p, g = params["heads"], grads["heads"][0]
    tx = gx.galore(0.1, 2, weight_dimension_numbers=GaLoreDimensionNumbers(-1, (0, 1)), side=side)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("x", None, "y"))
    step = jax.jit(lambda p, g: tx.update(g, tx.init(p), p)[0])
    got = step(*jax.device_put((p, g), sharding))
    assert got.sharding.is_equivalent_to(sharding, 3)
    assert_close(got, step(p, g))


def test_dog_starts_after_a_warm_up_from_zero():
    tx = gx.dog(gx.linear_schedule(0.0, 1.0, 1), ("learning_rate", 0.1))
    assert_close(trajectory(tx, np.float32(1), np.ones(2, "f4"))[0], np.array([0, -0.1]))


@pytest.mark.parametrize("size", [0.0, 1e-30, 5e37])
def test_normalize_at_any_size(size):
    got = gx.normalize().update(np.float32([3, 4]) * np.float32(size), ())[0]
    assert_close(got, np.array([0.6, 0.8]) * bool(size))


def test_small_steps_reach_half_precision_parameters_that_are_added_plainly():
    params, grads = jnp.ones(256, jnp.bfloat16), np.ones((100, 256), "f4")
    tx, options = gx.momo(1e-3), {"extra": lambda p, g: {"value": 1e3}}
    updates = trajectory(tx, params, grads, apply=jnp.add, **options)[0]
    assert_close(np.float32(updates).sum(0).mean(), -0.1, 0.03)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: gx.prodigy(betas=(0.9, 1.0)), "`betas`"),
        (lambda: gx.dog(init_step=("radius", 1.0)), "`init_step`"),
        (lambda: gx.dowg(eps=0.0), "never move"),
        (lambda: gx.dpsgd(0.1, 1.0, 1.0), "secret `key`"),
        (lambda: gx.sophia(0.1).init(1j), "real parameters"),
        (lambda: gx.momo().update(1.0, gx.momo().init(1.0), 1.0), "`value`"),
        (lambda: gx.sophia(0.1).update(1.0, gx.sophia(0.1).init(1.0), 1.0), "`obj_fn`"),
        (
            lambda: gx.galore(0.1, weight_dimension_numbers=GaLoreDimensionNumbers()).init(
                {"w": np.ones((2, 2, 2), "f4")}
            ),
            r"\['w'\].*each axis",
        ),
    ],
)
def test_refusals(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()


def test_cautious_counts_a_removed_nan_as_dropped():
    grads = np.array([np.nan, 1e-30, -1e38, 0], "f4")
    tx = gx.cautious(gx.chain(gx.zero_nans(), gx.sgd(0.25)))
    updates, _ = tx.update(grads, tx.init(grads))
    np.testing.assert_array_equal(updates, -0.5 * np.nan_to_num(grads))
