"""Reducing the step size on a plateau."""

import numpy as np
import optax
import pytest

import gradxform as gx
from tests.support import assert_close, assert_matches_optax, trajectory


def scales(values, **options):
    grads = {"one": np.ones(len(values), "f4"), "value": np.array(values, "f4")}
    params = {key: np.float32(0) for key in grads}
    tx = gx.reduce_on_plateau(0.5, **options)
    return trajectory(tx, params, grads, lambda p, g: {"value": g["value"]})[0]["one"]


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 3, "cooldown": 2},
        {"patience": 2, "accumulation_size": 3, "min_scale": 0.1, "atol": 0.1},
    ],
)
def test_matches_optax(options):
    assert_matches_optax(
        gx.reduce_on_plateau(0.5, **options),
        optax.contrib.reduce_on_plateau(0.5, **options),
        extra=lambda params, grads: {"value": abs(grads["bias"][0])},
    )


@pytest.mark.parametrize(
    ("values", "options", "want"),
    [
        ([-1] * 5, {"patience": 2}, [1, 1, 0.5, 0.5, 0.25]),
        ([-1, -1.05, -1.2], {"patience": 1, "rtol": 0.1}, [1, 0.5, 0.5]),
        ([3, 2, 2, 2], {"patience": 0}, [1, 1, 0.5, 0.25]),
        ([3, np.nan, 2, 1], {"patience": 2}, [1, 1, 1, 1]),
        ([3, np.inf, 2, 2, 1, 1], {"patience": 2, "accumulation_size": 2}, [1] * 6),
    ],
)
def test_scales(values, options, want):
    assert_close(scales(values, **options), np.array(want))


def test_takes_only_the_value_from_a_chain():
    tx = gx.chain(gx.sgd(1.0), gx.reduce_on_plateau())
    assert tx.update(1.0, tx.init(1.0), 1.0, value=1.0, value_fn=abs)[0] == -1
    with pytest.raises(ValueError, match="needs `value`"):
        tx.update(1.0, tx.init(1.0), 1.0)
    with pytest.raises(ValueError, match="must be a scalar"):
        tx.update(1.0, tx.init(1.0), 1.0, value=np.ones(2))
