"""All that reads or rewrites a trace. Other folders import these names, and no file in here."""

from gradxform.jaxpr.availability import can_read, may_rewrite, without_rewrites
from gradxform.jaxpr.dataflow import has_large_leaves
from gradxform.jaxpr.jaxprs import is_elementwise, with_results_replaced
from gradxform.jaxpr.partitioner import by_first_axis, on_shards
from gradxform.jaxpr.recompute import recomputing
from gradxform.jaxpr.unstable import current_trace

__all__ = [
    "by_first_axis",
    "can_read",
    "current_trace",
    "has_large_leaves",
    "is_elementwise",
    "may_rewrite",
    "on_shards",
    "recomputing",
    "with_results_replaced",
    "without_rewrites",
]
