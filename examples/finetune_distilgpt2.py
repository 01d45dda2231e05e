"""Fine-tune distilgpt2 on a text file: with Optax's AdamW, then with gradxform's leanest setting.

    pip install . optax huggingface_hub safetensors "tokenizers>=1"
    python examples/finetune_distilgpt2.py YOUR_TEXT.txt

Both runs see the same batches and compute in float32. The last tenth of the text is held out.
"""

import argparse
import concurrent.futures
import multiprocessing
import pathlib
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import gradxform as gx

MODEL, LAYERS, HEADS, POSITIONS = "distilbert/distilgpt2", 6, 12, 1024
PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def pretrained(dtype):
    """The published weights, with the blocks stacked for `scan`."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:

        def read(name):
            return file.get_tensor(f"transformer.{name}").astype(dtype)

        def stack(name):
            return jnp.asarray(np.stack([read(f"h.{k}.{name}") for k in range(LAYERS)]))

        return {
            "wte": jnp.asarray(read("wte.weight")),
            "wpe": jnp.asarray(read("wpe.weight")),
            "h": {x: {key: stack(f"{x}.{key}") for key in ("weight", "bias")} for x in PARTS},
            "ln_f": {key: jnp.asarray(read(f"ln_f.{key}")) for key in ("weight", "bias")},
        }


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def layer_norm(layer, x):
    return jax.nn.standardize(x, epsilon=1e-5) * layer["weight"] + layer["bias"]


def block(x, layers):
    fused = dense(layers["attn.c_attn"], layer_norm(layers["ln_1"], x))
    q, k, v = jnp.split(fused.reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x += dense(layers["attn.c_proj"], mixed)
    hidden = jax.nn.gelu(dense(layers["mlp.c_fc"], layer_norm(layers["ln_2"], x)))
    return x + dense(layers["mlp.c_proj"], hidden), None


def loss_of(params, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = params["wte"][inputs].astype(jnp.float32) + params["wpe"][: inputs.shape[1]]
    x, _ = jax.lax.scan(block, x, params["h"])
    logits = layer_norm(params["ln_f"], x) @ params["wte"].T
    return gx.losses.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def adamw(library, options):
    rate = library.linear_schedule(options.rate, 0.0, options.steps)
    mask = gx.select(r"\.c_\w+/weight")
    return library.chain(
        library.clip_by_global_norm(1.0), library.adamw(rate, weight_decay=0.01, mask=mask)
    )


def optax_step(tx):
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def peak_bytes():
    """The most that the accelerator has held; on CPU, that this process has."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fine_tune(is_ours, batches, held_out, options):
    """One column of the table."""
    if is_ours:
        tx = gx.compress_state(adamw(gx, options), jnp.int8)
        params, step = (
            pretrained(jnp.bfloat16),
            gx.train_step(tx, loss_of),
        )
    else:
        tx = adamw(optax, options)
        params, step = pretrained(jnp.float32), optax_step(tx)

    def evaluate(params):
        return np.mean([jax.jit(loss_of)(params, tokens).item() for tokens in held_out])

    before, state, start = evaluate(params), tx.init(params), time.perf_counter()
    step = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0]).compile()
    compiling, seconds = time.perf_counter() - start, []
    for tokens in batches:
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, tokens))
        seconds.append(time.perf_counter() - start)
    return {
        "held-out loss before": f"{before:.4f}",
        "held-out loss after": f"{evaluate(params):.4f}",
        "parameters, MB": f"{sum(x.nbytes for x in jax.tree.leaves(params)) / 1e6:.0f}",
        "optimizer state, MB": f"{sum(x.nbytes for x in jax.tree.leaves(state)) / 1e6:.0f}",
        "temporaries as compiled, MB": f"{step.memory_analysis().temp_size_in_bytes / 1e6:.0f}",
        "measured peak, MB": f"{peak_bytes() / 1e6:.0f}",
        "compiling, s": f"{compiling:.1f}",
        "median step, s": f"{np.median(seconds):.3f}",
    }


def windows(tokens, count, options):
    """`count` batches of passages from random places."""
    shape = count, options.batch, 1
    starts = np.random.default_rng(0).integers(len(tokens) - options.context, size=shape)
    return tokens[starts + np.arange(options.context + 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=pathlib.Path, help="a file of UTF-8 text")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--eval-batches", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-4, help="the first learning rate")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.context, options.eval_batches) < 1:
        parser.error("--steps, --batch, --context and --eval-batches must be at least 1")
    if options.context > POSITIONS:
        parser.error(f"--context must be at most {POSITIONS}")
    try:
        text = options.text.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if (size := len(tokens) // 10) <= options.context:
        parser.error(f"a tenth of the text is only {size} tokens: lower --context")
    batches = windows(tokens[:-size], options.steps, options)
    held_out = windows(tokens[-size:], options.eval_batches, options)

    # Each run has a process of its own, so that it has its own peak of memory.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        theirs, ours = (
            pool.submit(fine_tune, is_ours, batches, held_out, options).result()
            for is_ours in (False, True)
        )
    print(f"{'':28}{'Optax, float32':>16}{'gradxform, bfloat16 and int8':>30}")
    for name in ours:
        print(f"{name:28}{theirs[name]:>16}{ours[name]:>30}")


if __name__ == "__main__":
    main()
