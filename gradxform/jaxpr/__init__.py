"""All that reads or rewrites a trace."""

from gradxform.jaxpr.dataflow import has_large_leaves
from gradxform.jaxpr.jaxprs import is_elementwise, with_results_replaced
from gradxform.jaxpr.recompute import recomputing

__all__ = ["has_large_leaves", "is_elementwise", "recomputing", "with_results_replaced"]
