"""A transformation under test, and sample inputs for it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradxform.base.numerics import is_inexact
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.applying import apply_updates


def _unchanged(tree: Tree) -> Tree:
    return tree


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A transformation, and how to call it.

    Attributes:
        tx: The transformation.
        extra: `extra(params, grads)` returns the extra arguments of `update`, such as `value`.
        wrap_params: Turns a plain tree of parameters into what `init` and `update` take.
        wrap_grads: Turns a plain tree of gradients into what `update` takes.
        takes_complex: Whether the method is defined for complex parameters.
    """

    tx: GradientTransformation
    extra: Callable[[Tree, Tree], dict[str, Any]] = lambda params, grads: {}
    wrap_params: Callable[[Tree], Tree] = _unchanged
    wrap_grads: Callable[[Tree], Tree] = _unchanged
    takes_complex: bool = True

    def start(self, params: Tree) -> tuple[Tree, Any]:
        """The parameters and the state before the first step."""
        params = self.wrap_params(params)
        return params, self.tx.init(params)

    def update(self, carry: tuple[Tree, Any], grads: Tree) -> tuple[Tree, Any]:
        """The updates and the next state."""
        params, state = carry
        return self.tx.update(self.wrap_grads(grads), state, params, **self.extra(params, grads))

    def step(self, carry: tuple[Tree, Any], grads: Tree) -> tuple[Tree, Any]:
        """The parameters and the state after one more step."""
        updates, state = self.update(carry, grads)
        return apply_updates(carry[0], updates), state

    def run(self, params: Tree, grads: Tree) -> tuple[Tree, Any]:
        """The parameters and the state after a `scan` over the first axis of `grads`."""
        return jax.lax.scan(lambda c, g: (self.step(c, g), None), self.start(params), grads)[0]


def sample(seed: int, *batch: int, dtype: Any = np.float32) -> Tree:
    """A matrix and a vector of normal noise, with leading axes `batch`."""
    rng = np.random.default_rng(seed)
    shapes = {"bias": (4,), "kernel": (8, 4)}
    return {key: rng.normal(size=(*batch, *shape)).astype(dtype) for key, shape in shapes.items()}


def assert_finite(tree: Tree, what: str) -> None:
    """Fail with the path of the first leaf that holds a NaN or an infinity."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_inexact(leaf) and not np.isfinite(np.asarray(leaf)).all():
            raise AssertionError(f"{what}{jax.tree_util.keystr(path)} is not finite: {leaf}")
