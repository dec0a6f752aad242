"""`save`, `load` and `export`. docs/checkpoints.md describes the format."""
