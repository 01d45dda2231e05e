"""State saved by a released version must open, whole, in every later one.

`saved_states/` holds, for each example, its state after some steps and the update that followed.
`python -m tests.together.test_saved_states` adds files for new examples. It never rewrites one.

`0.1.0.pickle` was written by that version. It has a state of each class, filled with arbitrary
numbers, the examples' transformations, and a `TrainState` with the parameters of its next step.
"""

import functools
import pathlib
import pickle
import pickletools
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from flax import serialization

import gradxform as gx
from gradxform.testing import Subject
from gradxform.testing.subject import sample
from tests.examples import NAMES, subject_of
from tests.support import assert_close
from tests.together.layouts import CHANGED, LAYOUTS, inputs

pytestmark = pytest.mark.sampled

FOLDER = pathlib.Path(__file__).parent / "saved_states"
PICKLE = FOLDER / "0.1.0.pickle"


def example(name):
    return Subject(LAYOUTS[name]) if name in LAYOUTS else subject_of(name)


def path_of(name):
    return FOLDER / f"{name.replace(' ', '_')}.msgpack"


@functools.cache
def fresh_and_stateful():
    fresh = {x: jax.eval_shape(example(x).start, inputs(x, 0)) for x in [*NAMES, *LAYOUTS]}
    return {name: carry for name, carry in fresh.items() if jax.tree.leaves(carry[1])}


def test_every_stateful_example_has_a_file_and_every_file_an_example():
    assert {path_of(name) for name in fresh_and_stateful()} == set(FOLDER.glob("*.msgpack"))


def decoded(state_dict):
    """Each array by path, without the keys of boxes and counting wrappers, and int8 decoded."""
    flat = {}
    for path, x in jax.tree.leaves_with_path(state_dict):
        keys = [key.key for key in path if key.key not in ("value", "inner_state")]
        flat["/".join(keys)] = np.asarray(x)
    for path in [path.removesuffix("/codes") for path in flat if path.endswith("/codes")]:
        codes, scales = (flat.pop(f"{path}/{half}").astype(int) for half in ("codes", "scales"))
        level = scales.repeat(codes.shape[-1] // scales.shape[-1], -1) + np.abs(codes)
        flat[path] = np.sign(codes) * (1 + level % 8 / 8) * 2.0 ** (level // 8 - 127)
    return {path: x.astype(float) for path, x in flat.items()}


def assert_same_next_update(name, carry, want):
    got = serialization.to_state_dict(example(name).update(carry, inputs(name, 9))[0])
    if name not in LAYOUTS:
        return assert_close(*jax.tree.map(lambda x: np.asarray(x, float), (got, want)), 1e-3)
    # The noise may differ, and so tip each rounding: of a slot, and into a bfloat16 parameter.
    slots = 0.2 if "int8" in name else 2**-7 if "bfloat16" in name else 1e-4
    slots *= 2 if "prodigy" in name else 1  # Its slots were rounded in conversion too.
    grid = 2**-7 if "bfloat16" in name and "flatten" not in name else 0
    got, want, params = map(decoded, (got, want, serialization.to_state_dict(carry[0])))
    for path, update in want.items():
        size = np.abs(update)
        if "apply_every" in name or "prodigy" in name:  # Rounded terms may cancel in their sums.
            size = np.maximum(size, size.mean())
        allowed = slots * size + grid * (np.abs(params[path]) + size)
        assert (np.abs(got[path] - update) <= allowed).all(), path


@pytest.mark.parametrize("name", [name for name in [*NAMES, *LAYOUTS] if path_of(name).exists()])
@pytest.mark.usefixtures("on_cpu")  # GaLore's next update has the signs of the CPU's SVD.
def test_opens_and_continues(name):
    saved = serialization.msgpack_restore(path_of(name).read_bytes())
    fresh = jax.eval_shape(example(name).start, inputs(name, 0))
    if name in CHANGED:
        params, reports = serialization.from_state_dict(fresh[0], saved["carry"]["0"]), []
        state = gx.convert_state(saved["carry"]["1"], CHANGED[name], params, report=reports.append)
        assert not reports[0].dropped
        assert not reports[0].reset or "schedule_free" in name  # It has gained its residuals.
        carry = params, state
    else:
        carry = serialization.from_state_dict(fresh, saved["carry"])
        chex.assert_trees_all_equal_structs(serialization.to_state_dict(carry), saved["carry"])
    chex.assert_trees_all_equal_shapes_and_dtypes(carry, fresh)
    if name in CHANGED and "packed" not in name:
        got = decoded(serialization.to_state_dict(carry))
        for path, want in decoded(saved["carry"]).items():
            # Prodigy's slots are now int8. Blocks that are drawn anew may end below a tiny entry.
            rtol, atol = 0.125 * ("prodigy" in name), 2**-15 * np.abs(want).max()
            is_rounded = "large" in path and ("prodigy" in name or "mesh" in name)
            np.testing.assert_allclose(got[path], want, *(rtol, atol) if is_rounded else (0, 0))
    assert_same_next_update(name, carry, saved["updates"])


@pytest.mark.wide
def test_a_new_process_opens_the_pickle_with_no_import_of_its_own():
    program = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))['states']))"
    command = [sys.executable, "-c", program, PICKLE]
    printed = subprocess.check_output(command, cwd=FOLDER.parents[2], text=True)
    assert int(printed) == len(pickle.loads(PICKLE.read_bytes())["states"])


def test_pickled_states_have_todays_classes_and_layouts():
    for name, carry in pickle.loads(PICKLE.read_bytes())["states"].items():
        if name in NAMES:
            fresh = jax.eval_shape(subject_of(name).start, sample(0))
            assert jax.tree.structure(carry) == jax.tree.structure(fresh), name
            chex.assert_trees_all_equal_shapes_and_dtypes(carry, fresh)


def test_pickled_transformations_and_a_train_state_go_on():
    saved = pickle.loads(PICKLE.read_bytes())
    for name in ("adamw", "adopt", "lookahead", "partition"):
        assert saved["transformations"][name] == subject_of(name).tx
    stepped = saved["train_state"].apply_gradients(grads=sample(9))
    assert_close(stepped.params, saved["next_params"])


def test_new_pickles_name_only_public_modules():
    states = list(fresh_and_stateful().values())
    classes = set()
    jax.tree.leaves(states, lambda node: classes.add(type(node)))
    classes |= {getattr(gx.states, name) for name in gx.states.__all__}
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(list(classes), 4))}
    ours = {word for word in words if str(word).startswith("gradxform")}
    assert ours == {"gradxform", "gradxform.states"}


if __name__ == "__main__":
    for name in fresh_and_stateful():
        if not path_of(name).exists():
            subject = example(name)
            carry = subject.start(inputs(name, 0))
            for seed in (1, 2, 3):
                carry = subject.step(carry, inputs(name, seed))
            record = {"carry": carry, "updates": subject.update(carry, inputs(name, 9))[0]}
            path_of(name).write_bytes(serialization.to_bytes(record))
