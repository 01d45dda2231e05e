"""Composable gradient transformations for JAX."""

import sys

from gradxform import extend, losses, microbatching, pickling, projections, schedules, states, tree
from gradxform.base.checks import Count, Decay, Finite, Fraction, NonNegative, Positive, Rate
from gradxform.base.numerics import (
    average_weight,
    debiased,
    denominator,
    moving_average,
    safe_increment,
    square,
)
from gradxform.base.types import (
    AnyTransformation,
    EmptyState,
    GradientTransformation,
    OptState,
    Schedule,
    Tree,
)
from gradxform.config import from_config, to_config
from gradxform.convert import Conversion, convert_state
from gradxform.core.applying import apply_updates
from gradxform.core.chain import chain, identity, init_empty_state, named_chain
from gradxform.core.lift import lift
from gradxform.core.pair import stage, transformation
from gradxform.core.reductions import global_norm, norm, rms
from gradxform.core.schedule import schedule
from gradxform.core.totals import AllLeaves
from gradxform.core.traits import Member, Stage
from gradxform.derivatives import safe_norm, safe_root_mean_squares, scale_gradient
from gradxform.evaluation import eval_params, schedule_free_eval_params
from gradxform.inspection.describe import describe
from gradxform.inspection.readings import current_learning_rate, stage_norms
from gradxform.interop import to_optax
from gradxform.linear_algebra import matrix_inverse_pth_root, power_iteration
from gradxform.microbatching import microbatch
from gradxform.optimizers.adaptive.acprop import acprop, scale_by_acprop
from gradxform.optimizers.adaptive.adabelief import adabelief, scale_by_belief
from gradxform.optimizers.adaptive.adadelta import adadelta, scale_by_adadelta
from gradxform.optimizers.adaptive.adagrad import accumulate_squares, adagrad
from gradxform.optimizers.adaptive.adam import adam, adamw, nadam, nadamw, scale_by_adam
from gradxform.optimizers.adaptive.adam_atan2 import adam_atan2, scale_by_adam_atan2
from gradxform.optimizers.adaptive.adamax import adamax, adamaxw, scale_by_adamax
from gradxform.optimizers.adaptive.adan import adan, scale_by_adan
from gradxform.optimizers.adaptive.ademamix import (
    ademamix,
    scale_by_ademamix,
    scale_by_simplified_ademamix,
    simplified_ademamix,
)
from gradxform.optimizers.adaptive.adopt import adopt, scale_by_adopt
from gradxform.optimizers.adaptive.amsgrad import amsgrad, scale_by_amsgrad
from gradxform.optimizers.adaptive.madgrad import madgrad, scale_by_madgrad
from gradxform.optimizers.adaptive.mars import mars, scale_by_mars
from gradxform.optimizers.adaptive.radam import radam, scale_by_radam
from gradxform.optimizers.adaptive.rmsprop import rmsprop, scale_by_rms, scale_by_stddev
from gradxform.optimizers.adaptive.yogi import scale_by_yogi, yogi
from gradxform.optimizers.curvature.backtracking import scale_by_backtracking_linesearch
from gradxform.optimizers.curvature.lbfgs import lbfgs, scale_by_lbfgs
from gradxform.optimizers.curvature.linesearch import value_and_grad_from_state
from gradxform.optimizers.curvature.sam import sam
from gradxform.optimizers.curvature.sophia import (
    hutchinson_estimator_diag_hessian,
    scale_by_sophia,
    sophia,
)
from gradxform.optimizers.curvature.zoom import scale_by_zoom_linesearch
from gradxform.optimizers.descent.lion import lion, scale_by_lion
from gradxform.optimizers.descent.noise import add_noise, noisy_sgd
from gradxform.optimizers.descent.optimistic import (
    optimistic_adam,
    optimistic_adam_v2,
    optimistic_gradient_descent,
    scale_by_optimistic_gradient,
)
from gradxform.optimizers.descent.privacy import differentially_private_aggregate, dpsgd
from gradxform.optimizers.descent.rprop import rprop, scale_by_rprop
from gradxform.optimizers.descent.sgd import momentum, sgd, trace
from gradxform.optimizers.descent.sign_sgd import scale_by_sign, sign_sgd, signum
from gradxform.optimizers.layerwise.adafactor import adafactor, scale_by_factored_rms
from gradxform.optimizers.layerwise.novograd import novograd, scale_by_novograd
from gradxform.optimizers.layerwise.sm3 import scale_by_sm3, sm3
from gradxform.optimizers.layerwise.trust_ratio import fromage, lamb, lars
from gradxform.optimizers.matrix.galore import GaLoreDimensionNumbers, galore, scale_by_galore
from gradxform.optimizers.matrix.grafting import graft
from gradxform.optimizers.matrix.kron import kron, scale_by_kron
from gradxform.optimizers.matrix.muon import muon, scale_by_matrix_shape, scale_by_muon
from gradxform.optimizers.matrix.normuon import normuon, scale_by_normuon
from gradxform.optimizers.matrix.orthogonal import orthogonalize
from gradxform.optimizers.matrix.routing import matrix_routes, param_roles
from gradxform.optimizers.matrix.shampoo import scale_by_shampoo, shampoo
from gradxform.optimizers.matrix.soap import kl_soap, scale_by_kl_soap, scale_by_soap, soap
from gradxform.optimizers.matrix.soap_muon import scale_by_soap_muon, soap_muon
from gradxform.optimizers.matrix.views import MatrixAxes, MatrixParts
from gradxform.optimizers.matrix.whitened import scale_by_whitened_muon, whitened_muon
from gradxform.optimizers.tuning_free.cocob import cocob, scale_by_cocob
from gradxform.optimizers.tuning_free.distance_over_gradients import (
    scale_by_distance_over_gradients,
)
from gradxform.optimizers.tuning_free.dog import dog, dowg, scale_by_dog, scale_by_dowg
from gradxform.optimizers.tuning_free.mechanic import mechanize
from gradxform.optimizers.tuning_free.momo import momo, momo_adam
from gradxform.optimizers.tuning_free.polyak import polyak_sgd, scale_by_polyak
from gradxform.optimizers.tuning_free.prodigy import dadapt_adamw, prodigy
from gradxform.optimizers.tuning_free.schedule_free import (
    schedule_free,
    schedule_free_adamw,
    schedule_free_sgd,
)
from gradxform.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    inverse_time_schedule,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    step_decay_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from gradxform.sharding.placing import state_shardings
from gradxform.sharding.sharded import sharded
from gradxform.sparse_grad import sparse_value_and_grad
from gradxform.storage.slots import Slot
from gradxform.storage.sparse import SparseRows
from gradxform.targets import incremental_update, periodic_update
from gradxform.training.step import train_step
from gradxform.transforms.averaging import ema
from gradxform.transforms.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_global_norm,
    normalize,
    normalize_by_update_norm,
)
from gradxform.transforms.constraining import centralize, keep_params_nonnegative, zero_nans
from gradxform.transforms.functions import (
    stateless,
    stateless_with_tree_map,
    with_extra_args_support,
)
from gradxform.transforms.layerwise import (
    clip_by_block_rms,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradxform.transforms.monitoring import measure_with_ema, monitor, snapshot
from gradxform.transforms.per_example import (
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from gradxform.transforms.periodic import apply_every
from gradxform.transforms.plateau import reduce_on_plateau
from gradxform.transforms.scaling import scale, scale_by_learning_rate, scale_by_schedule
from gradxform.transforms.weight_decay import add_cautious_weight_decay, add_decayed_weights
from gradxform.wrappers.accumulation import MultiSteps, skip_large_updates, skip_not_finite
from gradxform.wrappers.averaging import average_params
from gradxform.wrappers.cautious import cautious
from gradxform.wrappers.compensation import compensate_rounding
from gradxform.wrappers.complex_parts import split_real_and_imaginary
from gradxform.wrappers.conditional import conditionally_mask, conditionally_transform
from gradxform.wrappers.finite import apply_if_finite
from gradxform.wrappers.freezing import freeze, selective_transform, set_to_zero
from gradxform.wrappers.inject import inject_hyperparams
from gradxform.wrappers.layout import compress_state, flatten
from gradxform.wrappers.lookahead import LookaheadParams, lookahead
from gradxform.wrappers.loss_scaling import scale_loss, with_loss_scaling
from gradxform.wrappers.masks import masked, partition
from gradxform.wrappers.offloading import offload_state
from gradxform.wrappers.selection import groups, scale_by_path, select
from gradxform.wrappers.spikes import skip_spikes
from gradxform.wrappers.stacking import stacked

__all__ = [
    "AllLeaves",
    "AnyTransformation",
    "Conversion",
    "Count",
    "Decay",
    "EmptyState",
    "Finite",
    "Fraction",
    "GaLoreDimensionNumbers",
    "GradientTransformation",
    "LookaheadParams",
    "MatrixAxes",
    "MatrixParts",
    "Member",
    "MultiSteps",
    "NonNegative",
    "OptState",
    "Positive",
    "Rate",
    "Schedule",
    "Slot",
    "SparseRows",
    "Stage",
    "Tree",
    "accumulate_squares",
    "acprop",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adam_atan2",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_cautious_weight_decay",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "adopt",
    "amsgrad",
    "apply_every",
    "apply_if_finite",
    "apply_updates",
    "average_params",
    "average_weight",
    "cautious",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "cocob",
    "compensate_rounding",
    "compress_state",
    "conditionally_mask",
    "conditionally_transform",
    "constant_schedule",
    "convert_state",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "current_learning_rate",
    "dadapt_adamw",
    "debiased",
    "denominator",
    "describe",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "ema",
    "eval_params",
    "exponential_decay",
    "extend",
    "flatten",
    "freeze",
    "from_config",
    "fromage",
    "galore",
    "global_norm",
    "graft",
    "groups",
    "hutchinson_estimator_diag_hessian",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "inverse_time_schedule",
    "join_schedules",
    "keep_params_nonnegative",
    "kl_soap",
    "kron",
    "lamb",
    "lars",
    "lbfgs",
    "lift",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "lookahead",
    "losses",
    "madgrad",
    "mars",
    "masked",
    "matrix_inverse_pth_root",
    "matrix_routes",
    "measure_with_ema",
    "mechanize",
    "microbatch",
    "microbatching",
    "momentum",
    "momo",
    "momo_adam",
    "monitor",
    "moving_average",
    "muon",
    "nadam",
    "nadamw",
    "named_chain",
    "noisy_sgd",
    "norm",
    "normalize",
    "normalize_by_update_norm",
    "normuon",
    "novograd",
    "offload_state",
    "optimistic_adam",
    "optimistic_adam_v2",
    "optimistic_gradient_descent",
    "orthogonalize",
    "param_roles",
    "partition",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "power_iteration",
    "prodigy",
    "projections",
    "radam",
    "reduce_on_plateau",
    "rms",
    "rmsprop",
    "rprop",
    "safe_increment",
    "safe_norm",
    "safe_root_mean_squares",
    "sam",
    "scale",
    "scale_by_acprop",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adam_atan2",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_cocob",
    "scale_by_distance_over_gradients",
    "scale_by_dog",
    "scale_by_dowg",
    "scale_by_factored_rms",
    "scale_by_galore",
    "scale_by_kl_soap",
    "scale_by_kron",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_madgrad",
    "scale_by_mars",
    "scale_by_matrix_shape",
    "scale_by_muon",
    "scale_by_normuon",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_path",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_schedule",
    "scale_by_shampoo",
    "scale_by_sign",
    "scale_by_simplified_ademamix",
    "scale_by_sm3",
    "scale_by_soap",
    "scale_by_soap_muon",
    "scale_by_sophia",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_whitened_muon",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "scale_gradient",
    "scale_loss",
    "schedule",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "schedules",
    "select",
    "selective_transform",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shampoo",
    "sharded",
    "sign_sgd",
    "signum",
    "simplified_ademamix",
    "skip_large_updates",
    "skip_not_finite",
    "skip_spikes",
    "sm3",
    "snapshot",
    "soap",
    "soap_muon",
    "sophia",
    "sparse_value_and_grad",
    "split_real_and_imaginary",
    "square",
    "stacked",
    "stage",
    "stage_norms",
    "state_shardings",
    "stateless",
    "stateless_with_tree_map",
    "states",
    "step_decay_schedule",
    "to_config",
    "to_optax",
    "trace",
    "train_step",
    "transformation",
    "tree",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "whitened_muon",
    "with_extra_args_support",
    "with_loss_scaling",
    "yogi",
    "zero_nans",
]


pickling.publish(states, sys.modules[__name__])
