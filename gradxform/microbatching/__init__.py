"""Evaluating a function on a large batch, one small piece at a time."""

from gradxform.microbatching.accumulators import AccumulationType, Accumulator
from gradxform.microbatching.functions import micro_grad, micro_vmap, microbatch
from gradxform.microbatching.loop import reshape_batch_axis

__all__ = [
    "AccumulationType",
    "Accumulator",
    "micro_grad",
    "micro_vmap",
    "microbatch",
    "reshape_batch_axis",
]
