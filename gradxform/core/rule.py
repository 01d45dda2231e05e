"""A rule: the mathematics of one array, and all that is known about it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, WrongType
from gradxform.base.numerics import (
    bounded,
    cast,
    is_inexact,
    real_dtype,
    square_limit,
    working_dtype,
)
from gradxform.base.rounding import Noise
from gradxform.base.trees import require_params
from gradxform.base.types import Array, EmptyState, Mask
from gradxform.jaxpr import is_elementwise
from gradxform.storage.slots import Slot

_LEAF_KEYWORDS = ("param", "scalars", "t", "path", "key")
_STEP_KEYWORDS = ("state", "leaves")


def keywords_of(function: Callable[..., Any] | None) -> dict[str, bool]:
    """The keywords that a rule, or its `scalars`, asks for, and whether it must have each."""

    def is_asked_for(each: inspect.Parameter) -> bool:
        if each.name in ("param", "scalars"):
            return True
        # With a default of its own, a name such as `t` is the author's constant.
        is_constant = each.name in _LEAF_KEYWORDS and each.default is not each.empty
        is_bound = each.name in getattr(function, "keywords", ())
        return each.kind is each.KEYWORD_ONLY and not (is_constant or is_bound)

    parameters = inspect.signature(function).parameters.values() if function else ()
    return {each.name: each.default is each.empty for each in filter(is_asked_for, parameters)}


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What `lift` was given. The walk reads it, and nothing changes it.

    Attributes:
        function: The rule itself. It and the next six are the arguments of `lift`.
        mask: The leaves that it applies to, if it has no slots; by default, all.
        name: The factory that made it, for refusals.
        given: The keywords of `function` at one step, in the copy that the walk makes for it.
        noise: Likewise, that step's noise for rounding its slots.
    """

    function: Callable[..., Any]
    state: type[Any] = EmptyState
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    scalars: Callable[..., Any] | None = None
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    counter: str = "count"
    seed: Any = None
    mask: Mask = None
    name: str = ""
    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    noise: Noise | None = None

    @functools.cached_property
    def keywords(self) -> dict[str, bool]:
        """Those of `function`."""
        return keywords_of(self.function)

    @functools.cached_property
    def step_keywords(self) -> dict[str, bool]:
        """Those of `scalars`."""
        return keywords_of(self.scalars)

    @property
    def measures(self) -> bool:
        """Whether it needs sums over all leaves before it can treat the first."""
        return "leaves" in self.step_keywords

    @property
    def extra_names(self) -> dict[str, bool]:
        """The extra arguments of `update` that it takes, and whether it must have each."""
        own = {k: v for k, v in self.keywords.items() if k not in _LEAF_KEYWORDS}
        return own | {k: v for k, v in self.step_keywords.items() if k not in _STEP_KEYWORDS}

    def is_elementwise(self, shapes: Any, dtype: Any, mirrored: bool = False) -> bool:
        """Whether it gives the same result on any selection of a leaf's entries.

        `mirrored` says that each slot has been seen to have the leaf's shape.
        """
        if not (mirrored or all(slot.mirrors_param for slot in self.slots.values())):
            return False
        if self.keywords.keys() & {"path", "key"}:
            return False
        if any(getattr(scalar, "ndim", 0) for scalar in jax.tree.leaves(self.given)):
            return False

        def probe(x: Array) -> Any:
            return self.compute(x, x, [x.real if s.is_unsigned else x for s in self.slots.values()])

        return is_elementwise(probe, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])

    def compute(self, g: Any, p: Any, old: list[Any], **own: Any) -> list[Any]:
        """The update and the new slots of one leaf. `own` may hold its `path` and `key`."""
        dtype = working_dtype(g, p, *jax.tree.leaves(old))
        old, keywords = jax.tree.map(functools.partial(_at_precision, dtype), (old, self.given))
        keywords |= {name: own[name] for name in own.keys() & self.keywords}
        if "param" in self.keywords:
            keywords["param"] = cast(require_params(p), dtype)
        g, inputs = self.capped(cast(g, dtype), old)
        result = self.function(g, *inputs, **keywords)
        results = list(result) if self.slots and isinstance(result, tuple | list) else [result]
        if len(results) != 1 + len(self.slots) or isinstance(results[0], tuple):
            count = len(result) if isinstance(result, tuple | list) else 1
            raise Refusal(
                f"the rule must return {', '.join(['the update', *self.slots])}, in that order, "
                f"but returned {count} value{'s' * (count != 1)}."
            )
        got, expected = jax.tree.map(jnp.shape, (results, [g, *old]))
        if got != expected:
            raise Refusal(
                f"the update and state came out with shapes {got}, not {expected}. Check that the "
                "state is this model's, and use `jax.vmap` to sweep a hyperparameter."
            )
        return [cast(results[0], dtype), *results[1:]]

    def capped(self, g: Array, old: list[Any]) -> tuple[Array, list[Any]]:
        """Cap the gradient, so that no finite one overflows the state. Infinity still shows."""
        for k, (slot, value) in enumerate(zip(self.slots.values(), old, strict=True)):
            if getattr(value, "shape", None) == g.shape and not slot.is_constant:
                is_squared = any(slot.squares for slot in self.slots.values())
                limit = square_limit(g) ** (1 if is_squared else 2)
                # Infinity enters as NaN through a slot, whose kernel reads the gradient anyway.
                # XLA would share a positive zero with the zeros that gradients start from, and
                # store an array of them.
                nan = -0.0 * g.real + -0.0 * g.imag if jnp.iscomplexobj(g) else -0.0 * g
                return bounded(g, limit), [*old[:k], value + nan, *old[k + 1 :]]
        return g, old  # Smaller slots come from reductions, which the rule must cap itself.


def _at_precision(dtype: Any, x: Any) -> Any:
    if not (isinstance(x, jax.Array) and is_inexact(x)):
        return x
    return cast(x, dtype if jnp.iscomplexobj(x) else real_dtype(dtype))


def missing_argument(name: str) -> Refusal:
    """The refusal of a call that lacks an extra argument."""
    return WrongType(
        f"needs `{name}`: call `update(grads, state, params, {name}=...)`. Inside one of Optax's "
        "wrappers, which drop extra arguments for other libraries, use `to_optax(tx)`."
    )
