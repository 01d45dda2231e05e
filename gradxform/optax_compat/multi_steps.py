"""`MultiSteps` as an ordinary class, which code written for Optax subclasses and reads."""

import functools
from typing import Any, Self

import jax.numpy as jnp

import gradxform as gx
from gradxform.base.numerics import value_at
from gradxform.base.types import Array, GradientTransformation, Tree
from gradxform.core.recipe import Recipe
from gradxform.optax_compat.accepting import Closed


def _never_skip(*args: Any, **kwargs: Any) -> tuple[Array, tuple[()]]:
    return jnp.array(False), ()


class MultiSteps:
    """`gradxform.MultiSteps`, with the attributes of Optax's class.

    A subclass may have any constructor, set those attributes, and override `init` or `update`.
    """

    _weighted = False  # For a subclass whose constructor sets only Optax's attributes.

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: Any,
        use_grad_mean: bool = True,
        should_skip_update_fn: Any = None,
        accumulator_dtype: Any = jnp.float32,
        weighted: bool = False,
    ) -> None:
        self._opt = opt
        self._every_k_schedule = functools.partial(value_at, every_k_schedule)
        self._use_grad_mean = use_grad_mean
        self._should_skip_update_fn = should_skip_update_fn or _never_skip
        self._accumulator_dtype = accumulator_dtype
        self._weighted = weighted

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Only a subclass can change the methods. Without one, other stages may see inside.
        if cls is MultiSteps:
            return _AsValue.of(gx.MultiSteps(*args, **kwargs).update)
        return super().__new__(cls)

    def _acc_update(self, grad: Array, acc: Array, *, n_acc: Any) -> Array:
        """The total with one more gradient in, for a subclass that writes its own `update`."""
        return acc + (grad - acc) / (n_acc + 1) if self._use_grad_mean else acc + grad

    def _current(self) -> GradientTransformation:
        skip = None if self._should_skip_update_fn is _never_skip else self._should_skip_update_fn
        options = self._use_grad_mean, skip, self._accumulator_dtype, self._weighted
        return gx.MultiSteps(self._opt, self._every_k_schedule, *options)

    def init(self, params: Tree) -> Any:
        """The first state."""
        return self._current().init(params)

    def update(self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        """Gather `updates`, and return a step if one is due, or else zeros."""
        return self._current().update(updates, state, params, **extra_args)

    @property
    def inner_opt(self) -> GradientTransformation:
        """The optimizer inside."""
        return self._opt

    has_updated = gx.MultiSteps.has_updated

    def gradient_transformation(self) -> GradientTransformation:
        """`init` and `update` as a pair."""
        return GradientTransformation(self.init, self.update)


class _AsValue(Closed, gx.MultiSteps, MultiSteps):  # type: ignore[misc]
    """What `MultiSteps` itself makes: our transformation, with Optax's attributes."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        made = super().of(recipe)
        MultiSteps.__init__(made, **recipe.arguments)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return MultiSteps, tuple(self.update.arguments.values())
