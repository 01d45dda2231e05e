"""Inside the real packages that users train with, each against the same program on Optax."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
from flax.training.train_state import TrainState

import gradxform as gx
from tests.support import assert_close, trajectory

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")


def error(outputs):
    return jnp.mean((outputs - X[:, :2]) ** 2)


def not_bias(params):
    return jax.tree.map_with_path(lambda path, _: "bias" not in jax.tree_util.keystr(path), params)


def recipe(o):
    rate = o.warmup_cosine_decay_schedule(0.01, 0.1, 2, 10)
    return o.chain(o.clip_by_global_norm(0.5), o.adamw(rate, weight_decay=0.1, mask=not_bias))


def with_linen(o, tx):
    model = nn.Dense(2)
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx)
    loss = jax.grad(lambda params: error(model.apply(params, X)))
    step = jax.jit(lambda state: state.apply_gradients(grads=loss(state.params)))
    return step(step(step(step(state)))).params


def import_nnx():
    # Flax 0.12.12's NNX does not import on JAX 0.12.2.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def with_nnx(o, tx):
    nnx = import_nnx()
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))

    for _ in range(4):
        step(model, optimizer)
    return nnx.state(model)


def with_equinox(o, tx):
    model = eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(X)))(model)
        params = model if o is gx else eqx.filter(model, eqx.is_array)
        updates, state = tx.update(grads, state, params)
        return eqx.apply_updates(model, updates), state

    for _ in range(4):
        model, state = step(model, state)
    return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize("train", [with_linen, with_nnx, with_equinox])
@pytest.mark.parametrize(
    "make",
    [recipe, lambda o: o.MultiSteps(o.adafactor(0.1, 2), 2)],
    ids=["masked adamw", "accumulated adafactor"],
)
def test_trains_as_optax_does(train, make):
    assert_close(train(gx, make(gx)), train(optax, make(optax)))


def test_nnx_labels_see_the_same_paths_in_init_and_update():
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key, params)

    tx = gx.partition({"kernel": gx.adam(0.1), "bias": gx.set_to_zero()}, labels)
    trained = with_nnx(gx, tx)
    np.testing.assert_array_equal(trained["bias"][...], 0)
    assert np.abs(trained["kernel"][...] - with_nnx(gx, gx.sgd(0.0))["kernel"][...]).min() > 0.01


def test_nnx_holds_compressed_and_packed_state():
    nnx = import_nnx()
    model = nnx.Linear(128, 64, rngs=nnx.Rngs(0), param_dtype=jnp.bfloat16)
    optimizer = nnx.Optimizer(model, gx.flatten(gx.compress_state(gx.adam(0.01))), wrt=nnx.Param)
    ones = jax.tree.map(jnp.ones_like, nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, ones))(model, optimizer)
    np.testing.assert_allclose(model.bias[...].astype(float), -0.01, rtol=0.01)


def test_optimistix():
    def solve(tx):
        solver = optimistix.OptaxMinimiser(tx, rtol=1e-5, atol=1e-5)
        loss = lambda p, _: jnp.sum((p - X[0]) ** 2)  # noqa: E731
        return optimistix.minimise(loss, solver, jnp.zeros(4), max_steps=500).value

    assert_close(solve(gx.chain(optax.clip(1.0), gx.sgd(0.1, 0.5))), X[0], 1e-2)
    assert_close(solve(gx.lbfgs()), X[0])


def test_numpyro():
    def model():
        numpyro.sample("x", numpyro.distributions.Normal(numpyro.param("mean", 0.0)), obs=X)

    def fit(tx):
        svi = numpyro.infer.SVI(model, lambda: None, tx, numpyro.infer.Trace_ELBO())
        return svi.run(jax.random.key(0), 20, progress_bar=False).params

    assert_close(fit(gx.to_optax(gx.adam(0.01))), fit(optax.adam(0.01)))


def test_optax_wrappers_forward_extra_arguments_only_through_to_optax():
    def run(tx):
        return trajectory(optax.chain(tx), 1.0, np.full(1, 2.0, "f4"), lambda p, g: {"value": 1.0})

    assert_close(run(gx.to_optax(gx.polyak_sgd()))[0], np.array([-0.5]))
    with pytest.raises(ValueError, match="to_optax"):
        run(gx.polyak_sgd())


def test_optax_injects_into_our_factories_and_maps_over_our_state():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    tx = optax.inject_hyperparams(gx.adam)(0.1)
    assert_close(tx.update(params, tx.init(params))[0]["a"], np.full(2, -0.1))
    tx = gx.adamw(mask={"a": True, "b": False})
    marked = optax.tree_map_params(tx, lambda x: "moment", tx.init(params))
    assert jax.tree.leaves(marked) == [0, *["moment"] * 4]


def by_type(kind):
    nnx = import_nnx()
    return lambda params: jax.tree.map(
        lambda v: isinstance(v, kind), params, is_leaf=lambda v: isinstance(v, nnx.Variable)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: gx.partition({True: gx.set_to_zero(), False: gx.sgd(1.0)}, mask),
        lambda mask: gx.selective_transform(gx.sgd(1.0), freeze_mask=mask),
        lambda mask: gx.chain(gx.freeze(mask), gx.sgd(1.0)),
    ],
)
def test_nnx_masks_may_go_by_type_though_update_gets_bare_arrays(make):
    nnx = import_nnx()
    model = nnx.Dict(a=nnx.LoRAParam(jnp.ones(2)), b=nnx.Param(jnp.ones(2)))
    tx = make(by_type(nnx.LoRAParam))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    assert (model.a[0], model.b[0]) == (1, 0)
    assert "1 of 2" in repr(gx.describe(tx, nnx.state(model)))
    tx.init(nnx.state(nnx.Dict(a=nnx.Param(jnp.ones(2)), b=nnx.LoRAParam(jnp.ones(2)))))
    with pytest.raises(ValueError, match="a transformation for each model"):
        optimizer.update(model, nnx.state(model))


def test_nnx_shards_int8_state_and_reads_evaluation_weights():
    nnx = import_nnx()
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "d"))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))):
        model = nnx.Linear(128, 64, kernel_init=init, rngs=nnx.Rngs(0))
        tx = gx.compress_state(gx.schedule_free_adamw(0.1))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        average = gx.schedule_free_eval_params(optimizer.opt_state, nnx.state(model))
    codes = optimizer.opt_state.base_optimizer_state[0].nu["kernel"].codes[...]
    assert codes.sharding.spec == jax.P(None, "d")
    assert np.mean(average["kernel"].get_value()) == pytest.approx(0.85, abs=0.005)
