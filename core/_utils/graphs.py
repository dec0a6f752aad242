"""Walk autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_of(*outputs: Tensor, until: Iterable[Any] = ()) -> set[Any]:
    """The nodes that their backward runs before it comes to those in `until`."""
    nodes: set[Any] = set()
    waiting: list[Any] = [each.grad_fn for each in outputs]
    ends = {None, *until}
    while waiting:
        if (node := waiting.pop()) not in ends and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes
