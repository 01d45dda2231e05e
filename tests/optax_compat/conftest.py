import optax
import pytest

from gradxform import optax_compat


@pytest.fixture(params=[optax, optax_compat], ids=["optax", "ours"])
def o(request):
    """Each library in turn, so that every expected value is known to be Optax's too."""
    return request.param
