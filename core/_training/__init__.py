"""Gradients, from the backward to the optimizer's step."""
