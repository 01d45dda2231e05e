"""Every transformation, crossed with every check."""

import pytest

import gradxform as gx
from gradxform import testing
from gradxform.testing.devices import missing_devices
from tests.examples import FACTORIES, NAMES, subject_of


@pytest.mark.parametrize("check", testing.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("name", NAMES)
def test_contract(name, check):
    if check is testing.check_sharding and (reason := missing_devices()):
        pytest.skip(reason)
    check(subject_of(name))


def test_every_transformation_is_exported():
    assert set(FACTORIES) <= set(gx.__all__)
