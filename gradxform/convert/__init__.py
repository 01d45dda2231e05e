"""Carrying a saved state over to another layout, optimizer or model."""

from gradxform.convert.converting import Conversion, convert_state

__all__ = ["Conversion", "convert_state"]
