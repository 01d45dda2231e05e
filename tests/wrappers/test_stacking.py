"""A stacked model gets the steps of the same model unstacked."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform import optax_compat
from tests.support import assert_close, sampled, trajectory

LAYERS = 3
SHAPES = {"bias": (6,), "up": (4, 6), "down": (6, 4)}


def unstacked(seed, *steps, shapes=SHAPES):
    """Each layer is several times the size of the one before."""
    rng = np.random.default_rng(seed)

    def draw(shape, size=1):
        return size * rng.normal(size=(*steps, *shape)).astype("f4")

    layers = [{k: draw(shape, 5**n) for k, shape in shapes.items()} for n in range(LAYERS)]
    return {"embedding": draw((5, 4)), "layers": layers}


def stack(tree, axis):
    return tree | {"layers": jax.tree.map(lambda *xs: np.stack(xs, axis), *tree["layers"])}


def is_matrix(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


@gx.transformation
def mapped_lamb():
    rule = jax.vmap(lambda u, p: u * gx.norm(p) / gx.norm(u))
    return gx.chain(gx.scale_by_adam(), gx.lift(lambda u, *, param: rule(u, param)))


LAMB = gx.lamb(0.01, weight_decay=0.1, mask=is_matrix)
CASES = [
    (gx.chain(gx.clip_by_global_norm(1.0), gx.lars(1.0, 0.1, is_matrix)), 0),
    (gx.MultiSteps(LAMB, 2), 0),
    (gx.flatten(LAMB), 1),
    (gx.adafactor(0.1, 4), 1),
    (gx.adafactor(0.1, 4), 0),
    (gx.muon(0.01, weight_decay=0.1), 0),
    (gx.muon(0.01, weight_decay=0.1), 1),
    (gx.soap_muon(0.01), 1),
    (gx.kron(0.01), 0),
    (optax_compat.contrib.muon(0.01), 1),
    (gx.cautious(gx.sm3(0.1)), 1),
    (gx.graft(gx.sgd(0.1), gx.adam(0.1)), 0),
    (gx.groups({"up": gx.novograd(0.1)}, gx.dog()), 0),
]


@pytest.mark.parametrize(("tx", "axis"), sampled(CASES, 6))
def test_steps_are_those_of_the_unstacked_model(tx, axis):
    params, grads = unstacked(0), unstacked(1, 8)
    want, _ = trajectory(tx, params, grads)
    got, _ = trajectory(
        gx.stacked(tx, "^layers/", axis), stack(params, axis), stack(grads, axis + 1)
    )
    assert_close(got, stack(want, axis + 1), 2e-3)


@pytest.mark.wide
def test_stacks_nest():
    params, grads = np.random.default_rng(0).normal(size=(2, 2, 4, 3, 5)).astype("f4")
    tx = gx.adafactor(0.1, 4)

    def first(tx):
        return lambda p, g: tx.update(g, tx.init(p), p)[0]

    want = jax.vmap(jax.vmap(first(tx), 1, 1))(params, grads)
    assert_close(first(gx.stacked(gx.stacked(tx, True, 1), True))(params, grads), want)


@pytest.mark.wide
@pytest.mark.parametrize("spec", [jax.P("x", "y"), jax.P(None, "x")])
def test_layers_may_be_split_over_explicit_axes(spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    tx = gx.stacked(
        gx.chain(gx.add_noise(1.0, 0.0, 0), gx.scale_by_factored_rms(True, 1, 0, 4)), True
    )
    first = jax.jit(lambda p: tx.update(p, tx.init(p), p)[0])
    params = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f4")
    assert_close(first(jax.device_put(params, jax.NamedSharding(mesh, spec))), first(params))


@pytest.mark.parametrize(
    "tx",
    [gx.stacked(gx.lamb(1.0), True), pytest.param(mapped_lamb(), marks=pytest.mark.wide)],
    ids=["stacked", "by hand"],
)
@pytest.mark.usefixtures("on_cpu")
def test_large_layers(tx):
    """Their traces are rewritten. There are as many layers as a norm has scales."""
    params, grads = np.random.default_rng(0).normal(size=(2, 3, 128, 256)).astype("f4")
    params *= np.float32([1, 5, 25])[:, None, None]
    sizes = np.linalg.norm(tx.update(grads, tx.init(params), params)[0], axis=(1, 2))
    assert_close(sizes, np.linalg.norm(params, axis=(1, 2)), 1e-3)


def test_each_layer_has_its_own_noise():
    tx, zeros = gx.stacked(gx.add_noise(1.0, 0.0, 0), True), jnp.zeros((2, 500))
    noise, _ = tx.update(zeros, tx.init(zeros))
    assert abs(np.corrcoef(noise)[0, 1]) < 0.2 and 0.8 < noise.std() < 1.2


def test_the_trace_does_not_grow_with_the_layers():
    def length(layers):
        tx, params = gx.stacked(LAMB, True), {"kernel": jnp.ones((layers, 4, 4))}
        state = jax.eval_shape(tx.init, params)
        return str(jax.make_jaxpr(tx.update)(params, state, params)).count(" = ")

    assert length(80) == length(2)


@pytest.mark.wide
def test_readings_see_one_layer():
    params, grads = unstacked(0), unstacked(1)
    tx, whole = gx.stacked(LAMB, "layers"), stack(params, 0)
    got = gx.stage_norms(tx, stack(grads, 0), tx.init(whole), whole)
    want = gx.stage_norms(LAMB, grads, LAMB.init(params), params)
    assert_close([got[name] for name in want], list(want.values()))
    assert "3 of 4" in repr(gx.describe(tx, whole))
    assert gx.current_learning_rate(tx, tx.init(whole)) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gx.stacked(optax.lamb(0.1), "layers"), "declares nothing"),
        (gx.stacked(gx.galore(0.1), "layers"), "cannot project a stack"),
        (gx.stacked(LAMB, "layers", 2), r"\['bias'\]`, the shape is \(3, 6\), which has no axis 2"),
        (gx.stacked(gx.scale_by_muon(axes=gx.MatrixAxes(0, 1)), "layers"), "would mix layers"),
        (gx.scale_by_muon(axes=gx.MatrixParts(0, 1, 3)), "4 outputs into equal parts"),
    ],
)
def test_refusals(tx, message):
    params = stack(unstacked(0), 0)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: tx.update(params, tx.init(params), params))


@pytest.mark.parametrize(
    ("method", "outputs", "inputs"), sampled([(gx.muon, 3, 1), (gx.normuon, 3, 2)], 2)
)
def test_a_fused_kernel_gets_the_steps_of_its_parts(method, outputs, inputs):
    kernel, *grads = np.random.default_rng(0).normal(size=(5, 4, 18)).astype("f4")

    def parts(x):
        return [np.split(rows, outputs, -1) for rows in np.split(np.array(x), inputs, -2)]

    want, _ = trajectory(method(0.1, routes=gx.MatrixAxes()), parts(kernel), parts(grads))
    fused = method(0.1, routes=gx.MatrixParts(0, 1, outputs, inputs))
    assert_close(parts(trajectory(fused, kernel, np.array(grads))[0]), want, 1e-3)
