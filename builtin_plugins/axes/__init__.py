"""The axes of a mesh besides `replicate` and `shard`. Each is a plugin."""
