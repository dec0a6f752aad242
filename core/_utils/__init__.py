"""Helpers that know nothing of ranks or models."""
