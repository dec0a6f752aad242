"""Split a model's layers along the mesh's tensor axis, with torch's `parallelize_module`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.overrides import TorchFunctionMode

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.blocks import is_called
from builtin_plugins.strategies.fsdp.mirrors import gathered
from builtin_plugins.strategies.fsdp.regions import Region


class Splitting:
    """One model's plan. It is carried out block by block, as the blocks get their weights."""

    def __init__(self, model: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh, region: Region) -> None:
        for path, style in plan.items():
            if not isinstance(style, str | ParallelStyle):
                raise core.CoreError(
                    f"The plan's style for {path} is {style!r}. Give 'column', 'row', 'whole' or an instance of "
                    "torch's ParallelStyle."
                )
        self._mesh, self._region = mesh, region
        self._waiting = {model.get_submodule(path): style for path, style in plan.items()}
        self._owners = _owners(model, plan)
        # Only the fast path of an encoder's layers takes nested tensors, and a split layer has none.
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and not self._waiting.keys().isdisjoint(module.modules()):
                module.use_nested_tensor = False

    def split_within(self, block: nn.Module) -> None:
        before = [(module, *each) for module in block.modules() for each in module.named_parameters(recurse=False)]
        for module in list(block.modules()):
            if (style := self._waiting.pop(module, None)) is not None:
                self._split(module, style)
            if module in self._owners:
                self._owners.remove(module)
                run = functools.partial(self._region.run, module.forward)
                vars(module)["forward"] = functools.update_wrapper(run, module.forward, updated=())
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

    def _split(self, layer: nn.Module, style: Any) -> None:
        if not isinstance(style, str):
            parallelize_module(layer, self._mesh, style, src_data_rank=None)
            return
        if style == "row" and isinstance(layer, nn.Embedding):
            self._split_vocabulary(layer)
            return
        # Both take a plain tensor for a whole one, and a split one as it is.
        chosen = (
            ColwiseParallel(use_local_output=False) if style == "column" else RowwiseParallel(input_layouts=Replicate())
        )
        parallelize_module(layer, self._mesh, chosen, src_data_rank=None)
        layer.register_forward_pre_hook(functools.partial(self._before, style), prepend=True, with_kwargs=True)
        layer.register_forward_hook(self._after)
        # torch.compile fails on a graph that ends in one of these DTensors.
        vars(layer)["forward"] = functools.partial(_uncompiled, layer.forward)
        for hooks in compat.module_hooks(layer)[:2]:
            hooks.update({key: functools.partial(_uncompiled, hook) for key, hook in hooks.items()})

    def _split_vocabulary(self, layer: nn.Embedding) -> None:
        """torch's own style keeps a mask in its caches, which fails in a later runtime and under `torch.compile`."""
        weight = distribute_tensor(layer.weight.detach(), self._mesh, [Shard(0)], src_data_rank=None)
        layer.weight, forward = nn.Parameter(weight, layer.weight.requires_grad), layer.forward

        def look_up(input: Tensor) -> Tensor:
            self._region.in_layer = True
            with _OwnRows():
                return self._after(layer, (), forward(gathered(input)))

        vars(layer)["forward"] = torch.compiler.disable(look_up)

    def _before(self, style: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first, *rest = *args, *kwargs.values()  # torch's own hook takes no keyword
        self._region.in_layer = True
        return (self._region.column_input(first) if style == "column" else first, *rest), {}

    def _after(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if isinstance(output, DTensor) and not self._region.is_open:
            output = output.full_tensor()
        output = compat.waited_for(output)
        self._region.in_layer = False
        return output


class _OwnRows(TorchFunctionMode):
    """Each rank looks up the words that it holds, and zeros for the others. The sum over the ranks has them all."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.embedding or not isinstance(weight := args[1], DTensor):
            return function(*args, **(kwargs or {}))
        words, rows, padding = args[0], weight.to_local(), (kwargs or {}).get("padding_idx")
        first = len(rows) * weight.device_mesh.get_local_rank()
        is_known = (words >= 0) & (words < len(weight))  # any other word raises, as on one device
        is_elsewhere = is_known & ((words < first) | (words >= first + len(rows)))
        padding = padding - first if padding is not None and 0 <= padding - first < len(rows) else None
        found = function((words - first).masked_fill(is_elsewhere, 0), rows, padding)
        ours = found.masked_fill(is_elsewhere.unsqueeze(-1), 0)
        return DTensor.from_local(ours, weight.device_mesh, [Partial()], run_check=False).full_tensor()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _owners(model: nn.Module, plan: Mapping[str, Any]) -> set[nn.Module]:
    """For each column layer, the smallest module around it that has its row layer. An output layer has none.

    A row layer comes later in the model, or is a sibling: those may be written in any order, as w1, w2, w3 often are.
    """
    order = {path: at for at, (path, _) in enumerate(model.named_modules())}
    layers = [(path.removesuffix(".base_layer"), style) for path, style in plan.items()]
    rows = [path for path, style in layers if style == "row" and not _is_embedding(model, path)]
    owners = set()
    for column in (path for path, style in layers if style == "column"):
        partners = [row for row in rows if order[row] > order[column] or _parent(row) == _parent(column)]
        path = column
        while path:
            owner = model.get_submodule(path := _parent(path))
            if is_called(owner) and any(not path or row.startswith(f"{path}.") for row in partners):
                owners.add(owner)
                break
    return owners


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _is_embedding(model: nn.Module, path: str) -> bool:
    return any(isinstance(each, nn.Embedding) for each in model.get_submodule(path).modules())


def keep_placements(parameter: DTensor) -> None:
    """`fully_shard` would see to this. Left alone, a gradient may be a partial sum, or not be split at all."""
    placements, is_frozen = parameter.placements, not parameter.requires_grad
    if parameter.is_floating_point():
        parameter.requires_grad_(True).register_hook(
            lambda gradient: gradient if gradient.placements == placements else gradient.redistribute(None, placements)
        )
        parameter.requires_grad_(not is_frozen)
