"""Letting our factories take the values that Optax's take and make sense of."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradxform.base.checks import UncheckedArray, UncheckedFloat
from gradxform.core.pair import Recorded
from gradxform.core.recipe import signature_of


def _negative(x: Any) -> Any:
    return np.isfinite(x).all() & (x < 0).any()


# What an argument may be, beyond the range that the main namespace allows. A name stands for that
# argument of every factory, and `factory.name` for that of one, with or without `scale_by_`.
_WIDER_RANGES: list[tuple[str, Callable[[Any], Any]]] = [
    ("learning_rate adam_learning_rate scaling scale ademamix.alpha trust_coefficient", _negative),
    ("weight_decay weight_decay_rate adam_weight_decay slow_step_size", _negative),
    ("min_norm min_scale min_step_size max_consecutive_errors", _negative),
    ("add_noise.gamma noisy_sgd.gamma", _negative),
    ("b1 adam_b1 beta momentum trace.decay ema.decay", lambda x: (x > -1) & (x < 0)),
    ("slow_step_size trace.decay momentum", lambda x: np.isfinite(x) & (x > 1)),
    ("trust_coefficient clipping_threshold clip_threshold consistent_rms", lambda x: x == 0),
    ("adopt.eps sophia.eps eta_minus smooth_beta max_learning_rate", lambda x: x == 0),
    ("increase_factor decrease_factor eta_plus", lambda x: (x > 0) & (x <= 1)),
    ("constant_schedule.value", np.isinf),
]

# These decays may be 1, since no bias correction divides by `1 - decay^t`.
_UNCORRECTED = (
    "momentum rho signum.beta momo.beta lion.b2 adamax.b2 adamaxw.b2 novograd.b1 novograd.b2 "
    "adopt.b1 adopt.b2 sm3.b1 ademamix.b3 simplified_ademamix.b1 rmsprop.decay rms.decay "
    "stddev.decay"
)

# Without a learning rate these neither scale nor negate, and leave that to a later stage.
_RATE_IS_OPTIONAL = (
    "acprop adabelief adadelta adagrad adam adamax adamaxw adamw adan ademamix adopt amsgrad cocob "
    "dog dowg dpsgd galore lamb lars lion muon nadam nadamw noisy_sgd novograd optimistic_adam_v2 "
    "optimistic_gradient_descent radam rmsprop sgd sign_sgd signum simplified_ademamix sophia yogi"
)
_NONE_MEANS = {f"{factory}.learning_rate": -1.0 for factory in _RATE_IS_OPTIONAL.split()}
_NONE_MEANS |= {"rprop.min_step_size": 0, "rprop.max_step_size": np.inf, "polyak_sgd.scaling": 1}


def known(value: Any) -> Any:
    """`value` as an array, if it is a real number or an array of them and is not traced."""
    is_number = isinstance(value, numbers.Real | np.ndarray | np.generic | jax.Array)
    if is_number and not isinstance(value, jax.core.Tracer) and not np.iscomplexobj(value):
        return np.asarray(value, float)
    return None


def unchecked(value: Any) -> Any:
    """`value` in a form that range checks let through, if it is known and not NaN."""
    x = known(value)
    return value if x is None or np.isnan(x).any() else _marked(x)


def _marked(x: Any) -> Any:
    return x.view(UncheckedArray) if x.ndim else UncheckedFloat(x)


def _translate(factory: str, arguments: dict[str, Any]) -> None:
    """Change the arguments of a call to Optax's `factory` into those that mean the same to ours."""
    if "momentum" in arguments and arguments["momentum"] is None and "nesterov" in arguments:
        arguments["nesterov"] = False
    ranges = _WIDER_RANGES
    if not arguments.get("bias_correction"):
        ranges = [*ranges, (_UNCORRECTED, lambda x: x == 1)]
    for name, value in arguments.items():
        own = f"{factory.removeprefix('scale_by_')}.{name}"
        if value is None and own in _NONE_MEANS:
            value = arguments[name] = _NONE_MEANS[own]
        tests = [test for names, test in ranges if {name, own} & set(names.split())]
        # MADGRAD takes a root of its rate.
        x = known(value) if tests and own != "madgrad.learning_rate" else None
        if x is not None and any(np.all(test(x)) for test in tests):
            arguments[name] = _marked(x)


class Closed(Recorded):
    """A transformation that shows no leaves, as Optax's closures show none.

    `nnx.Optimizer` refuses a transformation that has an array as a leaf.
    """

    @classmethod
    def _register(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls, lambda pair: ((), pair.update), lambda recipe, _: cls.of(recipe)
        )

    def with_leaves(self) -> Recorded:
        """The same transformation, with its hyperparameters as leaves."""
        return Recorded.of(self.update)

    def __reduce__(self) -> tuple[Any, ...]:
        return closed, (self.with_leaves(),)


def closed(made: Any) -> Any:
    """What a factory made; as a `Closed`, if it is a transformation that holds an array."""
    if isinstance(made, Recorded) and not all(isinstance(x, float) for x in made.update.children):
        return Closed.of(made.update)
    return made


@functools.cache
def _relaxed(factory: Any) -> Any:
    @functools.wraps(factory)
    def relaxed(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature_of(factory).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{factory.__name__}() {error}") from None
        call.apply_defaults()
        _translate(factory.__name__, call.arguments)
        return closed(factory(*call.args, **call.kwargs))

    relaxed.is_relaxed = True  # type: ignore[attr-defined]
    return relaxed


def relax_factories(module: dict[str, Any]) -> None:
    """Replace each factory that a module exports with one that takes what Optax's takes."""
    for name in module["__all__"]:
        factory = module[name]
        if hasattr(factory, "recipe_kind") and not hasattr(factory, "is_relaxed"):
            module[name] = _relaxed(factory)
            if name == factory.__name__:
                module[name].__module__ = module["__name__"]  # Where pickle looks for it.
