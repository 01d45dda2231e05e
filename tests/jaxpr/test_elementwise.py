"""`is_elementwise` accepts one formula of each entry, and nothing that depends on the shape."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradxform as gx
from gradxform.jaxpr import is_elementwise

ARRAYS = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(5,), (3, 3), ()]]
KEY = jax.random.key(0)


def with_backward(pull_back):
    function = jax.custom_vjp(lambda x: 2 * x)
    function.defvjp(lambda x: (function(x), None), lambda _, g: (pull_back(g),))
    return function


def with_tangent(forward):
    function = jax.custom_jvp(forward)
    function.defjvps(lambda tangent, result, x: tangent)
    return function


def printing(x):
    jax.debug.print("{}", x)
    return x


ACCEPTED = {
    "arithmetic": lambda x, s: jnp.where(x > 0, jnp.log1p(x), s) / jnp.clip(x, 1, 2) ** 2,
    "filled arrays": lambda x, s: jnp.zeros_like(x) + jnp.full(x.shape, s) + jnp.float32(3),
    "library functions": lambda x, s: jax.nn.softplus(jnp.nan_to_num(x)) + jax.nn.relu(x),
    "bits": lambda x, s: lax.bitcast_convert_type(x, jnp.uint32) >> 16,
    "jit": lambda x, s: jax.jit(lambda a, b: a * b * s)(x, 2.0),
    "checkpoint": lambda x, s: jax.checkpoint(jnp.sin)(x),
    "cond": lambda x, s: lax.cond(s > 0, jnp.sin, lambda a: a * s, x),
    "fori_loop": lambda x, s: lax.fori_loop(0, 3, lambda k, a: a * k + x, x),
    "while_loop": lambda x, s: lax.fori_loop(0, s.astype(int), lambda k, a: a * x, x),
    "custom_vjp": lambda x, s: with_backward(jnp.tanh)(x),
    "print": lambda x, s: printing(x),
}

REFUSED = {
    "size": lambda x, s: x / x.size,
    "size as an argument of a jit": lambda x, s: jnp.clip(x, 0, x.size**-0.5),
    "size closed over by a jit": lambda x, s: jax.jit(lambda a: a * x.size)(x),
    "size in a filled array": lambda x, s: x * jnp.full_like(x, x.size),
    "size as a result": lambda x, s: (x, float(x.size)),
    "size in NumPy": lambda x, s: x * np.asarray(x.size, "f4"),
    "size in a far digit": lambda x, s: x * np.float32(1 + x.size * 2e-7),
    "size in a branch": lambda x, s: lax.cond(s > 0, lambda: x * x.size, lambda: x),
    "size in a custom_jvp": lambda x, s: with_tangent(lambda a: a * a.size)(x),
    "rank as a power": lambda x, s: x ** (x.ndim + 2),
    "rank as a count of steps": lambda x, s: lax.fori_loop(0, x.ndim + 2, lambda k, a: a * a, x),
    "rank picks the order": lambda x, s: x - s if x.ndim > 1 else s - x,
    "rank picks the result": lambda x, s: (x + 1, x * 2)[x.ndim > 1],
    "rank picks a dtype": lambda x, s: x.astype("f2" if x.ndim > 1 else jnp.bfloat16),
    "iota": lambda x, s: x + lax.broadcasted_iota("f4", x.shape, 0) if x.ndim else x,
    "NumPy array": lambda x, s: x * np.arange(x.size, dtype="f4").reshape(x.shape),
    "mean": lambda x, s: x - x.mean(),
    "cumsum": lambda x, s: x.cumsum().reshape(x.shape),
    "sort": lambda x, s: jnp.sort(x) if x.ndim else x,
    "flip": lambda x, s: jnp.flip(x),
    "transpose": lambda x, s: x.T,
    "scan over entries": lambda x, s: lax.scan(lambda c, a: (a, c), x[0], x)[1] if x.ndim else x,
    "random numbers": lambda x, s: x + jax.random.normal(KEY, x.shape),
    "callback": lambda x, s: jax.pure_callback(np.flip, x, x),
    "custom_vjp that mixes cotangents": lambda x, s: with_backward(lambda g: g / g.max())(x),
}


def verdict(function, arrays):
    verdicts = []
    jax.eval_shape(lambda s: verdicts.append(is_elementwise(lambda x: function(x, s), arrays)), 1.0)
    return verdicts[0]


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    assert verdict(ACCEPTED[name], ARRAYS)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    assert not verdict(REFUSED[name], ARRAYS[:2])


def test_a_scan_over_a_vector_is_refused_although_its_body_has_only_scalars():
    def running_sum(x):
        return lax.scan(lambda total, a: (total + a, total), 0.0, x)[1]

    assert not is_elementwise(running_sum, ARRAYS[:1])


def test_two_traced_scalars_are_told_apart():
    def check(a, b):
        assert not is_elementwise(lambda x: x * (a if x.ndim > 1 else b), ARRAYS)

    jax.eval_shape(check, 1.0, 1.0)


def test_flatten_leaves_a_rule_that_reads_its_size_unpacked():
    def rule(g, trace):
        return jnp.clip(trace + g, -(g.size**-0.5), g.size**-0.5), trace + g

    tx = gx.flatten(gx.lift(rule, optax.TraceState, trace=gx.Slot()))
    grads = [jnp.ones(4), jnp.ones(100)]
    updates, _ = tx.update(grads, tx.init(grads))
    np.testing.assert_allclose([updates[0][0], updates[1][0]], [0.5, 0.1], 1e-6)
