"""The routes of real models' trees, with their names and shapes, and of those trees scanned."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import gradxform as gx

# A leaf is spelt as its axes: `768i` is an input, `12o` an output, and `8s` counts separate
# matrices. A leaf with no letters belongs to AdamW.


def dense(name, kernel, bias=None):
    return {f"{name}/kernel": kernel} | ({f"{name}/bias": bias} if bias else {})


def norm(name, size):
    return {f"{name}/scale": size, f"{name}/bias": size}


def under(prefix, leaves):
    return {f"{prefix}/{path}": axes for path, axes in leaves.items()}


def union(parts):
    return {path: axes for part in parts for path, axes in part.items()}


def gpt2(is_transposed):
    def layer(name, inputs, outputs):
        kernel = f"{outputs}o {inputs}i" if is_transposed else f"{inputs}i {outputs}o"
        return dense(name, kernel, str(outputs))

    block = norm("ln_1", "768") | norm("ln_2", "768")
    block |= layer("attn/c_attn", 768, 2304) | layer("attn/c_proj", 768, 768)
    block |= layer("mlp/c_fc", 768, 3072) | layer("mlp/c_proj", 3072, 768)
    return block, {"wte/embedding": "50257 768", "wpe/embedding": "1024 768"} | norm("ln_f", "768")


LLAMA = {
    "input_layernorm/weight": "4096",
    "post_attention_layernorm/weight": "4096",
    **{f"self_attn/{x}_proj/kernel": "4096i 4096o" for x in "qo"},
    **{f"self_attn/{x}_proj/kernel": "4096i 1024o" for x in "kv"},
    **{f"mlp/{x}_proj/kernel": "4096i 14336o" for x in ("gate", "up")},
    "mlp/down_proj/kernel": "14336i 4096o",
}
LLAMA_TIED = {"embed_tokens/embedding": "128256 4096", "norm/weight": "4096"}
LLAMA_UNTIED = LLAMA_TIED | {"lm_head/kernel": "4096 128256"}

GEMMA = {
    "pre_attention_norm/scale": "2048",
    "pre_ffw_norm/scale": "2048",
    "attn/attn_vec_einsum/w": "8i 256i 2048o",
    "mlp/gating_einsum": "2s 2048i 16384o",
    "mlp/linear": "16384i 2048o",
}
GEMMA_GROUPED = {"attn/q_einsum/w": "8o 2048i 256o", "attn/kv_einsum/w": "2s 4o 2048i 256o"}
GEMMA_3 = {"mlp/gating_einsum": "2s 16384o 2048i", "attn/_query_norm/scale": "256"}
GEMMA_REST = {"embedder/input_embedding": "256128 2048", "final_norm/scale": "2048"}

MAXTEXT = {
    "pre_self_attention_layer_norm/scale": "4096",
    "post_self_attention_layer_norm/scale": "4096",
    "self_attention/out/kernel": "32i 128i 4096o",
}
SEPARATE_QKV = {
    "self_attention/query/kernel": "4096i 32o 128o",
    **{f"self_attention/{x}/kernel": "4096i 8o 128o" for x in ("key", "value")},
}
FUSED_QKV = {"self_attention/qkv_proj/kernel": "4096i 3o 32o 128o"}
LATENT_QKV = {
    "self_attention/wq_a/kernel": "4096i 1536o",
    "self_attention/wq_b/kernel": "1536i 32o 192o",
    "self_attention/wkv_a/kernel": "4096i 576o",
    "self_attention/wkv_b/kernel": "512i 32o 256o",
}
MLP = {f"mlp/wi_{k}/kernel": "4096i 14336o" for k in "01"} | {"mlp/wo/kernel": "14336i 4096o"}
FUSED_MLP = {"mlp/wi/kernel": "4096i 2o 14336o", "mlp/wo/kernel": "14336i 4096o"}
EXPERTS = {
    "MoeBlock_0/gate/kernel": "4096i 8o",
    **{f"MoeBlock_0/wi_{k}": "8s 4096i 14336o" for k in "01"},
    "MoeBlock_0/wo": "8s 14336i 4096o",
}
VMAPPED_EXPERTS = dense("moe/router", "4096i 8o") | union(
    dense(f"moe/ffn/Dense_{k}", f"8s {m}i {n}o", f"8 {n}")
    for k, (m, n) in enumerate([(4096, 1024), (1024, 4096)])
)
MAXTEXT_REST = {
    "token_embedder/embedding": "32000 4096",
    "decoder/decoder_norm/scale": "4096",
    "decoder/logits_dense/kernel": "4096 32000",
}

MAMBA = {
    "norm/scale": "768",
    "mixer/A_log": "1536 16",
    "mixer/D": "1536",
    **dense("mixer/in_proj", "768i 3072o"),
    **dense("mixer/conv1d", "4 1 1536", "1536"),
    **dense("mixer/x_proj", "1536i 80o"),
    **dense("mixer/dt_proj", "48i 1536o", "1536"),
    **dense("mixer/out_proj", "1536i 768o"),
}

VIT = {
    **norm("LayerNorm_0", "768"),
    **norm("LayerNorm_1", "768"),
    **union(
        dense(f"MultiHeadDotProductAttention_0/{x}", "768i 12o 64o", "12 64")
        for x in ("query", "key", "value")
    ),
    **dense("MultiHeadDotProductAttention_0/out", "12i 64i 768o", "768"),
    **dense("MlpBlock_0/Dense_0", "768i 3072o", "3072"),
    **dense("MlpBlock_0/Dense_1", "3072i 768o", "768"),
}
VIT_REST = {"cls": "1 1 768", "Transformer/posembed_input/pos_embedding": "1 197 768"}
VIT_REST |= dense("embedding", "16 16 3 768", "768") | dense("head", "768 1000", "1000")

RESNET = union(dense(f"Conv_{k}", "3i 3i 64i 64o") | norm(f"BatchNorm_{k}", "64") for k in "01")
RESNET_REST = dense("conv_init", "7i 7i 3i 64o") | dense("Dense_0", "64 1000", "1000")
RESNET_REST |= norm("bn_init", "64")

LORA = {
    "attn/q_proj/lora_a": "4096i 8o",
    "attn/q_proj/lora_b": "8i 4096o",
    "mlp/down_proj/lora_a": "14336i 8o",
    "mlp/down_proj/lora_b": "8i 4096o",
}
LORA_HEADS = {
    "query/lora_a": "4096i 8o",
    "query/lora_b": "8i 32o 128o",
    "out/lora_a": "32i 128i 8o",
    "out/lora_b": "8i 4096o",
}

# Each is one block, and the rest of the model.
MODELS = {
    "gpt2": gpt2(False),
    "gpt2 from transformers": gpt2(True),
    "llama": (LLAMA, LLAMA_UNTIED),
    "llama tied": (LLAMA, LLAMA_TIED),
    "gemma": (GEMMA | {"attn/qkv_einsum/w": "3s 8o 2048i 256o"}, GEMMA_REST),
    "gemma 2": (GEMMA | GEMMA_GROUPED, GEMMA_REST),
    "gemma 3": (GEMMA | GEMMA_GROUPED | GEMMA_3, GEMMA_REST),
    "maxtext": (MAXTEXT | SEPARATE_QKV | MLP, MAXTEXT_REST),
    "maxtext fused": (MAXTEXT | FUSED_QKV | FUSED_MLP, MAXTEXT_REST),
    "maxtext experts": (MAXTEXT | LATENT_QKV | EXPERTS, MAXTEXT_REST),
    "vmapped experts": (MAXTEXT | SEPARATE_QKV | VMAPPED_EXPERTS, MAXTEXT_REST),
    "mamba": (MAMBA, {"embedding/embedding": "50280 768", "norm_f/scale": "768"}),
    "vit": (VIT, VIT_REST),
    "resnet": (RESNET, RESNET_REST),
    "no vectors": (SEPARATE_QKV | MLP, LLAMA_UNTIED),
    "attention alone": (
        under("a", SEPARATE_QKV | dense("self_attention/out", "32i 128i 4096o")),
        LLAMA_TIED,
    ),
    "lora": (LLAMA | LORA, LLAMA_UNTIED),
    "lora alone": (LORA | LORA_HEADS, {"lm_head/lora_a": "4096 8", "lm_head/lora_b": "8 32000"}),
}


def scanned(block, axis, length):
    def stacked(axes):
        axes = axes.split()
        axes.insert(axis % (len(axes) + 1), f"{length}s")
        return " ".join(axes)

    return {path: stacked(axes) for path, axes in block.items()}


def tree_of(leaves):
    shapes = {k: tuple(map(int, re.findall(r"\d+", axes))) for k, axes in leaves.items()}
    return unflatten_dict({k: jax.ShapeDtypeStruct(x, "f4") for k, x in shapes.items()}, "/")


def route_of(axes):
    sides = (tuple(k for k, axis in enumerate(axes.split()) if x in axis) for x in "io")
    return gx.MatrixAxes(*sides) if "i" in axes else None


def assert_routes(leaves):
    got = flatten_dict(gx.matrix_routes(tree_of(leaves)), sep="/")
    assert got == {path: route_of(axes) for path, axes in leaves.items()}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("depth", [1, 3])
def test_a_list_of_blocks(name, depth):
    block, rest = MODELS[name]
    assert_routes(rest | union(under(f"layers_{k}", block) for k in range(depth)))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scanned_blocks(name, axis):
    block, rest = MODELS[name]
    for length in (1, 2, 3, 12, 32):  # Windows, heads and fused projections have these sizes too.
        assert_routes(rest | under("decoder/body", scanned(block, axis, length)))


@pytest.mark.parametrize("name", ["llama", "maxtext", "vit"])
def test_a_scan_inside_a_scan(name):
    block, rest = MODELS[name]
    assert_routes(rest | under("body", scanned(scanned(block, 0, 4), 0, 4)))


def test_layers_stacked_in_a_flat_dictionary():
    block = {"ln1": "64", "wq": "64i 4o 16o", "wo": "4i 16i 64o", "w1": "64i 256o", "b1": "256"}
    assert_routes({"embed": "99 64", "ln_f": "64", "w_out": "64 99"} | scanned(block, 0, 6))


def test_attention_with_as_many_heads_as_their_size_is_not_a_stack():
    for names in (["query", "key", "value", "out"], [f"DenseGeneral_{k}" for k in range(4)]):
        shapes = ["64i 8o 8o"] * 3 + ["8i 8i 64o"]
        assert_routes(union(dense(f"attn/{x}", y) for x, y in zip(names, shapes, strict=True)))


def test_the_head_of_a_model_whose_layers_have_no_names():
    body = {"Embed_0/embedding": "99 16"} | dense("Dense_0", "16i 64o")
    assert_routes(body | dense("Dense_1", "64i 16o"))  # It is tied to the embedding.
    assert_routes(body | dense("Dense_1", "64 99"))


def test_an_mlp_may_hold_the_head():
    body = dense("cnn/Conv_0", "3i 3i 3i 8o") | dense("mlp/Dense_0", "8i 16o")
    assert_routes(body | dense("mlp/Dense_1", "16 4"))


def test_plain_arrays_with_more_experts_than_features():
    assert_routes({"router": "16i 32o", "up": "32s 16i 64o", "down": "32s 64i 16o", "ln": "16"})


def test_pytorch_s_names_and_order():
    block = {"fc1.weight": "32o 8i", "fc1.bias": "32", "fc2.weight": "8o 32i"}
    block |= {"conv.weight": "8o 8i 5i 5i"}
    assert_routes({"wte.weight": "99 8"} | {f"h.0.{path}": axes for path, axes in block.items()})


def test_haiku():
    def model(modules):
        leaves = {(name, key): axes for name, each in modules.items() for key, axes in each.items()}
        tree = unflatten_dict({key: tree_of({"x": axes})["x"] for key, axes in leaves.items()})
        assert flatten_dict(gx.matrix_routes(tree)) == {k: route_of(x) for k, x in leaves.items()}

    hidden = {"w": "64i 64o", "b": "64"}
    model({"mlp/~/linear_0": hidden, "mlp/~/linear_1": hidden, "mlp/~/linear_2": {"w": "64 10"}})
    batch_norm = {"scale": "1 1 1 64", "offset": "1 1 1 64"}
    model(
        {f"net/~/block_0/~/conv_{k}": {"w": "3i 3i 64i 64o"} for k in "01"}
        | {f"net/~/block_0/~/batchnorm_{k}": batch_norm for k in "01"}
        | {"net/~/logits": {"w": "64 10", "b": "10"}}
    )
    stack = "transformer/__layer_stack_no_per_layer"
    model(
        {f"{stack}/multi_head_attention/{x}": scanned(hidden, 0, 6) for x in ("query", "linear")}
        | {f"{stack}/layer_norm": {"scale": "6 64", "offset": "6 64"}}
        | {"embed": {"embeddings": "99 64"}, "linear": {"w": "64 99", "b": "99"}}
    )


@pytest.mark.parametrize(
    "leaves",
    [
        {"mix/kernel": "32 4 16"},
        {"mix/kernel": "4 32 16"},
        {"w": "64 3 48"},
        {"body/Conv_0/kernel": "6 3 3 16 16"},
        {"layers_0/kernel": "3 4 8", "layers_1/kernel": "3 8 8"},
        {"w": "4 6 64 48"},
        {"body/norm/scale": "8 8", "body/up/kernel": "8 8 8"},
        {f"layers_{k}/mix/kernel": "32 4 16" for k in range(12)},
    ],
    ids=lambda leaves: str(next(iter(leaves.items()))),
)
@pytest.mark.parametrize("factory", [gx.muon, lambda _, **axes: gx.scale_by_soap(**axes)])
def test_an_ambiguous_layout_is_refused_with_the_call_that_settles_it(leaves, factory):
    params = tree_of(leaves)
    with pytest.raises(ValueError, match="cannot tell which axes") as refusal:
        jax.eval_shape(factory(0.1).init, params)
    call = re.search(r"`(\w+=gx.matrix_routes.*?)`", str(refusal.value))[1]
    assert call.count("MatrixAxes") <= 2
    jax.eval_shape(factory(0.1, **eval(f"dict({call})", {"gx": gx, "params": params})).init, params)


@pytest.mark.parametrize(
    ("names", "route"),
    [
        (("embed", "layers", "mlp"), ((0,), (2,))),
        (("layers", "embed", "mlp"), ((1,), (2,))),
        (("exp", None, "model"), ((1,), (2,))),
        (("embed", "heads", "kv"), ((0,), (1, 2))),
        (("heads", "kv", "embed"), ((0, 1), (2,))),
        (("heads", "embed", "kv"), ((1,), (0, 2))),
        (("embed", "layers", "vocab"), None),
    ],
)
def test_linen_s_axis_names_settle_a_layout(names, route):
    kernel = nn.LogicallyPartitioned(np.ones((8, 8, 8), "f4"), names)
    assert gx.matrix_routes({"mix": {"kernel": kernel}})["mix"]["kernel"] == route


def test_a_matrix_split_over_a_mesh_axis_called_expert_is_no_stack():
    kernel = nn.Partitioned(np.ones((8, 8), "f4"), ("expert", None))
    assert gx.matrix_routes({"mix": {"kernel": kernel}})["mix"]["kernel"] == ((0,), (1,))
