import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from gradxform.core import reductions
from tests.support import assert_close


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e19, 1e37])
@pytest.mark.parametrize("unit", [1, 1j], ids=["real", "complex"])
def test_norms_are_right_at_any_scale(size, unit):
    """Complex leaves take the path that accelerators take."""
    x = np.random.default_rng(0).normal(size=(5, 3)) * size * unit
    narrow = jnp.asarray(x)
    assert_close(gx.global_norm([narrow, narrow, None]), 2**0.5 * np.linalg.norm(x), 1e-6)
    assert_close(gx.norm(narrow, 0), np.linalg.norm(x, axis=0), 1e-6)
    assert_close(gx.rms(narrow, 1), np.linalg.norm(x, axis=1) / 3**0.5, 1e-6)


@pytest.mark.parametrize(
    ("g", "limit", "want"),
    [
        (jnp.array([300, 400], jnp.float16), 1.0, [0.6, 0.8]),
        (jnp.array([2.4e38, 3.2e38]), 1e-6, [6e-7, 8e-7]),
        (jnp.array([3e-30, 4e-30]), 1e-30, [6e-31, 8e-31]),
        (jnp.array([0.0, 0.0]), 0.0, [0, 0]),
        (jnp.array([3.0, 4.0]), 0.0, [0, 0]),
        (jnp.array([3.0, 4.0]), np.inf, [3, 4]),
    ],
)
def test_clipping_at_the_extremes(g, limit, want):
    got, _ = gx.clip_by_global_norm(limit).update(g, gx.EmptyState(), g)
    np.testing.assert_allclose(np.asarray(got, float), want, rtol=4 * float(jnp.finfo(g.dtype).eps))


def test_the_norms_derivative():
    assert_close(jax.grad(gx.global_norm)(jnp.array([3.0, 4.0])), np.array([0.6, 0.8]))
    np.testing.assert_array_equal(jax.grad(gx.global_norm)(jnp.zeros(2)), 0)


@pytest.mark.parametrize(("x", "want"), [(3e38, True), (-np.inf, False), (np.nan, False)])
def test_all_finite(x, want):
    assert reductions.all_finite([jnp.ones(2), jnp.full(5000, x)]) == want


def test_integers_count_in_a_norm_unless_their_parameter_is_untrained():
    assert gx.global_norm([3.0, np.int32(4)]) == 5
    params, grads = [np.ones(2, "f4"), np.int32(1)], [np.array([3, 4]), np.int32(9)]
    clipped, _ = gx.clip_by_global_norm(1.0).update(grads, gx.EmptyState(), params)
    assert_close(clipped, [np.array([0.6, 0.8]), 0])
