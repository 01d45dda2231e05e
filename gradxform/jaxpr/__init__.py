"""All that reads or rewrites a trace. Other folders import these names, and no file in here."""

from gradxform.jaxpr.availability import can_read, may_rewrite, without_rewrites
from gradxform.jaxpr.backward import backward_passes, update_in_backward
from gradxform.jaxpr.barriers import computed_after
from gradxform.jaxpr.dataflow import has_large_leaves
from gradxform.jaxpr.elementwise import is_elementwise
from gradxform.jaxpr.lookups import value_and_row_grads
from gradxform.jaxpr.partitioner import by_first_axis, on_shards
from gradxform.jaxpr.passes import in_passes
from gradxform.jaxpr.recompute import recomputing
from gradxform.jaxpr.replacing import with_results_replaced
from gradxform.jaxpr.unstable import is_differentiated, overwritten

__all__ = [
    "backward_passes",
    "by_first_axis",
    "can_read",
    "computed_after",
    "has_large_leaves",
    "in_passes",
    "is_differentiated",
    "is_elementwise",
    "may_rewrite",
    "on_shards",
    "overwritten",
    "recomputing",
    "update_in_backward",
    "value_and_row_grads",
    "with_results_replaced",
    "without_rewrites",
]
