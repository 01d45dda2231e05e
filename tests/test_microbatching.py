"""Microbatching."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax import microbatching as theirs

from gradxform import microbatching as ours
from gradxform.microbatching import (
    AccumulationType,
    Accumulator,
    micro_grad,
    micro_vmap,
    microbatch,
)
from gradxform.optax_compat import microbatching as compat

X = np.random.default_rng(0).normal(size=(12, 3)).astype("f4")
W = np.array([1, -2, 0.5], "f4")
MEAN, SUM, RUNNING_MEAN, CONCAT = AccumulationType


def loss(w, x):
    return jnp.sum(jnp.tanh(x @ w))


def assert_close(got, want):
    chex.assert_trees_all_close(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("real", [None, 2])
def test_matches_optax(real):
    def run(lib, real):
        kinds = tuple(lib.AccumulationType)
        options = {"microbatch_size": 3, "accumulator": kinds, "num_real_microbatches": real}
        grads, aux = lib.micro_grad(
            lambda w, x: (loss(w, x), x),
            has_aux=True,
            transform_fn=lambda g: (g**2,) * 4,
            metrics_fn=jnp.linalg.norm,
            **options,
        )(W, X)
        return (
            lib.microbatch(lambda w, x: (w * x,) * 4, 1, **options)(W, X),
            lib.micro_vmap(lambda w, x: (w * x,) * 4, (None, 1), **options)(W, X.T),
            lib.reshape_batch_axis(X.T, 3, 1),
            grads,
            aux._asdict(),
        )

    assert_close(*(jax.jit(run, static_argnums=0)(lib, real) for lib in (ours, theirs)))


def test_equals_the_whole_batch():
    @jax.jit
    def gradients():
        return [
            jax.grad(loss)(W, X),
            microbatch(jax.grad(loss), 1, 4)(W, X),
            jax.grad(microbatch(loss, 1, 4))(W, x=X),
            jax.grad(microbatch(loss, (), 4, argnames="x", in_axes=-2))(W, X),
            micro_grad(loss, keep_batch_dim=False)(W, X)[0],
            micro_vmap(lambda *, x: jax.grad(loss)(W, x), microbatch_size=4, accumulator=SUM)(x=X),
        ]

    want, *others = gradients()
    assert_close(others, [want] * len(others))


def weighted(w, x, *, weight, power=1):
    return jnp.sum(weight * loss(w, x) ** power)


def test_calls_that_optax_accepts():
    def run(lib):
        kinds = lib.AccumulationType.CONCAT, lib.AccumulationType.SUM
        return [
            lib.micro_grad(loss, microbatch_size=4)(W, x=X)[0],
            lib.micro_grad(loss, microbatch_size=4)(x=X, w=W)[0],
            lib.micro_grad(weighted, microbatch_size=4)(W, X, weight=X[:, 0])[0],
            lib.micro_vmap(jax.grad(loss), (None, 1), microbatch_size=4)(w=W, x=X.T),
            lib.micro_vmap(lambda x: x.sum(), 1, microbatch_size=4)(x=X.T),
            lib.microbatch(jax.grad(loss), 1, 4)(x=X, w=W),
            lib.microbatch(loss, -1, 4)(W, X),
            lib.microbatch(lambda x: (x, x.sum(0)), 0, 4, kinds)(X[:0]),
        ]

    assert_close(*(jax.jit(run, static_argnums=0)(lib) for lib in (compat, theirs)))
    with pytest.raises(NotImplementedError):
        compat.micro_vmap(loss, out_axes=1)


@pytest.mark.parametrize("lib", [ours, compat])
def test_other_keywords_go_to_the_loss_whole(lib):
    got, _ = jax.jit(lambda: lib.micro_grad(weighted)(W, x=X, weight=W, power=1))()
    assert_close(got, W.sum() * jax.grad(loss)(W, X))


def test_sums_neither_stall_nor_overflow():
    def total(x, kind, size=1):
        return micro_vmap(lambda x: x, microbatch_size=size, accumulator=kind)(x)

    ones = np.ones(1024, jnp.bfloat16)
    got = microbatch(jnp.sum, 0, 1)(ones)
    assert (got, got.dtype) == (1024, jnp.bfloat16)
    assert total(np.full(8, 6e4, "f2"), MEAN, 4) == 6e4
    assert total(np.full(8, 100, "i1"), SUM) == 800
    assert microbatch(lambda x: x[0] > 0, 0, 1)(ones) == 1024


def test_own_accumulator():
    norm = Accumulator(
        lambda like: jnp.zeros(like.shape), lambda c, x, i: c + x, jnp.sqrt, lambda x: (x**2).sum(0)
    )
    for size in (None, 4):
        got = micro_vmap(lambda x: x, microbatch_size=size, accumulator=norm)(X)
        assert_close(got, np.linalg.norm(X, axis=0))


def test_sharded_batches():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    double = microbatch(lambda x: (2 * x, x.sum(0)), 0, 2, (CONCAT, SUM))

    def per_shard(x):
        rows, total = double(x)
        return rows, jax.lax.psum(total, "x")

    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("x"))
        for run in (double, jax.shard_map(per_shard, out_specs=(jax.P("x"), jax.P()))):
            rows, total = jax.jit(run)(x)
            assert rows.sharding.is_equivalent_to(x.sharding, 2)
            assert_close(jax.device_get((rows, total)), (2 * X, X.sum(0)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: microbatch(loss, 1, 5)(W, X), "must divide the batch of 12"),
        (lambda: microbatch(loss, 1, 0), "`microbatch_size` must be"),
        (lambda: microbatch(loss, (0, 1), 3)(W, X), "one batch size"),
        (lambda: microbatch(loss, 2, 3)(W, X), "was not passed"),
        (lambda: microbatch(loss, 1, 3, "sum")(W, X), "`accumulator` must"),
        (lambda: microbatch(loss, 1, 3, num_real_microbatches=5)(W, X), r"in \[0, 4\]"),
        (lambda: micro_vmap(loss, out_axes=1), "`out_axes` must be 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
