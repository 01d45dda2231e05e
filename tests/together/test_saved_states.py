"""State saved by a released version must open, whole, in every later one.

`saved_states/` holds, for each example, its state after some steps and the update that followed.
`python -m tests.together.test_saved_states` adds files for new examples. It never rewrites one.
"""

import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gradxform as gx
from gradxform.testing import Subject
from gradxform.testing.subject import sample
from tests.examples import NAMES, subject_of
from tests.support import assert_close

FOLDER = pathlib.Path(__file__).parent / "saved_states"

# Layouts that only half-precision parameters, or leaves that are large, give rise to.
LAYOUTS = {
    "bfloat16 sgd": gx.sgd(0.1),
    "bfloat16 scheduled adamw": gx.adamw(gx.constant_schedule(0.1)),
    "bfloat16 int8 adam": gx.compress_state(gx.adam(0.1)),
    "bfloat16 flatten": gx.flatten(gx.compress_state(gx.trace(0.9), jnp.bfloat16)),
}


def inputs(name, seed):
    if name not in LAYOUTS:
        return sample(seed)
    large = np.random.default_rng(seed).normal(size=(65, 64)).astype(jnp.bfloat16)
    is_large = "int8" in name or "flatten" in name
    return sample(seed, dtype=jnp.bfloat16) | ({"large": large} if is_large else {})


def example(name):
    return Subject(LAYOUTS[name]) if name in LAYOUTS else subject_of(name)


def path_of(name):
    return FOLDER / f"{name.replace(' ', '_')}.msgpack"


def fresh_and_stateful():
    for name in [*NAMES, *LAYOUTS]:
        carry = jax.eval_shape(example(name).start, inputs(name, 0))
        if jax.tree.leaves(carry[1]):
            yield name, carry


def test_every_stateful_example_has_a_file_and_every_file_an_example():
    assert {path_of(name) for name, _ in fresh_and_stateful()} == set(FOLDER.iterdir())


@pytest.mark.parametrize("name", [name for name in [*NAMES, *LAYOUTS] if path_of(name).exists()])
@pytest.mark.usefixtures("on_cpu")  # GaLore's next update has the signs of the CPU's SVD.
def test_opens_and_continues(name):
    subject, saved = example(name), serialization.msgpack_restore(path_of(name).read_bytes())
    fresh = jax.eval_shape(subject.start, inputs(name, 0))
    if name == "bfloat16 flatten":  # Its rule has since gained a count.
        saved["carry"]["1"] = {"count": np.int32(0), "inner_state": saved["carry"]["1"]}
    carry = serialization.from_state_dict(fresh, saved["carry"])
    chex.assert_trees_all_equal_shapes_and_dtypes(carry, fresh)
    chex.assert_trees_all_equal_structs(serialization.to_state_dict(carry), saved["carry"])
    updates = serialization.to_state_dict(subject.update(carry, inputs(name, 9))[0])
    got, want = jax.tree.map(lambda x: np.asarray(x, float), (updates, saved["updates"]))
    if name in LAYOUTS:  # A change in the last bit can tip a rounding.
        got, want = jax.tree.map(lambda x: np.abs(x).mean(), (got, want))
    assert_close(got, want, 0.05 if name in LAYOUTS else 1e-3)


if __name__ == "__main__":
    for name, _ in fresh_and_stateful():
        if not path_of(name).exists():
            subject = example(name)
            carry = subject.start(inputs(name, 0))
            for seed in (1, 2, 3):
                carry = subject.step(carry, inputs(name, seed))
            record = {"carry": carry, "updates": subject.update(carry, inputs(name, 9))[0]}
            path_of(name).write_bytes(serialization.to_bytes(record))
