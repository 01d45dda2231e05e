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
