"""What Optax has in `optax.contrib`."""

from gradxform import (
    GaLoreDimensionNumbers,
    acprop,
    ademamix,
    adopt,
    cocob,
    dadapt_adamw,
    dog,
    dowg,
    hutchinson_estimator_diag_hessian,
    madgrad,
    mechanize,
    momo,
    momo_adam,
    normalize,
    prodigy,
    reduce_on_plateau,
    sam,
    scale_by_acprop,
    scale_by_ademamix,
    scale_by_adopt,
    scale_by_madgrad,
    scale_by_simplified_ademamix,
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
    simplified_ademamix,
    sophia,
    split_real_and_imaginary,
)
from gradxform.optax_compat.accepting import relax_factories
from gradxform.optax_compat.defaults import (
    differentially_private_aggregate,
    dpsgd,
    galore,
    scale_by_cocob,
    scale_by_galore,
)
from gradxform.optax_compat.muon import MuonDimensionNumbers, muon, scale_by_muon
from gradxform.optimizers.adaptive.ademamix import (
    ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState,
)
from gradxform.optimizers.adaptive.madgrad import MadgradState
from gradxform.optimizers.curvature.sam import SAMState
from gradxform.optimizers.curvature.sophia import HutchinsonState, SophiaState
from gradxform.optimizers.descent.privacy import DifferentiallyPrivateAggregateState
from gradxform.optimizers.matrix.galore import GaLoreState
from gradxform.optimizers.matrix.muon import MuonState
from gradxform.optimizers.tuning_free.cocob import COCOBState
from gradxform.optimizers.tuning_free.dog import DoGState, DoWGState
from gradxform.optimizers.tuning_free.mechanic import MechanicState
from gradxform.optimizers.tuning_free.momo import MomoAdamState, MomoState
from gradxform.optimizers.tuning_free.prodigy import DAdaptAdamWState, ProdigyState
from gradxform.optimizers.tuning_free.schedule_free import ScheduleFreeState
from gradxform.transforms.clipping import NormalizeState
from gradxform.transforms.plateau import ReduceLROnPlateauState
from gradxform.wrappers.complex_parts import SplitRealAndImaginaryState

__all__ = [
    "COCOBState",
    "DAdaptAdamWState",
    "DifferentiallyPrivateAggregateState",
    "DoGState",
    "DoWGState",
    "GaLoreDimensionNumbers",
    "GaLoreState",
    "HutchinsonState",
    "MadgradState",
    "MechanicState",
    "MomoAdamState",
    "MomoState",
    "MuonDimensionNumbers",
    "MuonState",
    "NormalizeState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "SAMState",
    "ScaleByAdemamixState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScheduleFreeState",
    "SophiaState",
    "SplitRealAndImaginaryState",
    "acprop",
    "ademamix",
    "adopt",
    "cocob",
    "dadapt_adamw",
    "differentially_private_aggregate",
    "dog",
    "dowg",
    "dpsgd",
    "galore",
    "hutchinson_estimator_diag_hessian",
    "madgrad",
    "mechanize",
    "momo",
    "momo_adam",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_acprop",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_cocob",
    "scale_by_galore",
    "scale_by_madgrad",
    "scale_by_muon",
    "scale_by_simplified_ademamix",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "simplified_ademamix",
    "sophia",
    "split_real_and_imaginary",
]

relax_factories(globals())
