import collections
import gc
import importlib.metadata
import itertools
import os

# Compiling is most of the suite's time, and these programs are too small to need optimising.
FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
os.environ.setdefault("MPLBACKEND", "agg")
gc.set_threshold(50_000, 20, 100)  # JAX's caches make each full collection take seconds.

import jax  # noqa: E402
import pytest  # noqa: E402

from gradxform.testing.devices import missing_devices  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def skip_meshes_on_a_single_gpu(monkeypatch):
    """Run with `JAX_PLATFORMS=cpu` to test those."""
    if reason := missing_devices():
        monkeypatch.setattr(jax, "make_mesh", lambda *args, **kwargs: pytest.skip(reason))


@pytest.fixture
def on_cpu():
    """For what holds of the CPU's compiler or libraries only."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="also run the tests marked `wide`")


def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()

    def is_quick(item):
        function = item.path, item.originalname
        seen[function] += 1
        is_skipped = item.get_closest_marker("sampled") and seen[function] % 3 != 1
        return not (is_skipped or item.get_closest_marker("wide"))

    if not config.getoption("--wide"):
        flags = list(map(is_quick, items))
        config.hook.pytest_deselected(items=[x for x, y in zip(items, flags, strict=True) if not y])
        items[:] = itertools.compress(items, flags)
