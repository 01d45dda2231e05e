"""Refusing a transformation that would add some leaves' gradients to them, and climb the loss."""

from typing import Any

import jax
import numpy as np

from gradxform.base.checks import Refusal
from gradxform.base.numerics import value_at
from gradxform.core.visits import Visit

# These take a learning rate, but leave the sign to a later stage.
_UNSIGNED = ("scale_by_rprop", "schedule_free")


def _factors(visit: Visit) -> Any:
    """What a scaling stage multiplies by at a few steps, or `None` if that is traced."""
    arguments = visit.arguments or {}
    factor = arguments.get("step_size", arguments.get("step_size_fn", 1))
    with jax.ensure_compile_time_eval():
        values = [value_at(factor, np.int32(count)) for count in (0, 1, 100)]
    return None if any(isinstance(x, jax.core.Tracer) for x in values) else np.asarray(values)


def _descends(visit: Visit) -> bool:
    """Whether a stage turns a gradient into a descent: it has a rate, or scales by a negative."""
    arguments = visit.arguments or {}
    if arguments.get("learning_rate") is not None:
        return arguments.get("flip_sign", visit.name not in _UNSIGNED)
    factors = _factors(visit)
    return factors is not None and bool((factors < 0).any())


def _may_finish(visit: Visit) -> bool:
    """Whether a stage might make a finished update of a gradient."""
    if visit.arguments is None or visit.name.startswith(("set_to_zero", "stateless")):
        return True
    factors = _factors(visit)
    return _descends(visit) or factors is None or not factors.any()


def refuse_climbing(root: Visit) -> None:
    """Refuse if a masked optimizer passes leaves on, and no other stage takes care of them."""
    visits = list(root.flattened())
    finished = {path for visit in visits if _may_finish(visit) for path in visit.paths}
    for visit in visits:
        raw = [path for path in visit.paths if path not in finished]
        if visit.name == "masked" and raw and any(map(_descends, visit.flattened())):
            raise Refusal(
                f"`masked` would return the gradient of `params{raw[0]}` as its update, which "
                "climbs the loss. Give each leaf an optimizer with "
                "`partition({'train': tx, 'freeze': set_to_zero()}, labels)`."
            )
