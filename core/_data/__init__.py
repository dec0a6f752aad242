"""Prepared loaders: which samples a rank reads, and how its batch stands to the others."""
