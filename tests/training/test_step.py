"""What the step supplies to stages, what passes through it, and what it refuses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, sampled
from tests.training.support import assert_same_run, batches, plain, run

PARAMS = {"table": np.linspace(-1, 1, 36, dtype="f4").reshape(12, 3), "w": np.ones(3, "f4")}
OPTIONS = [{}, {"microbatches": 2, "in_backward": True}]


def loss(params, ids):
    return jnp.mean((params["table"][ids] @ params["w"] - 1) ** 2)


def searching(value, grads, f):
    return {"value": value, "grad": grads, "value_fn": f}


NEEDS = {
    "polyak": (gx.polyak_sgd(), lambda value, grads, f: {"value": value}),
    "lbfgs": (gx.lbfgs(), searching),
    "optax": (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)), searching),
    "sophia": (gx.sophia(0.01), lambda value, grads, f: {"obj_fn": f}),
    "sam": (
        gx.sam(gx.sgd(0.1), gx.sgd(0.05), opaque_mode=True),
        lambda value, grads, f: {"grad_fn": lambda params, _: jax.grad(f)(params)},
    ),
}


@pytest.mark.parametrize(("name", "options"), sampled(zip(NEEDS, itertools.cycle(OPTIONS)), 5))
def test_supplies_what_a_stage_needs(name, options):
    tx, needs = NEEDS[name]
    step = gx.train_step(tx, loss, **options)
    assert_same_run(step, plain(tx, loss, needs=needs), tx, PARAMS, batches(steps=2), 2e-3)


@pytest.mark.parametrize("name", sampled(["polyak", "sam"], 2))
def test_loss_scaling_changes_no_number(name):
    inner, needs = NEEDS[name]
    tx = gx.with_loss_scaling(inner)
    got = run(gx.train_step(tx, loss), tx, PARAMS, batches())
    assert_close(got[::2], run(plain(inner, loss, needs=needs), inner, PARAMS, batches())[::2])


@pytest.mark.parametrize("options", sampled(OPTIONS, 2))
def test_tables_get_sparse_rows(options):
    tx, tables = gx.adamw(0.1, weight_decay=0.5), {"table": True, "w": False}

    def reference(params, state, ids):
        value, grads = gx.sparse_value_and_grad(loss, tables)(params, ids)
        updates, state = tx.update(grads, state, params)
        return gx.apply_updates(params, updates), state, value

    data = [(ids % 5,) for (ids,) in batches()]
    got = assert_same_run(
        gx.train_step(tx, loss, tables=tables, **options), reference, tx, PARAMS, data
    )
    np.testing.assert_array_equal(got[0]["table"][5:], PARAMS["table"][5:])


@pytest.mark.parametrize("options", sampled(OPTIONS, 2))
def test_other_leaves_pass_through_and_complex_ones_descend(options):
    params = {"z": jnp.array(1 + 2j), "n": jnp.array(3), "f": jnp.abs, "power": 2.0}
    tx = gx.sgd(0.25, 0.9)
    step = gx.train_step(tx, lambda p, x: p["f"](p["z"]) ** p["power"] * x.mean(), **options)
    new, _, value = step(params, tx.init(params), jnp.ones(2))
    assert new.pop("z") == pytest.approx(0.5 + 1j) and value == pytest.approx(5)
    assert new == {"n": 3, "f": jnp.abs, "power": 2.0}


@pytest.mark.wide
def test_lookahead_takes_its_gradient_at_the_fast_weights():
    tx, params = gx.lookahead(gx.sgd(0.1), 5, 0.5), gx.LookaheadParams.init_synced(PARAMS)
    got = run(gx.train_step(tx, loss), tx, params, batches())[0]
    assert_close(got, (run(plain(gx.sgd(0.1), loss), gx.sgd(0.1), PARAMS, batches())[0], PARAMS))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda p, ids: p["w"], {}, r"real scalar, but returned float32\[3\]"),
        (lambda p, ids: ids.sum(), {}, "real scalar"),
        (lambda p, ids: (loss(p, ids), 1), {}, "pass `has_aux=True`"),
        (loss, {"has_aux": True}, r"must return `\(value, aux\)`"),
        (loss, {"microbatches": 3}, "a batch of 8 does not divide into 3"),
        (loss, {"microbatches": 0}, "whole number >= 1"),
        (loss, {"microbatches": 2, "weight": lambda ids: ids}, "one number"),
        (None, {}, "`loss` must be a function"),
    ],
)
def test_refusals(function, options, message):
    tx = gx.sgd(0.1)
    with pytest.raises(ValueError, match=f"^train_step.*{message}"):
        jax.eval_shape(
            gx.train_step(tx, function, **options), PARAMS, tx.init(PARAMS), *batches()[0]
        )
