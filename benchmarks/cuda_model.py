"""What a function would cost on an NVIDIA H200, from the real CUDA compiler, with no GPU.

It needs the extra `cuda-model`, and `JAX_PLATFORMS=cpu`. Nothing is allocated and nothing runs, so
arguments may be `jax.ShapeDtypeStruct`s. `temporary` and `peak` are the compiler's own figures.
`moved` and `seconds` suit optimizer steps only: they know nothing of arithmetic or of the cache.
"""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

_H200 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
  memory_bandwidth: 4800000000000  l2_cache_size: 52428800  device_memory_size: 151397597184
}
platform_name: "CUDA"  device_description_str: "NVIDIA H200"
"""
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
}
_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)[a-z0-9]*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


class Cost(NamedTuple):
    """Branches count at their dearest in `kernels` and `moved`, and at their cheapest in `idle`."""

    kernels: int
    moved: int
    idle: tuple[int, int]
    temporary: int
    peak: int
    text: str

    def per_call(self, cycle=1):
        """The mean kernels and bytes of a call, if one in each `cycle` takes the dearest branch."""
        pairs = zip((self.kernels, self.moved), self.idle, strict=True)
        return tuple((busy + (cycle - 1) * idle) / cycle for busy, idle in pairs)

    def seconds(self, cycle=1):
        """A model: the bytes at the card's measured copy speed, and a fixed time a kernel."""
        kernels, moved = self.per_call(cycle)
        return moved / 4.15e12 + kernels * 1.5e-6

    @property
    def collectives(self):
        """How many there are of each kind."""
        return collections.Counter(_COLLECTIVE.findall(self.text))


@functools.cache
def devices(count=1):
    """Cards to compile for. Build a `Mesh` of them to see a sharded program's collectives."""
    topology = topologies.get_topology_desc(
        "h200", "cuda", target_config=_H200, topology=f"1x1x{count}"
    )
    return topology.devices


def measure(function, *args, **jit_options):
    """The `Cost` of `function(*args)` under `jit`: on one card, unless `args` have shardings."""
    one_card = jax.sharding.SingleDeviceSharding(devices()[0])

    def on_card(x):
        sharding = x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding or one_card)

    compiled = jax.jit(function, **jit_options).lower(*jax.tree.map(on_card, args)).compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    program = _computations(text)
    kernels, moved = _traffic(program, "ENTRY", max)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    temporary = memory.temp_size_in_bytes
    return Cost(kernels, moved, _traffic(program, "ENTRY", min), temporary, held + temporary, text)


class _Operation(NamedTuple):
    size: int
    kind: str
    operands: list
    rest: str


def _size(shape):
    arrays = _ARRAY.findall(shape)
    return sum(
        int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) // 8
        for _, bits, dims in arrays
    )


def _computations(text):
    program, current = {}, {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = program["ENTRY" if header[1] else header[2]] = {}
        elif found := _LINE.match(line):
            name, shape, kind, operands, rest = found.groups()
            current[name] = _Operation(
                _size(shape), kind, re.findall(r"%([^\s,]+)", operands), rest
            )
    return program


def _fusion_bytes(body):
    """Everything read and written, but only the slices of an input that is sliced or patched."""

    def readers(name):
        direct = [(key, each) for key, each in body.items() if name in each.operands]
        return [
            r
            for key, each in direct
            for r in (readers(key) if each.kind == "bitcast" else [(name, each)])
        ]

    total = list(body.values())[-1].size
    for name, operation in body.items():
        if operation.kind == "dynamic-update-slice":
            total -= operation.size - body[operation.operands[1]].size
        elif operation.kind == "parameter":
            total += min(
                operation.size, sum(_read(*reader, operation.size) for reader in readers(name))
            )
    return total


def _read(name, reader, whole):
    if reader.operands[0] != name:
        return whole
    if reader.kind == "dynamic-update-slice":
        return 0
    return reader.size if reader.kind in ("slice", "dynamic-slice", "gather") else whole


def _traffic(program, name, choose):
    kernels = moved = 0
    for operation in program[name].values():
        called = [each for each in re.findall(r"%([^\s,}]+)", operation.rest) if each in program]
        count, size = (
            1,
            operation.size + sum(program[name][each].size for each in operation.operands),
        )
        if operation.kind in _FREE or operation.kind.endswith("-done"):
            continue
        if operation.kind == "fusion":
            size = _fusion_bytes(program[called[0]])
        elif operation.kind in ("conditional", "call"):
            count, size = choose(
                (_traffic(program, each, choose) for each in called), key=lambda cost: cost[1]
            )
        elif operation.kind == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', operation.rest)
            body = re.search(r"body=%([^\s,]+)", operation.rest)[1]
            count, size = (
                int(trips[1] if trips else 1) * each for each in _traffic(program, body, choose)
            )
        kernels, moved = kernels + count, moved + size
    return kernels, moved
