"""Prepared models: their placement, their precision and their calls."""
