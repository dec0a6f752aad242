"""Walk autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from core._utils import compat


def nodes_of(*outputs: Tensor, until: Iterable[Any] = (), is_last: Callable[[Any], bool] | None = None) -> set[Any]:
    """Find the nodes that the backward runs before those in `until`, and up to those for which `is_last` holds."""
    nodes: set[Any] = set()
    waiting: list[Any] = [each.grad_fn for each in outputs]
    ends = {None, *until}
    while waiting:
        if (node := waiting.pop()) not in ends and node not in nodes:
            nodes.add(node)
            waiting += [] if is_last and is_last(node) else [following for following, _ in node.next_functions]
    return nodes


def scalar_nodes_of(output: Tensor) -> tuple[dict[Any, bool], list[tuple[int, ...]]]:
    """Walk back from a loss through the operations on single numbers.

    Returns:
        Their nodes from the loss down, each with whether its number was stacked with others or multiplied by one
        that has a gradient too, and the shapes of the larger tensors that those numbers were reduced from.
    """
    nodes: dict[Any, bool] = {}
    shapes = []
    waiting: list[Any] = [(output.grad_fn, output.output_nr, False)]
    while waiting:
        node, position, is_mixed = waiting.pop()
        if node is None or node in nodes:
            continue
        shape, stacks = compat.shape_of_result(node, position), node.name().startswith("StackBackward")
        if shape not in ((), (1,)) and not stacks:
            shapes.append(shape)
        else:
            nodes[node], edges = is_mixed, node.next_functions
            is_product = node.name() in ("MulBackward0", "DivBackward0") and all(source for source, _ in edges)
            waiting += [(*edge, is_mixed or stacks or is_product) for edge in edges]
    return nodes, shapes
