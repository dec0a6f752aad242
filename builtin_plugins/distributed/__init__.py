"""Strategies on torch.distributed. Subclass `ProcessGroupStrategy` to get the launcher and the collectives."""

from builtin_plugins.distributed.strategy import ProcessGroupStrategy

__all__ = ["ProcessGroupStrategy"]
