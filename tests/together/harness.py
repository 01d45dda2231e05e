"""One small training problem, run in any host and on any placement."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType

import gradxform as gx

STEPS = 240
# The matrices are large enough to be compressed, and for their traces to be rewritten. The table's
# rows are two int8 blocks long, so that four shards cut through the blocks.
SHAPES = {"bias": (256,), "embedding": (512, 64), "kernel": (128, 256)}
SPECS = {"bias": jax.P(), "embedding": jax.P(None, "d"), "kernel": jax.P("d", None)}

_rng = np.random.default_rng(0)
START = {k: (0.25 * _rng.normal(size=s)).astype(jnp.bfloat16) for k, s in SHAPES.items()}
TARGET = {k: _rng.normal(size=s).astype("f4") for k, s in SHAPES.items()}
_NOISE = {k: 0.3 * _rng.normal(size=s).astype("f4") for k, s in SHAPES.items()}
_IDS = _rng.integers(32, 512, (STEPS, 192))  # The first rows are never used.


def gradient(step, params, is_sparse):
    """That of a bowl whose centre wobbles."""
    grads = {
        key: (p.astype("f4") - TARGET[key] + jnp.sin(2.0 * step) * _NOISE[key]).astype(p.dtype)
        for key, p in params.items()
    }
    if is_sparse:
        ids, table = jnp.asarray(_IDS)[step], grads["embedding"]
        grads["embedding"] = gx.SparseRows(ids, table[ids], table.shape)
    return grads


class Loop:
    """A plain loop. Each host holds the parameters and the state in a pytree of its own."""

    def __init__(self, tx, wrap_params):
        self.tx, self.wrap_params = tx, wrap_params

    def start(self, params):
        params = self.wrap_params(params)
        return params, self.tx.init(params)

    def params(self, carry):
        return getattr(carry[0], "fast", carry[0])

    def step(self, carry, grads):
        updates, state = self.tx.update(grads, carry[1], carry[0])
        return gx.apply_updates(carry[0], updates), state

    def halfway(self, carry, params):
        return carry


class Restored(Loop):
    def halfway(self, carry, params):
        restored = serialization.from_bytes(self.start(params), serialization.to_bytes(carry))
        return jax.device_put(restored, jax.tree.map(lambda x: x.sharding, carry))


class Linen(Loop):
    def boxed(self, tree):
        names = {key: (*spec, None)[: len(SHAPES[key])] for key, spec in SPECS.items()}
        return {key: nn.Partitioned(x, names[key]) for key, x in tree.items()}

    def start(self, params):
        return TrainState.create(apply_fn=None, params=self.boxed(params), tx=self.tx)

    def params(self, carry):
        return {key: box.value for key, box in carry.params.items()}

    def step(self, carry, grads):
        return carry.apply_gradients(grads=self.boxed(grads))


class NNX(Loop):
    def start(self, params):
        # Flax 0.12.12's NNX does not import on JAX 0.12.2.
        self.nnx = nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
        model = nnx.Dict({key: nnx.Param(x) for key, x in params.items()})
        self.graph, carry = nnx.split((model, nnx.Optimizer(model, self.tx, wrt=nnx.Param)))
        return carry

    def params(self, carry):
        return {key: carry[0][key][...] for key in SHAPES}

    def step(self, carry, grads):
        model, optimizer = self.nnx.merge(self.graph, carry, copy=True)
        optimizer.update(model, self.nnx.State({k: self.nnx.Param(g) for k, g in grads.items()}))
        return self.nnx.state((model, optimizer))


class Model(eqx.Module):
    bias: jax.Array
    embedding: jax.Array
    kernel: jax.Array

    def __call__(self, ids):
        return self.embedding[ids]


class Equinox(Loop):
    def start(self, params):
        return Model(**params), self.tx.init(Model(**params))

    def params(self, carry):
        return {key: getattr(carry[0], key) for key in SHAPES}

    def step(self, carry, grads):
        updates, state = self.tx.update(Model(**grads), carry[1], carry[0])
        is_sparse = isinstance(updates.embedding, gx.SparseRows)
        return (gx.apply_updates if is_sparse else eqx.apply_updates)(carry[0], updates), state


HOSTS = {"loop": Loop, "restored": Restored, "linen": Linen, "nnx": NNX, "equinox": Equinox}
PLACEMENTS = ["one", "auto", "explicit", "shard_map"]


def _by_shape(tree, specs):
    """A spec for each leaf of a host's tree of parameters or gradients."""
    by_shape = {SHAPES[key]: spec for key, spec in specs.items()}
    return jax.tree.map(lambda x: by_shape.get(x.shape, jax.P()), tree)


def _in_shard_map(tx, mesh, specs):
    def sharded(params):
        return gx.sharded(tx, _by_shape(params, specs))

    def update(grads, state, params):
        own = _by_shape(params, specs)
        placed = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), own)
        held = gx.state_shardings(sharded(params), params, placed)
        held = jax.tree.structure(state).unflatten(x.spec for x in jax.tree.leaves(held))
        in_specs = _by_shape(grads, specs), held, own
        run = jax.shard_map(
            sharded(params).update, mesh=mesh, in_specs=in_specs, out_specs=(own, held)
        )
        return run(grads, state, params)

    return gx.GradientTransformation(lambda params: sharded(params).init(params), update)


def train(tx, dtype="float32", is_sparse=False, placement="one", host="loop", wrap=lambda p: p):
    """The parameters after `STEPS` steps, as float32."""
    params = {key: jnp.asarray(x, dtype) for key, x in START.items()}
    if placement != "one":
        kind = AxisType.Explicit if placement == "explicit" else AxisType.Auto
        mesh = jax.make_mesh((4,), ("d",), (kind,))
        # Inside `shard_map`, sparse rows need their table whole.
        specs = SPECS | ({"embedding": jax.P()} if is_sparse and placement == "shard_map" else {})
        params = jax.device_put(params, {k: jax.NamedSharding(mesh, x) for k, x in specs.items()})
        tx = _in_shard_map(tx, mesh, specs) if placement == "shard_map" else tx
    host = HOSTS[host](tx, wrap)

    @jax.jit
    def half(carry, first):
        def step(number, carry):
            return host.step(carry, gradient(first + number, host.params(carry), is_sparse))

        return jax.lax.fori_loop(0, STEPS // 2, step, carry)

    end = host.params(half(host.halfway(half(host.start(params), 0), params), STEPS // 2))
    assert {x.dtype for x in end.values()} == {jnp.dtype(dtype)}
    return {key: np.asarray(x, "f4") for key, x in end.items()}
