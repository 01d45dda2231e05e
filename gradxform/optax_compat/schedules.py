"""What Optax has in `optax.schedules`."""

from gradxform import (
    Schedule,
    constant_schedule,
    cosine_decay_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    warmup_constant_schedule,
)
from gradxform.optax_compat.accepting import relax_factories
from gradxform.optax_compat.aliases import InjectHyperparamsState, inject_stateful_hyperparams
from gradxform.optax_compat.edge_schedules import (
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
)
from gradxform.optax_compat.functions import inject_hyperparams
from gradxform.wrappers.inject import InjectStatefulHyperparamsState
from gradxform.wrappers.injectable import StatefulSchedule, WrappedSchedule

__all__ = [
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "Schedule",
    "StatefulSchedule",
    "WrappedSchedule",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]

relax_factories(globals())
