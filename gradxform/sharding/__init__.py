"""Where state lives on a mesh, and running inside `shard_map`."""
