"""Running a transformation beside a float64 reference, or beside Optax."""

import chex
import jax
import numpy as np
import optax
import pytest

import gradxform as gx
from gradxform.testing.devices import missing_devices

SHAPES = {"bias": (3,), "kernel": (4, 3)}

needs_devices = pytest.mark.skipif(bool(missing_devices()), reason="needs four devices")


def problem(steps, shapes=SHAPES, seed=0, dtype=np.float32):
    """Parameters, and a sequence of gradients whose scale varies from step to step."""
    rng = np.random.default_rng(seed)
    params = {key: rng.normal(size=shape).astype(dtype) for key, shape in shapes.items()}
    sizes = np.exp(rng.normal(size=steps))
    grads = {
        key: (rng.normal(0.3, 1, size=(*shape, steps)) * sizes).astype(dtype)
        for key, shape in shapes.items()
    }
    return params, {key: np.moveaxis(value, -1, 0) for key, value in grads.items()}


def trajectory(tx, params, grads, extra=lambda params, grads: {}, apply=gx.apply_updates):
    """Every step's updates, stacked, and the last state."""

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0], **extra(carry[0], g))
        return (apply(carry[0], updates), state), updates

    (_, state), updates = jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g))(
        params, grads
    )
    return updates, state


def assert_close(got, want, rtol=1e-4):
    """Relative to each entry, or to a tenth of the leaf's typical entry if that is larger."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        floor = 0.1 * np.mean(np.abs(b)) if np.size(b) else 0
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * floor, strict=False)


def assert_follows(tx, reference, steps=30, shapes=SHAPES, rtol=1e-4):
    """`reference(p, grads)` is a generator of one leaf's updates, in float64.

    It may add each update to `p` in place, if later steps depend on it.
    """
    params, grads = problem(steps, shapes)
    want = {
        key: np.array([np.copy(u) for u in reference(p.astype(float), grads[key].astype(float))])
        for key, p in params.items()
    }
    assert_close(trajectory(tx, params, grads)[0], want, rtol)


def layout(state):
    """What a checkpoint sees of a state: paths, shapes and dtypes, and the empty nodes too."""
    if isinstance(state, tuple | list):
        state = dict(zip(getattr(state, "_fields", range(len(state))), state, strict=True))
    if isinstance(state, dict):
        return {key: layout(value) for key, value in state.items()}
    return None if state is None else (np.shape(state), jax.numpy.result_type(state))


def assert_matches_optax(ours, theirs, steps=100, shapes=SHAPES, rtol=2e-4, **options):
    """The same updates, and a state that can stand in for Optax's."""
    params, grads = problem(steps, shapes)
    got, state = trajectory(ours, params, grads, **options)
    want, their_state = trajectory(theirs, params, grads, apply=optax.apply_updates, **options)
    chex.assert_trees_all_equal_shapes(got, want)
    assert_close(got, want, rtol)
    assert layout(state) == layout(their_state)
    assert_close(state, their_state, 5 * rtol)


def sampled(cases, every):
    """The rows of a parametrisation, of which only each `every`th is in the quick run."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*row, marks=[pytest.mark.wide] * bool(k % every)) for k, row in enumerate(rows)
    ]
