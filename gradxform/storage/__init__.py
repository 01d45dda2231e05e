"""Other forms of a leaf that the walk works on: int8 blocks, sparse rows, packed vectors."""
