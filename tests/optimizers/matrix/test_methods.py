"""Muon and its kin, SOAP, Shampoo and grafting, against float64 references and Optax."""

import inspect

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import gradxform as gx
from gradxform.optax_compat import muon as compat
from gradxform.optimizers.matrix import orthogonal, whitened
from gradxform.optimizers.matrix.orthogonal import coefficient_table, orthogonalize
from gradxform.optimizers.matrix.views import MatrixAxes
from tests.optimizers.matrix.references import (
    kl_soap64,
    kron64,
    muon64,
    normuon64,
    shampoo64,
    soap64,
    soap_muon64,
    through_svd,
    whitened_muon64,
)
from tests.support import assert_close, assert_follows, assert_matches_optax, problem, trajectory

pytestmark = pytest.mark.sampled

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def full_precision():
    """A GPU would round the iteration's products. That has a test of its own."""
    with jax.default_matmul_precision("highest"):
        yield


def with_spectrum(values, columns):
    u, _, vh = np.linalg.svd(RNG.normal(size=(len(values), columns)), full_matrices=False)
    return ((u * values) @ vh).astype("f4")


@pytest.mark.parametrize("name", ["standard", "polar_express"])
@pytest.mark.parametrize("columns", [16, 64])
def test_orthogonalisation_follows_the_svd(name, columns):
    spectra = [np.zeros(16), np.arange(16) < 1, np.arange(16) < 5, np.logspace(0, -9, 16)]
    spectra += [np.linspace(1, 2, 16) * size for size in (1e-6, 1, 1e37)]
    x = np.stack([with_spectrum(values, columns) for values in spectra])
    want = [
        through_svd(one, np.asarray(coefficient_table(name, 5), float) * np.ones((5, 1)))
        for one in x
    ]
    got = jax.jit(lambda x: orthogonalize(x, name))(x)
    # Five steps multiply a rounding error in a null direction by up to a thousand.
    np.testing.assert_allclose(got, want, atol=2e-4)
    assert not got[0].any()


@pytest.mark.parametrize("name", ["standard", "polar_express"])
def test_the_gram_iteration_is_accurate_at_a_gpus_precision(name, monkeypatch):
    def in_tensorfloat32(a, b):
        return jax.lax.reduce_precision(a, 8, 10) @ jax.lax.reduce_precision(b, 8, 10)

    monkeypatch.setattr(orthogonal, "rough_product", in_tensorfloat32)
    spectra = [np.arange(64) < 1, np.arange(64) < 5, np.logspace(0, -9, 64), np.linspace(1, 2, 64)]
    x = np.stack([with_spectrum(values, 256) for values in spectra])
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda default, **others: default())
    got = np.asarray(jax.jit(lambda x: orthogonalize(x, name))(x))
    rows = np.asarray(coefficient_table(name, 5), float) * np.ones((5, 1))
    for one, want in zip(got, (through_svd(each, rows) for each in x), strict=True):
        assert np.linalg.norm(one - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize("steps", [1, 5, 7, 9])
def test_polar_express_follows_its_paper(steps):
    rows = [
        (8.28721202, -23.59588652, 17.30038731),
        (4.10705911, -2.94784992, 0.54484311),
        (3.94869085, -2.90890212, 0.55181914),
        (3.31841966, -2.48848802, 0.51004894),
        (2.30065202, -1.66890398, 0.41880731),
        (1.89130141, -1.26799583, 0.37680409),
        (1.87500148, -1.25000165, 0.37500016),
    ]
    values = np.logspace(0, -3.5, 16)
    # There are two margins of 1%: one in the norm, and one in each listed polynomial.
    s = values / (1.01 * np.linalg.norm(values))
    for k in range(steps):
        (a, b, c), s = (rows[k], s / 1.01) if k < len(rows) else ((15 / 8, -10 / 8, 3 / 8), s)
        s = a * s + b * s**3 + c * s**5
    with jax.enable_x64(True):
        got = orthogonalize(np.diag(values), "polar_express", steps, eps=0.0)
    np.testing.assert_allclose(got, np.diag(s), atol=1e-5)


def test_polar_express_converges_and_restarts_keep_it_stable():
    x = np.stack([with_spectrum(np.logspace(0, end, 16), 64) for end in (-2, -12)])
    got = np.asarray(jax.jit(lambda x: orthogonalize(x.mT, "polar_express", 12).mT)(x))
    u, _, vh = np.linalg.svd(x[0].astype(float), full_matrices=False)
    np.testing.assert_allclose(got[0], u @ vh, atol=1e-4)
    assert np.linalg.norm(got[1], 2) < 1.001


def test_orthogonalisation_of_a_complex_matrix():
    x = (RNG.normal(size=(13, 30, 2)) @ [1, 1j]).astype("c8")
    got = jax.jit(lambda x: orthogonalize(x, ns_steps=2))(x)
    want = x.astype("c16") / np.linalg.norm(x)
    for _ in range(2):
        gram = want @ want.conj().T
        want = 3.4445 * want + (-4.775 * gram + 2.0315 * gram @ gram) @ want
    np.testing.assert_allclose(got, want, atol=1e-6)


def matrix_by_matrix(reference):
    def stacked(p, grads):
        if p.ndim == 2:
            return reference(p, grads)
        return zip(*(reference(p[k], grads[:, k]) for k in range(len(p))), strict=True)

    return stacked


METHODS = {
    "muon": (gx.muon(0.1, weight_decay=0.1), muon64),
    "normuon": (gx.normuon(0.1, b2=0.9, nesterov=False), normuon64),
    "whitened_muon": (gx.whitened_muon(0.1, b2=0.9, refresh_every=4), whitened_muon64),
    "soap": (gx.soap(0.1, 0.9, refresh_every=4), soap64),
    "kl_soap": (gx.kl_soap(0.1, b2=0.95, refresh_every=4), kl_soap64),
    "soap_muon": (gx.soap_muon(0.1, refresh_every=4), soap_muon64),
    "kron": (gx.kron(0.1), kron64),
    "shampoo": (gx.shampoo(0.1, refresh_every=4, block_size=4), shampoo64),
}


@pytest.mark.parametrize("name", METHODS)
def test_follows_its_paper(name):
    tx, reference = METHODS[name]
    shapes = {"alone": (7, 3), "layers": (2, 7, 3)}
    assert_follows(tx, matrix_by_matrix(reference), 14, shapes, rtol=1e-3)


@pytest.mark.parametrize(("factory", "reference"), [(gx.soap, soap64), (gx.kl_soap, kl_soap64)])
def test_soap_leaves_a_long_side_unrotated(factory, reference):
    tx = factory(0.1, 0.9, 0.95, refresh_every=4, max_dimension=5)
    assert_follows(tx, lambda p, g: reference(p, g, (1,)), 10, {"w": (7, 3)}, rtol=1e-3)


def test_soap_muon_leaves_the_inputs_of_a_very_tall_matrix_unrotated():
    tx = gx.soap_muon(0.1, refresh_every=4)
    assert_follows(tx, lambda p, g: soap_muon64(p, g, (1,)), 10, {"w": (17, 2)}, rtol=1e-3)


def test_kron_has_a_diagonal_for_a_long_side_and_is_fitted_less_often_later():
    tx = gx.kron(0.1, max_dimension=5)
    assert_follows(tx, lambda p, g: kron64(p, g, 5), 110, {"w": (7, 3)}, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_kron_whitens_a_correlated_gradient(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=(*shape, 2)) @ [1, 1j if dtype == "c8" else 0]

    def condition(x):
        flat = x[-2000:].reshape(2000, -1)
        return np.linalg.cond(flat.conj().T @ flat)

    grads = normal(4, 4) @ normal(4000, 4, 3) @ normal(3, 3)
    grads = (grads if dtype == "c8" else grads.real).astype(dtype)
    tx = gx.scale_by_kron(0.0, preconditioner_rate=0.03, refresh_every=1)
    steps = np.asarray(trajectory(tx, {"w": grads[0]}, {"w": grads})[0]["w"])
    assert condition(grads) > 300
    assert condition(steps) < 3


@pytest.mark.parametrize("factory", [gx.soap, gx.kl_soap, gx.soap_muon, gx.kron])
def test_steps_stay_small_after_a_spike(factory):
    params, grads = problem(50, {"w": (32, 32)})
    grads["w"][28] = 1e4 * np.random.default_rng(1).normal(size=(32, 32))
    steps = np.asarray(trajectory(factory(1.0, weight_decay=0.0), params, grads)[0]["w"])
    assert np.sqrt(np.mean(steps[25:] ** 2, (1, 2))).max() < 1.5


@pytest.mark.parametrize("factory", [gx.normuon, gx.whitened_muon])
def test_steps_fade_with_muon_s_when_the_gradient_stops(factory):
    def large_steps(tx):
        steps = np.asarray(trajectory(tx, params, grads)[0]["w"])
        return np.sum(np.sqrt(np.mean(steps**2, (1, 2))) > 0.02)

    params, grads = problem(1000, {"w": (8, 8)})
    grads["w"][10:] = 0
    assert large_steps(factory(1.0)) == pytest.approx(large_steps(gx.muon(1.0)), rel=0.1)


def test_a_large_batch_is_parted_into_its_own_leaves():
    def step(g):
        return jax.jit(lambda g: tx.update(g, tx.init(g)))(g)

    tx = gx.scale_by_normuon(ns_steps=1, axes=MatrixAxes(-2, -1))
    g = problem(1, {"w": (20, 3, 2)})[0]["w"]
    (updates, state), (want, stacked) = step(list(g)), step(g)
    assert_close([np.stack(updates), np.concatenate(state.nu)], [want, stacked.nu])


@pytest.mark.parametrize(("shape", "longest"), [((7, 3), 5), ((17, 2), 100)])
def test_whitened_muon_is_normuon_where_the_inputs_are_too_many(shape, longest):
    problem_ = problem(8, {"w": shape})
    got = trajectory(gx.whitened_muon(0.1, max_dimension=longest), *problem_)[0]
    assert_close(got, trajectory(gx.normuon(0.1), *problem_)[0])


def test_a_very_tall_matrix_s_saved_state_goes_on_without_its_factor():
    params, grads = problem(4, {"w": (17, 2)})
    tx, g = gx.scale_by_whitened_muon(), {"w": grads["w"][0]}
    state = trajectory(tx, params, grads)[1]
    factor = gx.states.Factor.first(1, 17, "f4")
    saved = state._replace(factors={"w": state.factors["w"]._replace(inputs=factor)})
    with pytest.raises(ValueError, match="convert_state"):
        tx.update(g, saved, params)
    for form in (saved, serialization.to_state_dict(saved)):
        assert_close(gx.convert_state(form, tx, params), state, 0)


def test_inputs_that_are_never_active_do_not_change_the_whitening():
    params, grads = problem(8, {"w": (20, 24)})
    padded = jax.tree.map(lambda x: np.concatenate([x, *[0 * x] * 8], -2), (params, grads))
    tx = gx.whitened_muon(0.1, refresh_every=2)
    got = trajectory(tx, *padded)[0]["w"][:, :20] / 3  # The same RMS, over nine times the rows.
    assert_close(got, trajectory(tx, params, grads)[0]["w"], 1e-3)


@pytest.mark.parametrize(("size", "unit"), [(3, 0), (32, 0), (50, 1j)])
def test_elimination_in_blocks_inverts_the_cholesky_factor(size, unit):
    g = np.random.default_rng(0).normal(size=(2, size, size, 2)) @ [1, unit]
    gram = g @ g.conj().swapaxes(1, 2) / size + 0.01 * np.eye(size)
    got = jax.jit(whitened._inverse_cholesky_in_blocks)(gram)
    assert_close(got, np.linalg.inv(np.linalg.cholesky(gram)), 1e-3)


def test_whitening_survives_a_wide_gradient_of_rank_one():
    g = np.outer(RNG.normal(size=1024), RNG.normal(size=128)).astype("f4")
    tx = gx.scale_by_whitened_muon(damping=0.01, refresh_every=1)
    update, _ = tx.update(g, tx.init(g))
    np.testing.assert_allclose(np.mean(np.square(update)) ** 0.5, 0.2, rtol=1e-3)


@pytest.mark.parametrize(
    ("tx", "longest"),
    [(gx.shampoo(0.1), 1024)]
    + [(x(0.1), 64) for x in (gx.soap, gx.whitened_muon, gx.kl_soap, gx.soap_muon, gx.kron)],
)
def test_a_huge_dimension_is_never_squared(tx, longest):
    state = jax.eval_shape(tx.init, {"w": jax.ShapeDtypeStruct((100_000, 64), "f4")})
    assert max(x.size for x in jax.tree.leaves(state)) <= 100_000 * longest * 1.01


@pytest.mark.parametrize("name", ["soap", "shampoo", "whitened_muon", "kl_soap", "soap_muon"])
def test_decompositions_run_only_at_a_refresh_even_under_vmap(name):
    def run_always(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from run_always(inner) if eqn.primitive.name != "cond" else ()

    tx, params = getattr(gx, name)(0.1), {"w": np.ones((2, 4, 3), "f4")}
    for wrap in (lambda f: f, jax.vmap):
        state = jax.eval_shape(wrap(tx.init), params)
        jaxpr = jax.make_jaxpr(wrap(tx.update))(params, state, params).jaxpr
        assert "eigh" in str(jaxpr) or "cholesky" in str(jaxpr)
        assert not {"eigh", "qr", "sort", "cholesky"} & set(run_always(jaxpr))


def test_leaves_of_one_shape_share_their_products():
    def products(count):
        tx, params = gx.scale_by_muon(), [np.ones((4, 4), "f4")] * count
        return (
            jax.jit(lambda p: tx.update(p, tx.init(p))).lower(params).as_text().count("dot_general")
        )

    assert products(1) == products(6) == 15


def test_graft_has_one_member_s_norm_and_the_other_s_direction():
    def reference(p, grads):
        velocity = 0
        for g in grads:
            velocity = 0.9 * velocity + g
            yield -velocity / np.linalg.norm(velocity) * np.linalg.norm(0.1 * g)

    assert_follows(gx.graft(gx.sgd(0.1), gx.sgd(1.0, 0.9)), reference, 5)


DIMENSIONS = {"bias": None, "kernel": optax.contrib.MuonDimensionNumbers((0, 3), -2)}


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"weight_decay": 0.1, "adam_learning_rate": 0.3}, (3, 5)),
        ({"ns_coeffs": "dion", "preconditioning": "aol", "nesterov": False}, (4, 4)),
        ({"preconditioning": "schatten", "adaptive": True, "adam_weight_decay": 0.1}, (5, 3)),
        (
            {
                "muon_weight_dimension_numbers": DIMENSIONS,
                "preconditioning": "spectral",
                "consistent_rms": 0.2,
                "weight_decay": 0.1,
                "weight_decay_mask": {"bias": True, "kernel": False},
            },
            (2, 2, 5, 3),
        ),
    ],
)
def test_compatible_muon_matches_optax(options, shape):
    ours, theirs = (module.muon(0.01, **options) for module in (compat, optax.contrib))
    assert_matches_optax(ours, theirs, shapes={"bias": (3,), "kernel": shape}, rtol=1e-3)


def test_compatible_scale_by_muon_matches_optax():
    axes = {"kernel": optax.contrib.MuonDimensionNumbers()}
    ours, theirs = (
        compat.scale_by_muon(),
        optax.contrib.scale_by_muon(weight_dimension_numbers=axes),
    )
    assert_matches_optax(ours, theirs, shapes={"kernel": (4, 3)}, rtol=1e-3)


@pytest.mark.parametrize("name", compat.__all__)
def test_compatible_signatures(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (compat, optax.contrib)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.muon(0.1, "fast"), "polar_express"),
        (lambda: gx.muon(0.1, (1.0, 2.0)), r"\(a, b, c\)"),
        (lambda: gx.soap(0.1, refresh_every=0), "refresh_every"),
        (lambda: gx.muon(0.1, routes=MatrixAxes()).init({"b": np.ones(3)}), r"\['b'\].*axes"),
        (lambda: gx.muon(0.1, routes={"w": "muon"}).init({"w": np.eye(2)}), "MatrixAxes"),
        (lambda: gx.muon(0.1, routes={"v": None}).init({"w": np.eye(2)}), "matrix_routes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def on_mesh(kinds):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=kinds)
    specs = {"bias": jax.P("x"), "layers": jax.P(None, "x", "y"), "alone": jax.P("y")}
    return {key: jax.NamedSharding(mesh, spec) for key, spec in specs.items()}


AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


@pytest.mark.parametrize(
    ("name", "kinds"),
    [(name, (kind, kind)) for name in ("muon", "soap", "shampoo") for kind in (AUTO, EXPLICIT)]
    + [("normuon", (AUTO, EXPLICIT)), ("whitened_muon", (AUTO, EXPLICIT))]
    + [(name, (kind, kind)) for name in ("soap_muon", "kron") for kind in (AUTO, EXPLICIT)],
    ids=str,
)
def test_a_mesh_changes_nothing(name, kinds):
    tx, shardings = METHODS[name][0], on_mesh(kinds)
    params, grads = problem(9, {"bias": (4,), "layers": (2, 8, 4), "alone": (8, 4)})
    want = trajectory(tx, params, grads)[0]
    params = jax.device_put(params, shardings)
    state = first = tx.init(params)
    for t in range(9):
        g = jax.device_put({key: value[t] for key, value in grads.items()}, shardings)
        updates, state = tx.update(g, state, params)
        params = gx.apply_updates(params, updates)
    assert_close(updates, {key: value[-1] for key, value in want.items()}, 1e-3)
    for new, old in zip(*map(jax.tree.leaves, ((updates, state), (g, first))), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        assert old.ndim < 2 or not old.is_fully_replicated


def test_accumulation_with_state_split_over_the_data_axis():
    params = {"w": problem(1, {"w": (8, 8)})[0]["w"]}
    tx = gx.MultiSteps(gx.muon(1.0, ns_steps=1), 1)
    want = tx.update(params, tx.init(params), params)[0]
    params = jax.device_put(params, on_mesh((EXPLICIT, EXPLICIT))["bias"].update(spec=jax.P()))
    state = jax.jit(tx.init, out_shardings=gx.state_shardings(tx, params, split_over="x"))(params)
    assert_close(jax.jit(tx.update)(params, state, params)[0], want)


def test_matrices_that_the_mesh_does_not_divide():
    tx, g = gx.scale_by_normuon(), problem(1, {"w": (3, 5, 2)})[0]
    step = jax.jit(lambda g: tx.update(g, tx.init(g)))
    replicated = on_mesh((EXPLICIT, EXPLICIT))["bias"].update(spec=jax.P())
    assert_close(step(jax.device_put(g, replicated)), step(g))


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (AUTO, EXPLICIT)], ids=str)
def test_devices_divide_muon_s_matrices(kinds):
    def flops(params):
        step = jax.jit(lambda p: tx.update(p, tx.init(p)))
        return step.lower(params).compile().cost_analysis()["flops"]

    tx, params = gx.scale_by_muon(ns_steps=2), [np.ones((64, 64), "f4")] * 4
    replicated = on_mesh(kinds)["bias"].update(spec=jax.P())
    assert flops(jax.device_put(params, replicated)) < 0.3 * flops(params)
