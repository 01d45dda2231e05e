"""Every transformation, crossed with every check."""

import dataclasses
import itertools

import chex
import jax
import numpy as np
import pytest

import gradxform as gx
from gradxform import jaxpr, testing
from gradxform.testing.devices import missing_devices
from tests.examples import FACTORIES, NAMES, subject_of
from tests.support import problem, sampled

CHECKS = {check.__name__: check for check in testing.CHECKS}


# Thirteen does not divide the number of checks, so the quick run goes round them all.
@pytest.mark.parametrize(("name", "check"), sampled(itertools.product(NAMES, CHECKS), 13))
def test_contract(name, check, request):
    if check == "check_sharding" and (reason := missing_devices()):
        pytest.skip(reason)
    if (name, check) == ("offload_state", "check_derivatives"):
        why = "JAX cannot differentiate a scan whose carry is in host memory"
        request.applymarker(pytest.mark.xfail(reason=why, raises=ValueError))
    CHECKS[check](subject_of(name))


def test_every_transformation_is_exported():
    assert set(FACTORIES) <= set(gx.__all__)


@pytest.mark.parametrize("name", sampled(NAMES, 40))
def test_a_rewrite_changes_no_number(name):
    """With leaves large enough to be rewritten, behind a guard, whose gate is a rewrite too."""
    subject = subject_of(name)
    guarded = dataclasses.replace(subject, tx=gx.apply_if_finite(subject.tx, 1))
    params, grads = problem(3, {"bias": (4,), "kernel": (256, 128)})
    grads["bias"][1] = np.nan

    def run():
        return jax.jit(guarded.run)(params, grads)[0]

    with jaxpr.without_rewrites():
        want = run()
    chex.assert_trees_all_close(run(), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("check", sampled(CHECKS, 9))
def test_contract_without_rewrites(check):
    tx = gx.apply_if_finite(
        gx.chain(gx.clip_by_global_norm(1.0), gx.compress_state(gx.lamb(0.1))), 3
    )
    with jaxpr.without_rewrites():
        CHECKS[check](testing.Subject(tx))
