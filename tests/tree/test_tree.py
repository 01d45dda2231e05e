import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import gradxform as gx
from gradxform import tree
from tests.support import problem

A, B = problem(1)[0], problem(1, seed=1)[0]
C = {key: A[key] + 1j * B[key] for key in A}
MASK = {"bias": False, "kernel": True}


def test_names_and_signatures_are_those_of_optax():
    def signature(f):
        return [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]

    names = {name for name in dir(optax.tree) if name[0] != "_"}
    assert set(tree.__all__) == names | {"NamedTupleKey"}
    for name in names:
        assert signature(getattr(tree, name)) == signature(getattr(optax.tree, name))


def test_arithmetic_matches_optax():
    def everything(t, a, b, c):
        key, counts = jax.random.key(0), [jnp.arange(3), jnp.array(True)]
        return [
            [t.add(a, b, a), t.sub(a, b), t.mul(a, b), t.div(a, b), t.scale(2.0, a)],
            [t.add_scale(a, 0.5, b), t.conj(c), t.real(c), t.clip(a, 0.0), t.where(False, a, b)],
            [t.batch_shape(a, (2,)), t.cast_like(a, t.cast(b, jnp.float16)), t.size(a)],
            [t.zeros_like(c), t.ones_like(a, jnp.int32), t.full_like(counts, 1)],
            [t.random_like(key, a), t.unwrap_random_key_data(t.split_key_like(key, a))],
            [t.sum(c), t.sum(counts), t.max(a), t.min(a), t.vdot(c, b), t.vdot(a, b)],
            [t.norm(c), t.norm(c, squared=True), t.norm(a, 1), t.norm(a, "inf")],
            [t.allclose(a, a), t.allclose(a, b), t.bias_correction(a, 0.9, 3)],
            [t.update_moment(a, b, 0.9, 3), t.update_moment_per_elem_norm(c, b, 0.5, 2)],
            [t.update_infinity_moment(c, b, 0.9, 0.1)],
        ]

    got, want = (jax.jit(everything, static_argnums=0)(t, A, B, C) for t in (tree, optax.tree))
    chex.assert_trees_all_close(got, want, rtol=1e-5, atol=1e-6)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)


def test_dtype():
    mixed = [np.float16(1), np.float32(1)]
    found = [tree.dtype(mixed, how) for how in ("promote", "highest", "lowest")]
    assert [*found, tree.dtype([])] == [np.float32, np.float32, np.float16, np.float32]
    for leaves, how in [(mixed, None), ([np.float16(1), jnp.bfloat16(1)], "highest")]:
        with pytest.raises(ValueError, match="promote"):
            tree.dtype(leaves, how)


def test_totals_neither_overflow_nor_cancel():
    @jax.jit
    def totals(half, huge):
        with jax.numpy_dtype_promotion("strict"):
            return [
                *(tree.sum(half), tree.vdot(half, half), tree.norm(half), tree.norm(huge)),
                tree.bias_correction(1.0, 0.999999, 1),
                tree.update_moment(huge, 0 * huge, 0.9, 2)[0] < np.inf,
                jax.grad(tree.norm)(0 * huge)[0],
                tree.norm([]),
            ]

    got = totals([np.full(400, 300, np.float16), None], np.float32([3e30, 4e30]))
    assert_allclose(np.array(got), [12e4, 36e6, 6000, 5e30, 1e6, 1, 0, 0], rtol=1e-5)


def test_half_precision_moment_does_not_stall():
    g = jnp.ones(1024, jnp.bfloat16)
    moment = jax.lax.fori_loop(0, 2000, lambda _, m: tree.update_moment(g, m, 0.999, 1), 0 * g)
    assert_allclose(np.asarray(moment, float).mean(), 1 - 0.999**2000, rtol=1e-2)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_new_trees_keep_their_sharding(kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    x = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, jax.P("x")))
    make = jax.jit(
        lambda x, key: [tree.zeros_like(x), tree.ones_like(x, "int8"), tree.random_like(key, x)]
    )
    assert all(y.sharding.is_equivalent_to(x.sharding, 1) for y in make(x, jax.random.key(0)))


def test_get_and_set_match_optax():
    state = jax.eval_shape(optax.inject_hyperparams(optax.adam)(lambda t: 0.1).init, A)
    for key in ("count", "learning_rate", "ScaleByAdamState", "bias", "absent"):
        got, want = (
            [(jax.tree_util.keystr(path), value) for path, value in t.get_all_with_path(state, key)]
            for t in (tree, optax.tree)
        )
        assert got == want
    assert tree.set(state, learning_rate=3) == optax.tree.set(state, learning_rate=3)
    counts = tree.get_all_with_path(tree.set(state, count=3), "count")
    assert [value for _, value in counts] == [3, 3, 3]

    def in_adam(path, _):
        return path[-1] == tree.NamedTupleKey("ScaleByAdamState", "count")

    assert tree.get(tree.set(state, in_adam, count=7), "count", filtering=in_adam) == 7
    assert tree.get(state, "absent", 5) == 5
    with pytest.raises(KeyError, match="multiple"):
        tree.get(state, "count")
    with pytest.raises(KeyError, match="absent"):
        tree.set(state, absent=1)


@pytest.mark.parametrize("library", [gx, optax])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: o.adam(0.1), "-bkbk"),
        (lambda o: o.adamw(0.1, mask=MASK), "-bkbk"),
        (lambda o: o.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)), "-bkbk"),
        (lambda o: o.masked(o.scale_by_adam(), MASK), "-kk"),
        (lambda o: o.masked(o.scale_by_schedule(lambda t: 1.0), MASK), "-"),
        (lambda o: optax.MultiSteps(o.sgd(0.1, 0.9), 2), "--bkbk"),
        (
            lambda o: optax.partition(
                {"x": o.adam(0.1), "y": o.sgd(0.1, 0.9)}, {"bias": "x", "kernel": "y"}
            ),
            "-bbk",
        ),
    ],
)
def test_map_params(library, make, expected):
    tx, names = make(library), {"bias": "b", "kernel": "k"}
    state = jax.eval_shape(tx.init, A)
    got = tree.map_params(tx, lambda _, n: n, state, names, transform_non_params=lambda _: "-")
    assert "".join(jax.tree.leaves(got)) == expected
    assert jax.tree.structure(got) == jax.tree.structure(state)


def test_map_params_on_a_bare_array_and_from_optax():
    tx = gx.adamw(0.1)
    state = jax.eval_shape(tx.init, A["bias"])
    for map_params in (tree.map_params, optax.tree_map_params):
        assert map_params(tx, lambda _: "p", state)[0][1:] == ("p", "p")


def test_refusals():
    with pytest.raises(ValueError, match="mirror"):
        tree.map_params(gx.adam(0.1), abs, jax.eval_shape(gx.sgd(0.1, 0.9).init, A))
    with pytest.raises(ValueError, match="shape"):
        tree.vdot(A["kernel"], A["kernel"].T)
    with pytest.raises(ValueError, match="shape"):
        tree.update_moment(A["bias"][:, None], A["bias"], 0.9, 1)
