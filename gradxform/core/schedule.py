"""The `@schedule` decorator."""

from collections.abc import Callable
from typing import Any, ParamSpec

import jax

from gradxform.base.types import Schedule
from gradxform.core.recipe import Recipe, recording

P = ParamSpec("P")


class RecordedSchedule(Recipe):
    """What a `@schedule` returns: a function of the count that is also a value."""

    def __call__(self, count: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):
            return self.build()(count)


def schedule(factory: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Make a function that returns a schedule return it as a value, as `@transformation` does."""
    return recording(factory, RecordedSchedule, lambda recipe: recipe)
