"""Compile gradxform's steps and Optax's for an H200, with no GPU, and print what they would cost.

Run it as `JAX_PLATFORMS=cpu python -m benchmarks.gpu`, with the extra `cuda-model` installed.
Bytes are for each parameter, and each pair is ours and then Optax's. Times are modelled.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import gradxform as gx
from benchmarks import cuda_model
from benchmarks.cases import CASES, HEADLINE
from benchmarks.steps import LIBRARIES, stepper
from benchmarks.timing import Report
from benchmarks.trees import TREES

# The dtypes of our state and parameters, and of Optax's parameters, which its state follows.
PRECISIONS = {
    "float32": (None, "float32", "float32"),
    "bfloat16": (None, "bfloat16", "bfloat16"),
    "all-bfloat16": ("bfloat16", "bfloat16", "bfloat16"),
    "int8": ("int8", "float32", "float32"),
    "int8-bfloat16": ("int8", "bfloat16", "float32"),
}
# Whole steps are of residual gated MLPs: the number of layers, and whether `scan` runs them.
MODELS = {"scanned": (32, True), "unrolled": (8, False)}
WIDTH, HIDDEN, TOKENS = 2048, 8192, 512


def abstract(shapes, dtype):
    return {f"leaf{k:04}": jax.ShapeDtypeStruct(shape, dtype) for k, shape in enumerate(shapes)}


def count(params):
    return sum(leaf.size for leaf in params.values())


def step_cost(library, tx, params, extra=None):
    """Of `update` and `apply_updates`, with the parameters and the state donated."""
    carry = params, jax.eval_shape(tx.init, params)
    return cuda_model.measure(stepper(library, tx, extra), carry, params, donate_argnums=0)


def model_shapes(name):
    layers, is_scanned = MODELS[name]
    layer = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    return [(layers, *shape) for shape in layer] if is_scanned else layer * layers


def loss(params, x):
    @jax.checkpoint
    def layer(x, weights):
        gate, up, down = weights
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, None

    weights = list(params.values())
    if weights[0].ndim == 3:
        x, _ = jax.lax.scan(layer, x, weights)
    else:
        for k in range(0, len(weights), 3):
            x, _ = layer(x, weights[k : k + 3])
    return jnp.mean(x.astype(jnp.float32) ** 2)


def training_cost(library, tx, params, extra=None):
    """The same with the forward and backward passes. Only its memory is to be trusted."""
    step = stepper(library, tx, extra)
    batch = jax.ShapeDtypeStruct((TOKENS, WIDTH), next(iter(params.values())).dtype)
    carry = params, jax.eval_shape(tx.init, params)
    return cuda_model.measure(
        lambda carry, x: step(carry, jax.grad(loss)(carry[0], x)), carry, batch, donate_argnums=0
    )


def mesh_cost(tx, shapes, dtype, kind, mesh_shape=(8,)):
    """`step_cost` on eight cards. Each matrix is split over every mesh axis, vectors are not."""
    names = ("data", "model")[: len(mesh_shape)]
    cards = np.reshape(cuda_model.devices(8), mesh_shape)
    mesh = jax.sharding.Mesh(cards, names, axis_types=(kind,) * len(names))

    def placed(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params = {
        key: placed(x, jax.NamedSharding(mesh, jax.P(*names) if x.ndim > 1 else jax.P()))
        for key, x in abstract(shapes, dtype).items()
    }
    state = jax.tree.map(placed, jax.eval_shape(tx.init, params), gx.state_shardings(tx, params))
    return cuda_model.measure(stepper(gx, tx), (params, state), params, donate_argnums=0)


def costs(name, shapes, precision="float32", cost=step_cost):
    """Ours and Optax's, for one of `CASES`."""
    case, (storage, *dtypes) = CASES[name], PRECISIONS[precision]
    for (label, library), dtype in zip(LIBRARIES.items(), dtypes, strict=True):
        tx = case.make(library)
        if storage and label == "ours":
            tx = gx.compress_state(tx, storage)
        yield cost(library, tx, abstract(shapes, dtype), case.extra)


def per_parameter(sizes, shapes):
    return ", ".join(f"{size / sum(map(np.prod, shapes)):.1f}" for size in sizes)


def steps(cases, trees, precisions):
    header = "case", "tree", "precision", "speed-up", "bytes moved", "kernels", "temporaries"
    report = Report("Optimizer steps", *header)
    for tree, precision, name in itertools.product(trees, precisions, cases):
        ours, theirs = both = list(costs(name, TREES[tree], precision))
        cycle = CASES[name].cycle
        kernels, moved = zip(*(each.per_call(cycle) for each in both), strict=True)
        report.row(
            *(name, tree, precision, f"**{theirs.seconds(cycle) / ours.seconds(cycle):.2f}**"),
            per_parameter(moved, TREES[tree]),
            ", ".join(f"{each:.0f}" for each in kernels),
            per_parameter((each.temporary for each in both), TREES[tree]),
        )


def training(cases, models, precisions):
    report = Report("Whole training steps", "case", "model", "precision", "peak bytes")
    for model, precision, name in itertools.product(models, precisions, cases):
        shapes = model_shapes(model)
        peaks = [each.peak for each in costs(name, shapes, precision, training_cost)]
        report.row(name, model, precision, per_parameter(peaks, shapes))


def collectives(cases, precisions):
    report = Report("Collectives on eight cards", "case", "precision", "axes", "collectives")
    shapes = [(2048, 2048)] * 8 + [(2048, 8192), (2048,)]
    kinds = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
    for name, precision, kind in itertools.product(cases, precisions, kinds):
        tx, (storage, dtype, _) = CASES[name].make(LIBRARIES["ours"]), PRECISIONS[precision]
        cost = mesh_cost(gx.compress_state(tx, storage) if storage else tx, shapes, dtype, kind)
        found = ", ".join(f"{number} {each}" for each, number in cost.collectives.items())
        report.row(name, precision, kind.name, found or "none")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "all"], metavar="CASE")
    parser.add_argument("--trees", nargs="*", choices=TREES, default=["stacked-700m"])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=[], help="whole steps")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["float32"])
    parser.add_argument("--collectives", action="store_true", help="on a mesh of eight cards")
    args = parser.parse_args()
    cases = CASES if "all" in (args.cases or ()) else args.cases or HEADLINE
    print(f"## JAX {jax.__version__}, compiled for an NVIDIA H200")
    if args.trees:
        steps(cases, args.trees, args.precisions)
    if args.models:
        training(cases, args.models, args.precisions)
    if args.collectives:
        collectives(cases, args.precisions)


if __name__ == "__main__":
    main()
