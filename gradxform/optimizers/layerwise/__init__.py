"""Methods that measure a leaf, or its rows and columns, as a whole."""
