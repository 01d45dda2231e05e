"""The speed gains, guarded without a clock: what the compiled, donated step allocates on CPU."""

import jax
import jax.numpy as jnp
import pytest

import gradxform as gx

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.sampled]

SHAPES = [(768, 256), (256, 256), (256, 256), (256, 512), (512, 256), (256,)]
COUNT = sum(jax.ShapeDtypeStruct(shape, "f4").size for shape in SHAPES)
ADAMW = gx.adamw(1e-3)
CLIP = gx.clip_by_global_norm(1.0)
EXTRA = {"value": 1.0, "obj_fn": lambda params: sum((p**4).sum() for p in params)}
IS_OLD_JAX = jax.__version_info__ < (0, 12)

# The suite turns these emitters off to compile sooner, which may change what is fused.
AS_USERS_DO = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else {}


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def bytes_per_parameter(tx, dtype=jnp.float32, weights=lambda grads: grads, shapes=SHAPES):
    """Those of the state, and of the temporaries."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, **EXTRA)
        return gx.apply_updates(params, updates), state

    grads = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    params = weights(grads)
    state = jax.eval_shape(tx.init, params)
    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, grads).compile(AS_USERS_DO)
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    return held / COUNT, program.memory_analysis().temp_size_in_bytes / COUNT


IN_PLACE = {
    **{make.__name__: make(0.1) for make in [gx.adagrad, gx.rmsprop, gx.adadelta, gx.lion]},
    **{make.__name__: make(0.1) for make in [gx.adamw, gx.lamb, gx.adafactor, gx.novograd]},
    "momentum": gx.sgd(0.1, 0.9),
    "clip + AdamW": gx.chain(CLIP, gx.adamw(lambda count: 0.1, mask=matrices)),
    "clip + LAMB": gx.chain(CLIP, gx.lamb(0.1, weight_decay=0.1, mask=matrices)),
    "clip + Adafactor": gx.chain(CLIP, gx.adafactor(0.1)),
    "MultiSteps": gx.MultiSteps(gx.chain(CLIP, ADAMW), 4),
    "apply_if_finite": gx.apply_if_finite(gx.chain(CLIP, ADAMW), 3),
    "bfloat16 state": gx.compress_state(ADAMW, jnp.bfloat16),
    **{make.__name__: make(0.1) for make in [gx.adopt, gx.adan, gx.mars, gx.sm3, gx.cocob]},
    **{make.__name__: make(0.1) for make in [gx.dadapt_adamw, gx.momo_adam, gx.dog, gx.dowg]},
    "prodigy": gx.prodigy(weight_decay=0.1),
    "clip + schedule_free": gx.apply_if_finite(gx.chain(CLIP, gx.schedule_free_adamw()), 3),
    "cautious decay": gx.chain(gx.scale_by_adam(), gx.add_cautious_weight_decay(0.1)),
    "mechanize": gx.mechanize(ADAMW),
}

# With the copies of the model that JAX before 0.12 makes: of an old slot that the update reads.
IN_PLACE_ON_NEW_JAX = {
    "acprop": (gx.acprop(0.1), 1),
    "optimistic Adam": (gx.optimistic_adam_v2(0.1), 1),
}


@pytest.mark.parametrize("tx", IN_PLACE.values(), ids=IN_PLACE)
def test_no_leaf_is_copied(tx):
    assert bytes_per_parameter(tx)[1] < 0.4  # A copy of the smallest matrix would be 0.44.


@pytest.mark.parametrize(("tx", "copies"), IN_PLACE_ON_NEW_JAX.values(), ids=IN_PLACE_ON_NEW_JAX)
def test_only_old_jax_copies_a_slot(tx, copies):
    assert bytes_per_parameter(tx)[1] < 0.4 + 4 * copies * IS_OLD_JAX


@pytest.mark.parametrize("name", ["prodigy", "mars"])
def test_sums_over_many_leaves_of_one_shape_store_nothing(name):
    assert bytes_per_parameter(IN_PLACE[name], shapes=[(256, 256)] * 9)[1] < 0.4


def test_lookahead_copies_neither_set_of_weights():
    tx = gx.lookahead(ADAMW, 5, 0.5)
    assert bytes_per_parameter(tx, weights=lambda like: gx.LookaheadParams(like, like))[1] < 0.4


@pytest.mark.xfail(jax.__version_info__[:2] == (0, 11), reason="JAX 0.11 stores 5.6 bytes.")
def test_compensation_stores_little_more_than_the_residual():
    assert bytes_per_parameter(gx.compensate_rounding(ADAMW), jnp.bfloat16)[1] < 4.2 + IS_OLD_JAX


@pytest.mark.parametrize("tx", [gx.chain(CLIP, ADAMW), gx.apply_if_finite(ADAMW, 3), gx.prodigy()])
def test_bfloat16_parameters_are_not_copied(tx):
    assert bytes_per_parameter(tx, jnp.bfloat16)[1] < 0.2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_int8_state_is_small_at_the_peak_too(dtype):
    state, temporaries = bytes_per_parameter(gx.chain(CLIP, gx.compress_state(ADAMW)), dtype)
    assert state <= 2.2
    assert temporaries < 0.5
