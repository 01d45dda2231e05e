"""The name under which Prodigy imports `computed_after`."""

from gradxform.jaxpr.barriers import computed_after as after

__all__ = ["after"]
