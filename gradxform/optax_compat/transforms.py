"""What Optax has in `optax.transforms`."""

from gradxform import (
    adaptive_grad_clip,
    add_decayed_weights,
    apply_if_finite,
    chain,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    conditionally_mask,
    conditionally_transform,
    ema,
    flatten,
    freeze,
    keep_params_nonnegative,
    masked,
    measure_with_ema,
    monitor,
    named_chain,
    partition,
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
    selective_transform,
    skip_large_updates,
    skip_not_finite,
    snapshot,
    trace,
    zero_nans,
)
from gradxform.optax_compat.accepting import relax_factories
from gradxform.optax_compat.aliases import NonNegativeParamsState
from gradxform.optax_compat.defaults import add_noise
from gradxform.optax_compat.multi_steps import MultiSteps
from gradxform.optimizers.descent.noise import AddNoiseState
from gradxform.optimizers.descent.sgd import TraceState
from gradxform.transforms.averaging import EmaState
from gradxform.transforms.clipping import unitwise_clip, unitwise_norm
from gradxform.transforms.constraining import ZeroNansState
from gradxform.transforms.monitoring import MonitorState, SnapshotState
from gradxform.wrappers.accumulation import MultiStepsState, ShouldSkipUpdateFunction
from gradxform.wrappers.conditional import (
    ConditionallyMaskState,
    ConditionallyTransformState,
    ConditionFn,
)
from gradxform.wrappers.finite import ApplyIfFiniteState
from gradxform.wrappers.masks import MaskedNode, MaskedState, PartitionState

__all__ = [
    "AddNoiseState",
    "ApplyIfFiniteState",
    "ConditionFn",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "EmaState",
    "MaskedNode",
    "MaskedState",
    "MonitorState",
    "MultiSteps",
    "MultiStepsState",
    "NonNegativeParamsState",
    "PartitionState",
    "ShouldSkipUpdateFunction",
    "SnapshotState",
    "TraceState",
    "ZeroNansState",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "apply_if_finite",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "ema",
    "flatten",
    "freeze",
    "keep_params_nonnegative",
    "masked",
    "measure_with_ema",
    "monitor",
    "named_chain",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "selective_transform",
    "skip_large_updates",
    "skip_not_finite",
    "snapshot",
    "trace",
    "unitwise_clip",
    "unitwise_norm",
    "zero_nans",
]

relax_factories(globals())
