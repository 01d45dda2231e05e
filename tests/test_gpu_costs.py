"""What steps cost on an H200, by its real compiler: no card is needed, and no clock is read.

Install the extra `cuda-model`, and run `JAX_PLATFORMS=cpu pytest --wide tests/test_gpu_costs.py`.
"""

import math

import jax
import pytest
from jax.sharding import AxisType

import gradxform as gx

pytest.importorskip("jax_cuda12_plugin", reason="needs the extra `cuda-model`")

from benchmarks import cuda_model, gpu
from benchmarks.trees import TREES

pytestmark = pytest.mark.wide

STACKED = [(12, 2048, 8192)]
ENTRIES = math.prod(STACKED[0])
ADAMW, CLIP = gx.adamw(1e-3), gx.clip_by_global_norm(1.0)


def ours(name, shapes=STACKED, precision="float32"):
    return next(gpu.costs(name, shapes, precision))


def test_the_model_counts_a_plain_sum():
    like = jax.ShapeDtypeStruct((1000, 1000), "float32")
    cost = cuda_model.measure(lambda a, b: a + b, like, like, donate_argnums=0)
    assert (cost.kernels, cost.moved, cost.temporary, cost.peak) == (1, 12e6, 0, 8e6)


@pytest.mark.parametrize(
    ("name", "precision", "moved"),
    [
        ("adamw", "float32", 28),
        ("adamw", "all-bfloat16", 14),
        ("adamw", "int8-bfloat16", 14.75),
        ("clip+adamw", "int8-bfloat16", 16.75),
        ("lamb", "int8-bfloat16", 21.5),
        ("lamb", "float32", 40),
        ("adan", "float32", 44),
        ("optimistic_gradient_descent", "float32", 20),
        ("optimistic_adam_v2", "float32", 36),
        ("conditionally_mask", "float32", 28),
    ],
)
def test_bytes_moved_and_stored(name, precision, moved):
    cost = ours(name, precision=precision)
    assert cost.moved / ENTRIES < moved + 0.05
    assert cost.temporary / ENTRIES < 0.3


def test_a_cycle_of_accumulation():
    cost = ours("MultiSteps")
    assert cost.per_call(4)[1] / ENTRIES < 28.05
    assert cost.temporary / ENTRIES < 0.01


@pytest.mark.parametrize(
    "tx",
    [gx.chain(CLIP, ADAMW), gx.compress_state(ADAMW), gx.adafactor(0.1)],
    ids=["clip", "int8", "adafactor"],
)
def test_accumulation_before_a_norm_stores_no_gradient(tx):
    cost = gpu.step_cost(gx, gx.MultiSteps(tx, 4), gpu.abstract(STACKED, "float32"))
    assert cost.temporary / ENTRIES < 0.5


def test_lbfgs():
    assert ours("lbfgs").moved / ENTRIES < 225


@pytest.mark.parametrize("wrap", [lambda tx: tx, gx.flatten], ids=["plain", "flatten"])
def test_small_leaves_take_about_one_kernel_each(wrap):
    params = gpu.abstract(TREES["leaves-50"], "float32")
    assert gpu.step_cost(gx, wrap(gx.chain(CLIP, ADAMW)), params).kernels <= len(params) + 16


def test_a_mesh_of_one_card_takes_no_more_kernels():
    mesh = jax.sharding.Mesh(cuda_model.devices(), ("card",))
    like = jax.ShapeDtypeStruct((16, 16), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    assert cuda_model.measure(gx.global_norm, [like] * 30).kernels <= 4


@pytest.mark.parametrize("name", ["adamw", "MultiSteps", "conditionally_transform"])
def test_a_whole_step_peaks_no_higher_than_optax(name):
    mine, theirs = gpu.costs(name, gpu.model_shapes("scanned"), cost=gpu.training_cost)
    assert mine.peak <= 1.001 * theirs.peak


def test_a_whole_step_with_int8_state():
    shapes = gpu.model_shapes("scanned")
    cost = next(gpu.costs("clip+adamw", shapes, "int8-bfloat16", gpu.training_cost))
    assert cost.peak / sum(map(math.prod, shapes)) < 6.5


def test_accumulation_lets_the_gradients_of_unrolled_layers_go():
    shapes = gpu.model_shapes("unrolled")
    cost = next(gpu.costs("MultiSteps", shapes, cost=gpu.training_cost))
    assert cost.temporary / sum(map(math.prod, shapes)) < 1.5  # All the gradients would take 4.


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["Explicit", "Auto"])
@pytest.mark.parametrize(
    ("tx", "collectives"),
    [(gx.compress_state(ADAMW), {}), (gx.chain(CLIP, ADAMW), {"all-reduce": 1})],
    ids=["int8", "clip"],
)
def test_collectives_are_those_of_the_guide(tx, collectives, kind):
    shapes = [(2048, 2048), (2048, 8192), (2048,)]
    assert gpu.mesh_cost(tx, shapes, "bfloat16", kind).collectives == collectives
