"""Which leaves of real models are matrices, and along which axes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform.optimizers.matrix.routing import matrix_routes
from gradxform.optimizers.matrix.views import MatrixAxes, is_route
from tests.support import assert_close

pytestmark = pytest.mark.sampled

KEY = jax.random.key(0)
PLAIN = (0,), (1,)


def matrices(params, overrides=None):
    """The routes that are not AdamW's, by path."""
    pairs = jax.tree.leaves_with_path(matrix_routes(params, overrides), is_route)
    return {jax.tree_util.keystr(k, simple=True, separator="/"): tuple(x) for k, x in pairs if x}


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _):
        x = nn.MultiHeadAttention(2, use_bias=self.use_bias, name="attn")(nn.LayerNorm()(x))
        return nn.Dense(8, self.use_bias)(nn.Conv(8, (3,), use_bias=self.use_bias)(x)), None


class Language(nn.Module):
    use_bias: bool
    is_scanned: bool

    @nn.compact
    def __call__(self, ids):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        block = nn.scan(Block, **axes) if self.is_scanned else Block
        return nn.Dense(11)(block(self.use_bias, name="b")(nn.Embed(11, 8)(ids), None)[0])


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("s", [0, 1], ids=["plain", "scanned"])
def test_linen(use_bias, s):
    params = jax.eval_shape(Language(use_bias, s).init, KEY, np.zeros((1, 5), int))["params"]
    into_heads, joined = ((s,), (s + 1, s + 2)), ((s, s + 1), (s + 2,))
    assert matrices(params) == {
        **{f"b/attn/{name}/kernel": into_heads for name in ("query", "key", "value")},
        "b/attn/out/kernel": joined,
        "b/Conv_0/kernel": joined,
        "b/Dense_0/kernel": ((s,), (s + 1,)),
    }


def test_the_last_numbered_layer_is_the_head():
    model = nn.Sequential([nn.Conv(4, (3, 3)), nn.Dense(8), nn.Dense(3)])
    assert matrices(jax.eval_shape(model.init, KEY, np.ones((1, 5, 5, 2)))) == {
        "params/layers_0/kernel": ((0, 1, 2), (3,)),
        "params/layers_1/kernel": PLAIN,
    }


def test_a_stacked_vector_is_told_by_its_neighbours():
    assert matrices({"w": np.ones((2, 4, 3)), "b": np.ones((2, 3))}) == {"w": ((1,), (2,))}
    assert matrices({"a": np.ones((4, 2)), "b": np.ones((2, 4))}) == {"a": PLAIN, "b": PLAIN}


def test_equinox():
    def model():
        return {
            "lookup": eqx.nn.Embedding(11, 8, key=KEY),
            "conv": eqx.nn.Conv2d(2, 4, 3, key=KEY),
            "blocks": eqx.filter_vmap(
                lambda key: (eqx.nn.Linear(8, 4, key=key), eqx.nn.LayerNorm(4))
            )(jax.random.split(KEY)),
            "attention": eqx.nn.MultiheadAttention(2, 8, key=KEY).query_proj,
            "project": eqx.nn.Linear(8, 11, key=KEY),
        }

    assert matrices(eqx.filter_eval_shape(model)) == {
        "conv/weight": ((1, 2, 3), (0,)),
        "blocks/0/weight": ((2,), (1,)),
        "attention/weight": ((1,), (0,)),
    }


def test_an_equinox_model_takes_routes_in_its_own_shape():
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 3, 2, 4, 2, key=KEY)
    model = jax.tree.map(lambda x: jnp.ones(x.shape) if hasattr(x, "shape") else None, shapes)
    assert list(matrices(model)) == ["layers/0/weight", "layers/1/weight"]
    tx = gx.normuon(0.1, routes=matrix_routes(model))
    updates, _ = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), model)
    assert type(updates) is eqx.nn.MLP


@pytest.mark.parametrize("tx", [gx.muon(0.1), gx.soap(0.1)], ids=["muon", "soap"])
def test_nnx_routes_boxed_and_bare_parameters_alike(tx):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            options = {"rngs": nnx.Rngs(KEY), "kernel_init": nnx.initializers.ones}
            self.tokens = nnx.Embed(5, 4, rngs=nnx.Rngs(KEY), embedding_init=nnx.initializers.ones)
            self.hidden, self.lm_head = nnx.Linear(4, 4, **options), nnx.Linear(4, 5, **options)

    @jax.jit
    def step():
        model = Model()
        boxed = nnx.state(model, nnx.Param)
        params = nnx.to_pure_dict(boxed)
        assert matrices(boxed) == matrices(params) == {"hidden/kernel": PLAIN}
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, boxed)
        want = gx.apply_updates(params, tx.update(params, tx.init(params), params)[0])
        return nnx.to_pure_dict(nnx.state(model, nnx.Param)), want

    assert_close(*step())


def test_factors_do_not_inherit_linen_s_metadata():
    params = {"w": nn.Partitioned(np.ones((4, 3), "f4"), ("x", "y"))}
    tx = gx.scale_by_normuon()
    _, state = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    assert isinstance(state.mu["w"], nn.Partitioned)
    assert state.nu["w"].shape == (1, 1, 3)


PARAMS = {name: np.eye(4, 3, dtype="f4") + 1 for name in ("wte", "up", "head")}


def test_overrides():
    assert matrices(PARAMS) == {"up": PLAIN}
    assert matrices(PARAMS, {"up": None, "^head": MatrixAxes(1, 0)}) == {"head": (1, 0)}
    with pytest.raises(ValueError, match="matches no path"):
        matrix_routes(PARAMS, {"tail": None})


def test_the_other_leaves_get_adamw_and_the_default_is_compiled():
    tx, adamw = gx.muon(0.1, weight_decay=0.1), gx.adamw(0.1, weight_decay=0.1)
    got, want = (one.update(PARAMS, one.init(PARAMS), PARAMS)[0] for one in (tx, adamw))
    assert_close([got["wte"], got["head"]], [want["wte"], want["head"]])
    assert not np.allclose(got["up"], want["up"])
    assert tx.update.is_traceable


def first_step(tx, params, grads=None):
    return jax.jit(lambda p, g: tx.update(g, tx.init(p), p)[0])(params, grads or params)


def mlp():
    """The last layer is the head. Seen without it, the one before would be."""
    rng = np.random.default_rng(0)
    return {f"Dense_{k}": {"kernel": rng.normal(size=(4, 4)).astype("f4")} for k in range(3)}


MUON = gx.muon(1.0, ns_steps=1)
IS_HEAD = {"Dense_0": False, "Dense_1": False, "Dense_2": True}
IS_HIDDEN = {name: not is_head for name, is_head in IS_HEAD.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: gx.partition({False: tx, True: gx.set_to_zero()}, IS_HEAD),
        lambda tx: gx.selective_transform(tx, freeze_mask=IS_HEAD),
        lambda tx: gx.chain(
            gx.masked(gx.masked(tx, True), IS_HIDDEN), gx.masked(gx.sgd(1.0), IS_HEAD)
        ),
    ],
    ids=["partition", "selective_transform", "masked"],
)
def test_a_mask_changes_no_route(wrap):
    want = first_step(MUON, mlp())["Dense_1"]
    for routes in (None, matrix_routes(mlp()), lambda params: matrix_routes(params)):
        tx = wrap(gx.muon(1.0, ns_steps=1, routes=routes))
        assert_close(first_step(tx, mlp())["Dense_1"], want)


def test_a_mask_hides_neither_the_sign_of_a_stack_nor_an_ambiguous_leaf_that_it_leaves_out():
    params = {"b": {"scale": np.ones((4, 2), "f4"), "mix": {"kernel": np.ones((4, 2, 3), "f4")}}}
    params["odd"] = np.ones((9, 3, 5), "f4")
    keep = {"b": {"scale": False, "mix": True}, "odd": False}
    state = jax.eval_shape(gx.masked(gx.scale_by_normuon(), keep).init, params)
    assert state.inner_state.nu["b"]["mix"]["kernel"].shape == (2, 1, 3)


@pytest.mark.parametrize("passes_params", [True, False])
def test_a_missing_gradient_changes_no_other_route(passes_params):
    params = mlp() | {"head": np.ones((4, 3), "f4")}  # Without it, the last `Dense` is the head.
    state, grads = MUON.init(params), params | {"head": None}
    updates, _ = MUON.update(grads, state, params if passes_params else None)
    assert_close(updates["Dense_2"], first_step(MUON, params)["Dense_2"])


def test_nnx_s_axis_names_are_refused_where_update_could_not_do_without_them():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self, *names):
            value = np.arange(24, dtype="f4").reshape(2, 3, 4) ** 2
            self.w = nnx.Param(jnp.asarray(value), out_sharding=names, eager_sharding=False)

    agreeing = nnx.state(Model("layers", "embed", "mlp"))
    assert jax.eval_shape(MUON.init, agreeing)
    model = Model("embed", "layers", "mlp")
    with pytest.raises(ValueError, match=r"routes=gx.matrix_routes\(nnx.state"):
        nnx.Optimizer(model, MUON, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    tx = gx.muon(1.0, ns_steps=1, routes=matrix_routes(params))
    got = nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, jax.tree.map(jnp.sqrt, params))
    layer = {"w": np.arange(24, dtype="f4").reshape(2, 3, 4)[:, 1]}
    assert_close(got["w"][:, 1], first_step(MUON, layer)["w"])


@pytest.mark.parametrize(
    "name", ["muon", "normuon", "whitened_muon", "soap", "shampoo", "kl_soap", "soap_muon", "kron"]
)
def test_vectors_do_not_decay_and_the_state_does_not_show_it(name):
    block = {"norm": {"scale": (2, 4)}, "mix": {"kernel": (2, 4, 4), "bias": (2, 4)}}
    shapes = {"embedding": (5, 4), "body": block, "gain": (4,)}
    params = jax.tree.map(np.ones, shapes, is_leaf=lambda x: isinstance(x, tuple))
    txs = [getattr(gx, name)(1.0, weight_decay=0.5, weight_decay_mask=x) for x in (None, True)]
    states = [jax.eval_shape(tx.init, params) for tx in (*txs, getattr(gx, name)(1.0))]
    assert len(set(map(jax.tree.structure, states))) == 1
    for tx, vector in zip(txs if name == "muon" else txs[:1], (0, -0.5), strict=False):
        steps = jax.tree.map(np.mean, first_step(tx, params, jax.tree.map(np.zeros_like, params)))
        block = {"norm": {"scale": vector}, "mix": {"kernel": -0.5, "bias": vector}}
        assert steps == {"embedding": -0.5, "body": block, "gain": vector}


@pytest.mark.parametrize(
    ("factory", "earlier"),
    [
        (gx.muon, {"up": None}),
        (gx.muon, {"head": MatrixAxes()}),
        (gx.normuon, {"up": MatrixAxes(1, 0)}),
        (gx.soap, {"up": MatrixAxes(1, 0)}),
        (gx.shampoo, {"up": None}),
    ],
)
def test_state_made_with_other_routes_is_refused(factory, earlier):
    state = jax.eval_shape(factory(0.1, routes=matrix_routes(PARAMS, earlier)).init, PARAMS)
    with pytest.raises(ValueError, match=r"`routes=`.*convert_state"):
        jax.eval_shape(factory(0.1).update, PARAMS, state, PARAMS)


@pytest.mark.parametrize("name", ["muon", "soap", "shampoo", "soap_muon"])
def test_readings_show_both_groups(name):
    tx = getattr(gx, name)(0.5, weight_decay=0.1, adam_learning_rate=0.25)
    params = PARAMS | {"bias": np.ones(3, "f4")}
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(tx.init, params))
    assert gx.current_learning_rate(tx, state) == {name: 0.5, "adam": 0.25}
    lines = str(gx.describe(tx, params)).splitlines()
    assert any(f"scale_by_{name}" in line and "1 of 4" in line for line in lines)
    assert any("add_decayed_weights" in line and "2 of 4" in line for line in lines)
    norms = jax.eval_shape(lambda: gx.stage_norms(tx, params, state, params))
    assert any(key.endswith("adam/scale_by_adam") for key in norms)


def ones_with_roles():
    shapes = {"embedding": (5, 4), "up": (4, 6), "bias": (6,), "norm": (4,), "head": (4, 5)}
    roles = "embedding", "matrix", "vector", "vector", "head"
    return {k: np.ones(x, "f4") for k, x in shapes.items()}, dict(zip(shapes, roles, strict=True))


def test_roles_are_labels_for_partition():
    params, roles = ones_with_roles()
    assert gx.param_roles(params) == roles
    rates = {"matrix": 1.0, "embedding": 2.0, "head": 3.0, "vector": 4.0}
    tx = gx.partition({role: gx.sgd(rate) for role, rate in rates.items()}, gx.param_roles)
    assert jax.tree.map(np.mean, first_step(tx, params, params)) == {
        key: -rates[role] for key, role in roles.items()
    }


def test_soap_muon_scales_adam_s_steps_by_role():
    params, _ = ones_with_roles()
    tx = gx.soap_muon(0.5, weight_decay=0.0)
    steps = jax.tree.map(np.mean, first_step(tx, params, params))
    assert_close(steps, {"embedding": -1.5, "up": -0.1, "bias": -0.15, "norm": -0.15, "head": -0.5})
    assert gx.current_learning_rate(tx, tx.init(params)) == 0.5
