"""Gradient descent, with momentum, signs or noise."""
