"""Steps divided, entry by entry, by the size of recent gradients."""
