"""One check for each promise of the contract. Each raises `AssertionError` on a breach."""

import dataclasses
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gradxform.base.numerics import is_inexact, is_narrow
from gradxform.base.trees import structure_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.testing.devices import check_sharding, missing_devices
from gradxform.testing.subject import Subject, assert_finite, sample

_STEPS = 4


def _at(tree: Tree, index: int) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def _assert_close(got: Tree, want: Tree) -> None:
    chex.assert_trees_all_close(got, want, rtol=2e-4, atol=2e-5)


def check_value(subject: Subject) -> None:
    """It survives pickling and flattening as an equal value, and prints as a call."""
    tx = subject.tx
    for twin in (pickle.loads(pickle.dumps(tx)), jax.tree.map(lambda x: x, tx)):
        assert twin == tx, f"{twin} != {tx}"
        assert hash(twin) == hash(tx), "equal transformations hash differently"
    assert "<locals>" not in repr(tx), f"unreadable: {tx}"


def check_calling_modes(subject: Subject) -> None:
    """Eager steps equal those under `jit`, `vmap` and `scan`, with traced hyperparameters."""
    params, grads = sample(0), sample(1, 2, _STEPS)
    carry = subject.start(params)
    for index in range(_STEPS):
        carry = subject.step(carry, _at(_at(grads, 1), index))
    leaves, structure = jax.tree.leaves(subject.tx), structure_of(subject.tx)
    floats = {k: leaf for k, leaf in enumerate(leaves) if is_inexact(leaf)}

    def run(floats: dict[int, Any], grads: Tree) -> Tree:
        tx = structure.unflatten(floats.get(k, leaf) for k, leaf in enumerate(leaves))
        return dataclasses.replace(subject, tx=tx).run(params, grads)[0]

    batch = jax.tree.map(lambda x: np.stack([x, x]), floats)
    _assert_close(_at(jax.jit(jax.vmap(run))(batch, grads), 1), carry[0])


def check_lowering(subject: Subject) -> None:
    """It lowers for CPU, CUDA and TPU."""
    carry = jax.eval_shape(subject.start, sample(0))
    leaves, structure = jax.tree.leaves(carry), structure_of(carry)

    def step(leaves: list[Any], grads: Tree) -> list[Any]:
        return jax.tree.leaves(subject.step(structure.unflatten(leaves), grads))

    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(jax.jit(step), platforms=platforms)(leaves, sample(1))
    assert exported.platforms == platforms


def check_derivatives(subject: Subject) -> None:
    """Derivatives through two steps are finite at a zero gradient."""

    def size(params: Tree, grads: Tree) -> Any:
        return sum(jnp.sum(x) for x in jax.tree.leaves(subject.run(params, grads)[0]))

    zeros = jax.tree.map(np.zeros_like, sample(1, 2))
    assert_finite(jax.jit(jax.grad(size, (0, 1)))(sample(0), zeros), "derivative")


def _types(tree: Tree) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}{' weak' * x.weak_type}", tree)


def check_stable_state(subject: Subject) -> None:
    """State and parameters keep their types whatever the gradient's, so a step is traced once.

    State is plain arrays of float32 or wider, in buffers of their own.
    """
    cases: list[Any] = [(jnp.bfloat16, np.float32), (np.float32, np.float16), (np.float64,) * 2]
    for param_dtype, grad_dtype in cases + [(np.complex64,) * 2] * subject.takes_complex:
        with jax.enable_x64(param_dtype is np.float64):
            carry = jax.eval_shape(subject.start, sample(0, dtype=param_dtype))
            updates, state = jax.eval_shape(subject.update, carry, sample(1, dtype=grad_dtype))
        assert _types(state) == _types(carry[1]), f"{_types(carry[1])} became {_types(state)}"
        assert _types(updates) == _types(carry[0]), f"updates are {_types(updates)}"
        for leaf in jax.tree.leaves(state):
            assert not is_narrow(leaf.dtype), f"state is narrower than float32: {_types(state)}"
            assert not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key), "state holds a key"
            assert leaf.size, f"Orbax cannot save an empty array: {_types(state)}"

    carry = subject.start(jax.tree.map(jnp.array, sample(0)))
    for arrays in (carry, (carry[0], subject.update(carry, sample(1))[1])):
        buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(arrays)]
        assert len(set(buffers)) == len(buffers), "two leaves share a buffer, so cannot be donated"


def check_extreme_gradients(subject: Subject) -> None:
    """No finite gradient, from zero to the largest float32, leaves NaN or infinity in the state."""
    params = sample(0)
    for sizes in ([0, 0, 1e-30, 1], [1e20, 1, -1e25, 0], [3e38, 3e38, -3e38, 1]):
        carry = subject.start(params)
        for size in sizes:
            grads = jax.tree.map(lambda x, s=size: np.sign(x) * np.float32(s), sample(1))
            carry = carry[0], subject.update(carry, grads)[1]
            assert_finite(carry[1], f"after the gradient {size} of {sizes}, state")


def check_any_tree(subject: Subject) -> None:
    """Odd leaves work, and untrained ones are left alone, under JAX's strictest settings."""
    params = {"float": 0.5, "empty": np.zeros((0, 3), "f4"), "none": None, "int": np.int32(7)}
    grads = {**params, "float": 2.0, "int": np.zeros((), jax.dtypes.float0)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        carry = subject.start(params)
        for _ in range(2):
            carry = subject.step(carry, grads)
        jax.eval_shape(lambda: subject.step(subject.start({}), {}))
        jax.eval_shape(lambda p: subject.step(subject.start(p), p), sample(0, dtype=jnp.bfloat16))
    expected = jax.tree.map(jnp.asarray, subject.wrap_params(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(carry[0], expected)
    assert_finite(carry, "(params, state)")
    for before, after in zip(*map(jax.tree.leaves, (expected, carry[0])), strict=True):
        assert is_inexact(before) or before == after, f"an integer leaf became {after}"


def check_refusals(subject: Subject) -> None:
    """A gradient of the wrong shape or structure is refused, with the leaf's name."""
    carry, grads = jax.eval_shape(subject.start, sample(0)), sample(1)
    for wrong in ({**grads, "bias": np.ones((4, 1), "f4")}, {"kernel": grads["kernel"]}):
        try:
            jax.eval_shape(subject.step, carry, wrong)
        except ValueError as error:
            assert "['bias']" in str(error), f"the message does not name the leaf: {error}"
        else:
            raise AssertionError(f"accepted the gradient {jax.tree.map(np.shape, wrong)}")


CHECKS: tuple[Callable[[Subject], None], ...] = (
    check_value,
    check_calling_modes,
    check_lowering,
    check_derivatives,
    check_stable_state,
    check_extreme_gradients,
    check_any_tree,
    check_refusals,
    check_sharding,
)


def check_transformation(tx: GradientTransformation, **options: Any) -> None:
    """Run every check on `tx`. `options` are the other fields of `Subject`.

    With fewer than four devices, it warns that it leaves `check_sharding` out.
    """
    for check in CHECKS:
        if check is check_sharding and (reason := missing_devices()):
            warnings.warn(f"skipped: {reason}", stacklevel=2)
        else:
            check(Subject(tx, **options))
