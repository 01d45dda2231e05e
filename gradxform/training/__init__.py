"""A training step that takes the gradient itself, and so need not store all of it."""
