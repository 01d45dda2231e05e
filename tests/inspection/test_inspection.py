import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close

PARAMS = {"<b>": np.ones(3, "f4"), "kernel": np.ones((4, 3), "f4")}
FALLING = gx.linear_schedule(1.0, 0.0, 10)
MASK = {"<b>": True, "kernel": False}


def test_describe_lists_stages_leaves_and_bytes():
    tx = gx.MultiSteps(gx.chain(optax.clip(1.0), gx.adamw(FALLING, mask=MASK)), 2)
    rows = {row[0].strip(): row[1:] for row in gx.describe(tx, PARAMS).rows}
    assert rows["MultiSteps"][1:] == ["all 2", str(3 * 60 + 4 * 4)]
    assert rows["scale_by_adam"][0].startswith("b1=0.9, b2=0.999, eps=1e-08")
    assert rows["scale_by_adam"][2] == "124"
    assert rows["add_decayed_weights"][:2] == ["weight_decay=0.0001", "1 of 2: ['<b>']"]
    assert "linear_schedule" in rows["scale_by_learning_rate"][0]
    assert "clip" in rows


def test_describe_allocates_nothing_and_escapes_names():
    huge = {"<b>": jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32), "kernel": PARAMS["kernel"]}
    table = gx.describe(gx.adamw(mask=MASK), huge)
    assert "8,000,000,000,100" in repr(table)
    assert "&lt;b&gt;" in table._repr_html_()
    assert "<b>" not in table._repr_html_()


@pytest.mark.parametrize(
    ("tx", "want"),
    [
        (gx.adam(0.3), 0.3),
        (gx.chain(gx.clip(1.0), gx.adamw(FALLING, weight_decay=FALLING)), 0.6),
        (gx.chain(gx.scale_by_adam(), gx.scale_by_schedule(FALLING), gx.scale(-0.5)), 0.3),
        (gx.MultiSteps(gx.apply_if_finite(gx.sgd(FALLING), 1), 2), 0.8),
        (gx.inject_hyperparams(gx.sgd)(FALLING), 0.6),
        (gx.named_chain(("a", gx.flatten(gx.lars(FALLING)))), 0.6),
        (gx.schedule_free(gx.sgd(FALLING), FALLING), 0.6),
        (gx.partition({1: gx.sgd(FALLING), 0: gx.sgd(2.0)}, MASK), {1: 0.6, 0: 2.0}),
    ],
)
def test_current_learning_rate_after_four_updates(tx, want):
    @jax.jit
    def read(params):
        state = jax.lax.fori_loop(
            0, 4, lambda _, s: tx.update(params, s, params)[1], tx.init(params)
        )
        return gx.current_learning_rate(tx, state)

    assert_close(read(PARAMS), want)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gx.scale_by_adam(), "no learning rate"),
        (gx.chain(gx.sgd(0.1), gx.chain(gx.masked(gx.scale(0.1), MASK))), "partition"),
        (gx.chain(gx.masked(gx.scale(0.1), MASK), gx.sgd(0.1)), "partition"),
        (gx.chain(optax.adam(0.1)), "not ours"),
        (gx.chain(gx.masked(gx.sgd(0.1), True), gx.masked(gx.sgd(0.2), False)), "partition"),
    ],
)
def test_current_learning_rate_does_not_guess(tx, message):
    with pytest.raises(ValueError, match=message):
        gx.current_learning_rate(tx, tx.init(PARAMS))


def test_stage_norms():
    tx = gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(0.1, weight_decay=1.0))
    norms = jax.jit(gx.stage_norms)(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert list(norms)[:3] == ["gradient", "1 clip_by_global_norm", "2 scale_by_adam"]
    assert_close(list(norms.values()), [15**0.5, 1.0, 15**0.5, 2 * 15**0.5, 0.2 * 15**0.5])


FAST = gx.adam(0.3)
GROUPS = gx.partition({"body": gx.sgd(0.5), "head": FAST}, {"<b>": "head", "kernel": "body"})


@pytest.mark.parametrize(
    "wrap",
    [
        gx.flatten,
        gx.compress_state,
        gx.compensate_rounding,
        gx.cautious,
        gx.split_real_and_imaginary,
        gx.with_loss_scaling,
        lambda tx: gx.sharded(tx, jax.P()),
        lambda tx: gx.MultiSteps(gx.apply_if_finite(tx, 1), 2),
        lambda tx: gx.conditionally_mask(tx, lambda step: step > 0),
        lambda tx: gx.schedule_free(tx, 0.1),
        lambda tx: gx.sam(tx, gx.sgd(9.0)),
        lambda tx: gx.inject_hyperparams(lambda factor: gx.chain(tx, gx.scale(factor)))(1.0),
    ],
)
def test_readings_see_each_group_through_every_wrapper(wrap):
    tx = wrap(GROUPS)
    state = tx.init(PARAMS)
    assert_close(gx.current_learning_rate(tx, state), {"body": 0.5, "head": 0.3})
    norms = jax.eval_shape(lambda: gx.stage_norms(tx, PARAMS, state, PARAMS))
    assert {"body/scale_by_learning_rate", "head/scale_by_adam"} <= {x.split()[-1] for x in norms}
    rows = {row[0].strip(): row[2] for row in gx.describe(tx, PARAMS).rows}
    assert (rows["body: sgd"], rows["head: adam"]) == ("1 of 2: ['kernel']", "1 of 2: ['<b>']")


@pytest.mark.parametrize(
    ("tx", "want"),
    [
        (gx.chain(gx.scale(1 / 8), FAST), 0.3),
        (gx.chain(gx.scale(1 / 8), gx.sgd(0.4, 0.9)), 0.05),
        (gx.prodigy(0.5, estim_lr0=0.01, weight_decay=0.1), 0.005),
        (gx.mechanize(FAST, s_init=0.1, num_betas=2), 0.06),
        (gx.muon(0.2, adam_learning_rate=0.1), {"adam": 0.1, "muon": 0.2}),
        *(
            (make(0.2), 0.2)
            for make in (gx.muon, gx.adafactor, gx.cocob, gx.rprop, gx.madgrad, gx.dog)
        ),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_rate_is_what_reaches_the_parameters(tx, want, dtype):
    state = tx.init(jax.tree.map(lambda p: p.astype(dtype), PARAMS))
    assert_close(gx.current_learning_rate(tx, state), want)


def test_a_description_fits_in_120_columns():
    params = {f"a_rather_long_name_for_layer_{k}": {"kernel": np.ones((2, 2))} for k in range(5)}
    text = repr(gx.describe(gx.groups({"[0-3]": gx.ademamix(0.1)}, gx.adafactor(0.1)), params))
    assert max(map(len, text.splitlines())) <= 120
    assert "layer_2" in text and "epsilon=1e-30" in text
