"""Parameter trees shaped like real models, filled with noise."""

import functools
import itertools

import jax


def mlp():
    return [s for a, b in itertools.pairwise([64, 128, 128, 10]) for s in [(a, b), (b,)]]


def transformer(layers, width, vocabulary, context):
    norm = [(width,), (width,)]
    dense = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *(shape for a, b in dense for shape in [(a, b), (b,)])]
    return [(vocabulary, width), (context, width), *block * layers, *norm]


def stacked(layers, width, vocabulary, context):
    """The same model for `scan`: each leaf holds one weight of all the layers."""
    shapes = transformer(1, width, vocabulary, context)
    return [*shapes[:2], *((layers, *shape) for shape in shapes[2:-2]), *shapes[-2:]]


def resnet50():
    def convolution(size, inputs, outputs):
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = convolution(7, 3, 64), 64
    for blocks, width in [(3, 64), (4, 128), (6, 256), (3, 512)]:
        shapes += convolution(1, channels, 4 * width)
        for _ in range(blocks):
            shapes += convolution(1, channels, width) + convolution(3, width, width)
            shapes += convolution(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (channels, 1000), (1000,)]


TREES = {
    "mlp": mlp(),  # 26 thousand parameters in 6 leaves.
    "leaves-50": transformer(4, 16, 65, 64)[:50],
    "leaves-500": transformer(42, 16, 65, 64)[:500],
    "leaves-600": transformer(50, 16, 65, 64)[:600],
    "gpt-1.5m": transformer(7, 128, 1024, 128),
    "gpt-15m": transformer(7, 384, 8000, 256),
    "resnet-50": resnet50(),  # 25.6 million in 161.
    "gpt-2": transformer(12, 768, 50257, 1024),  # 124 million in 148.
    # Leaves so large that a GPU, and not the Python that calls it, sets the pace.
    "layer-3072": transformer(1, 3072, 8000, 256),  # 139 million in 16.
    "gpt-700m": transformer(12, 2048, 50257, 1024),  # 709 million in 148.
    "stacked-700m": stacked(12, 2048, 50257, 1024),  # The same in 16.
}


@functools.partial(jax.jit, static_argnums=(2, 3))
def noise(seed, index, shape, dtype):
    return jax.random.normal(jax.random.fold_in(jax.random.key(seed), index), shape).astype(dtype)


def random_tree(shapes, seed, dtype="float32", batch=()):
    return {f"leaf{k:04}": noise(seed, k, (*batch, *s), dtype) for k, s in enumerate(shapes)}


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
