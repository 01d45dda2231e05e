"""Every transformation, crossed with every check."""

import itertools

import pytest

import gradxform as gx
from gradxform import testing
from gradxform.testing.devices import missing_devices
from tests.examples import FACTORIES, NAMES, subject_of
from tests.support import sampled

CHECKS = {check.__name__: check for check in testing.CHECKS}


# Seven does not divide the number of checks, so the quick run has a different one for each name.
@pytest.mark.parametrize(("name", "check"), sampled(itertools.product(NAMES, CHECKS), 7))
def test_contract(name, check):
    if check == "check_sharding" and (reason := missing_devices()):
        pytest.skip(reason)
    CHECKS[check](subject_of(name))


def test_every_transformation_is_exported():
    assert set(FACTORIES) <= set(gx.__all__)
