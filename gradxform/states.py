"""The classes that optimizer state is made of. Pickles name them by this module."""

from gradxform.base.types import EmptyState
from gradxform.core.counts import (
    CountedState,
    RoundingScheduleState,
    RoundingState,
    ScaleByScheduleState,
)
from gradxform.optimizers.adaptive.adabelief import ScaleByBeliefState
from gradxform.optimizers.adaptive.adadelta import ScaleByAdaDeltaState
from gradxform.optimizers.adaptive.adagrad import ScaleByRssState, ScaleByRssWithCountState
from gradxform.optimizers.adaptive.adam import ScaleByAdamState
from gradxform.optimizers.adaptive.adan import ScaleByAdanState
from gradxform.optimizers.adaptive.ademamix import (
    ScaleByAdemamixState,
    ScaleBySimplifiedAdEMAMixState,
)
from gradxform.optimizers.adaptive.amsgrad import ScaleByAmsgradState
from gradxform.optimizers.adaptive.madgrad import MadgradState
from gradxform.optimizers.adaptive.mars import ScaleByMarsState
from gradxform.optimizers.adaptive.rmsprop import (
    ScaleByRmsState,
    ScaleByRmsWithCountState,
    ScaleByRStdDevState,
    ScaleByRStdDevWithCountState,
)
from gradxform.optimizers.curvature.backtracking import (
    BacktrackingLinesearchInfo,
    ScaleByBacktrackingLinesearchState,
)
from gradxform.optimizers.curvature.lbfgs import ScaleByLBFGSState
from gradxform.optimizers.curvature.sam import SAMState
from gradxform.optimizers.curvature.sophia import HutchinsonState, SophiaState
from gradxform.optimizers.curvature.zoom import ScaleByZoomLinesearchState, ZoomLinesearchInfo
from gradxform.optimizers.descent.lion import ScaleByLionState
from gradxform.optimizers.descent.noise import AddNoiseState
from gradxform.optimizers.descent.optimistic import ScaleByOptimisticGradientState
from gradxform.optimizers.descent.privacy import DifferentiallyPrivateAggregateState
from gradxform.optimizers.descent.rprop import ScaleByRpropState
from gradxform.optimizers.descent.sgd import TraceState
from gradxform.optimizers.layerwise.adafactor import FactoredState
from gradxform.optimizers.layerwise.novograd import ScaleByNovogradState
from gradxform.optimizers.layerwise.sm3 import ScaleBySM3State
from gradxform.optimizers.matrix.eigenbases import KLFactors, SoapFactors
from gradxform.optimizers.matrix.factors import Factor, FactoredMatrixState
from gradxform.optimizers.matrix.galore import GaLoreState
from gradxform.optimizers.matrix.grafting import GraftState
from gradxform.optimizers.matrix.kron import KronFactors
from gradxform.optimizers.matrix.muon import MuonState
from gradxform.optimizers.matrix.normuon import NorMuonState
from gradxform.optimizers.matrix.shampoo import ShampooFactors
from gradxform.optimizers.matrix.whitened import WhitenedFactors
from gradxform.optimizers.tuning_free.cocob import COCOBState
from gradxform.optimizers.tuning_free.distance_over_gradients import (
    ScaleByDistanceOverGradientsState,
)
from gradxform.optimizers.tuning_free.dog import DoGState, DoWGState
from gradxform.optimizers.tuning_free.mechanic import MechanicState
from gradxform.optimizers.tuning_free.momo import MomoAdamState, MomoState
from gradxform.optimizers.tuning_free.prodigy import DAdaptAdamWState, ProdigyState
from gradxform.optimizers.tuning_free.schedule_free import ScheduleFreeState
from gradxform.storage.blocks import Int8Blocks
from gradxform.transforms.averaging import EmaState
from gradxform.transforms.clipping import NormalizeState
from gradxform.transforms.constraining import ZeroNansState
from gradxform.transforms.monitoring import MonitorState, SnapshotState
from gradxform.transforms.periodic import ApplyEvery
from gradxform.transforms.plateau import ReduceLROnPlateauState
from gradxform.transforms.weight_decay import WeightDecaySchedule
from gradxform.wrappers.accumulation import MultiStepsState, WeightedMultiStepsState
from gradxform.wrappers.averaging import AverageParamsState
from gradxform.wrappers.compensation import CompensationState
from gradxform.wrappers.complex_parts import SplitRealAndImaginaryArrays, SplitRealAndImaginaryState
from gradxform.wrappers.conditional import ConditionallyMaskState, ConditionallyTransformState
from gradxform.wrappers.finite import ApplyIfFiniteState
from gradxform.wrappers.inject import InjectStatefulHyperparamsState
from gradxform.wrappers.injectable import WrappedScheduleState
from gradxform.wrappers.lookahead import LookaheadState
from gradxform.wrappers.loss_scaling import LossScalingState
from gradxform.wrappers.masks import MaskedNode, MaskedState, PartitionState
from gradxform.wrappers.spikes import SkipSpikesState, SpikeHistory

__all__ = [
    "AddNoiseState",
    "ApplyEvery",
    "ApplyIfFiniteState",
    "AverageParamsState",
    "BacktrackingLinesearchInfo",
    "COCOBState",
    "CompensationState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "CountedState",
    "DAdaptAdamWState",
    "DifferentiallyPrivateAggregateState",
    "DoGState",
    "DoWGState",
    "EmaState",
    "EmptyState",
    "Factor",
    "FactoredMatrixState",
    "FactoredState",
    "GaLoreState",
    "GraftState",
    "HutchinsonState",
    "InjectStatefulHyperparamsState",
    "Int8Blocks",
    "KLFactors",
    "KronFactors",
    "LookaheadState",
    "LossScalingState",
    "MadgradState",
    "MaskedNode",
    "MaskedState",
    "MechanicState",
    "MomoAdamState",
    "MomoState",
    "MonitorState",
    "MultiStepsState",
    "MuonState",
    "NorMuonState",
    "NormalizeState",
    "PartitionState",
    "ProdigyState",
    "ReduceLROnPlateauState",
    "RoundingScheduleState",
    "RoundingState",
    "SAMState",
    "ScaleByAdaDeltaState",
    "ScaleByAdamState",
    "ScaleByAdanState",
    "ScaleByAdemamixState",
    "ScaleByAmsgradState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByBeliefState",
    "ScaleByDistanceOverGradientsState",
    "ScaleByLBFGSState",
    "ScaleByLionState",
    "ScaleByMarsState",
    "ScaleByNovogradState",
    "ScaleByOptimisticGradientState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByRmsState",
    "ScaleByRmsWithCountState",
    "ScaleByRpropState",
    "ScaleByRssState",
    "ScaleByRssWithCountState",
    "ScaleBySM3State",
    "ScaleByScheduleState",
    "ScaleBySimplifiedAdEMAMixState",
    "ScaleByZoomLinesearchState",
    "ScheduleFreeState",
    "ShampooFactors",
    "SkipSpikesState",
    "SnapshotState",
    "SoapFactors",
    "SophiaState",
    "SpikeHistory",
    "SplitRealAndImaginaryArrays",
    "SplitRealAndImaginaryState",
    "TraceState",
    "WeightDecaySchedule",
    "WeightedMultiStepsState",
    "WhitenedFactors",
    "WrappedScheduleState",
    "ZeroNansState",
    "ZoomLinesearchInfo",
]
