"""Split a model's layers along the mesh's tensor axis, as DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp import blocks, regions, tensors


class Splitting:
    """One model's plan. It is carried out block by block, as the blocks get their weights."""

    def __init__(self, model: nn.Module, plan: Mapping[str, Any], region: regions.Region) -> None:
        for path, style in plan.items():
            if not isinstance(style, str | ParallelStyle):
                raise core.CoreError(
                    f"The plan's style for {path} is {style!r}. Give 'column', 'row', 'whole' or an instance of "
                    "torch's ParallelStyle."
                )
        self._region, self._styles = region, {model.get_submodule(path): style for path, style in plan.items()}
        self._owners, self._done = _owners(model, plan), set[nn.Module]()
        # Only the fast path of an encoder's layers takes nested tensors, and a split layer has none.
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and not self._styles.keys().isdisjoint(module.modules()):
                module.use_nested_tensor = False

    def split_within(self, block: nn.Module) -> None:
        before = [(module, *each) for module in block.modules() for each in module.named_parameters(recurse=False)]
        for module in [each for each in block.modules() if each not in self._done]:
            self._done.add(module)
            if isinstance(style := self._styles.get(module), str):
                self._split(module, style)
            elif style is not None:
                parallelize_module(module, self._region.mesh, style, src_data_rank=None)
            if any(isinstance(each, DTensor) for each in module.parameters(recurse=False)) or style is not None:
                module.register_forward_hook(_watch_backward)
            if module in self._owners.values():
                tensors.wrap_forward(module, self._region.run)
        successors: dict[int, Tensor] = {}
        for module, name, old in before:
            new = successors.setdefault(id(old), getattr(module, name))
            if getattr(new, "placements", None) != getattr(getattr(module, name), "placements", None):
                raise core.CoreError(
                    f"{type(module).__name__}.{name} is tied to a weight that the plan splits in another way. Split "
                    "both along the same dimension, or neither."
                )
            if new is not getattr(module, name):
                setattr(module, name, new)
            elif new is not old:
                for hook in compat.gradient_hooks(old).values():
                    new.register_hook(hook)

    def _split(self, layer: nn.Module, style: str) -> None:
        """Split a layer's weight, and the bias of a column layer. A `Linear` holds its matrix transposed."""
        dim = int((style == "column") == isinstance(layer, nn.Embedding))
        for name, parameter in list(layer.named_parameters(recurse=False)):
            placement = Shard(dim) if name == "weight" or style == "column" else Replicate()
            split = distribute_tensor(parameter.detach(), self._region.mesh, [placement], src_data_rank=None)
            setattr(layer, name, nn.Parameter(split, parameter.requires_grad))
        wanted = Shard(-1) if style == "row" and dim else Replicate()
        tensors.wrap_forward(layer, functools.partial(self._run, layer, wanted))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, layer: nn.Module, wanted: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a split layer, uncompiled. Its output stays split if a row layer is to take it."""
        first, *rest = *args, *kwargs.values()
        if isinstance(layer, nn.Embedding):  # a word that no rank holds has to raise, as on one device
            torch.empty(len(layer.weight), device=first.device).index_select(0, first.flatten())
        first = self._region.column_input(first) if layer in self._owners else self._region.replicated(first)
        output = forward(first.redistribute(placements=[wanted]), *rest)
        return self._region.mark(output) if layer in self._owners else output.full_tensor()


def _watch_backward(layer: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (node := getattr(output, "grad_fn", None)):
        node.register_prehook(tensors.refuse_double_backward)


def _owners(model: nn.Module, plan: Mapping[str, Any]) -> dict[nn.Module, nn.Module]:
    """Find for each column layer the smallest module around it that has its row layer. An output layer has none.

    A row layer comes later in the model, or is a sibling: those may be written in any order, as w1, w2, w3 often are.
    """
    order = {path: at for at, (path, _) in enumerate(model.named_modules())}
    layers = {path: path.removesuffix(".base_layer") for path in plan}
    rows = [layers[each] for each in plan if plan[each] == "row" and isinstance(model.get_submodule(each), nn.Linear)]
    owners = {}
    for layer, column in (each for each in layers.items() if plan[each[0]] == "column"):
        partners = [row for row in rows if order[row] > order[column] or _parent(row) == _parent(column)]
        path = column
        while path:
            owner = model.get_submodule(path := _parent(path))
            if blocks.is_called(owner) and any(not path or row.startswith(f"{path}.") for row in partners):
                owners[model.get_submodule(layer)] = owner
                break
    return owners


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
