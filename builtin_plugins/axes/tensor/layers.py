"""Split layers along the tensor axis. Their weights become DTensors, and what lies between them is a `Split`."""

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
from builtin_plugins.axes.tensor.plans import split_dim
from builtin_plugins.splits import SplittingAxis, dispatch  # noqa: F401
from builtin_plugins.splits.cuts import Cut, refuse_double_backward, with_gradient
from builtin_plugins.splits.split import Split, conform, cuts_of, without, wrap


class Layers:
    """Carries out the plans of one runtime, module by module."""

    def __init__(self, axis: SplittingAxis) -> None:
        self._axis = axis
        self._plan: Mapping[str, Any] | None = None
        self._last_input: tuple[Tensor, tuple[int, bool], DTensor] | None = None

    def apply(self, model: nn.Module, plan: Mapping[str, Any], module: nn.Module) -> None:
        if plan is not self._plan:
            self._begin(model, plan)
        path = self._axis.paths[module]
        if isinstance(style := plan.get("" if module is model else path), str):
            self._split(module, style, path)
        elif style is not None:
            parallelize_module(module, self._axis.mesh, style, src_data_rank=None)
        is_ours = any(getattr(each, "device_mesh", None) == self._axis.mesh for each in module.parameters(False))
        if not isinstance(style, str) and (style is not None or is_ours):
            module.register_forward_pre_hook(self._before_styled, prepend=True)
        if style is not None or is_ours:  # a hook also keeps torch's encoder layers off their fused path
            module.register_forward_hook(_watch_backward)
        if path in self._owners.values() or (module is model and "" in self._owners.values()):
            self._axis.wrap_forward(module, self._run_owner)

    def _begin(self, model: nn.Module, plan: Mapping[str, Any]) -> None:
        for path, style in plan.items():
            if not isinstance(style, str | ParallelStyle):
                raise core.CoreError(
                    f"The plan's style for {path} is {style!r}. Give 'column', 'row', 'whole' or an instance of "
                    "torch's ParallelStyle."
                )
        self._plan, self._owners = plan, _owners(model, plan)
        self._vocabulary = _vocabulary_layer(model)
        split = set(map(model.get_submodule, plan))
        for module in model.modules():  # only the fast path of an encoder's layers takes nested tensors
            if isinstance(module, nn.TransformerEncoder) and not split.isdisjoint(module.modules()):
                module.use_nested_tensor = False

    def _split(self, layer: nn.Module, style: str, path: str) -> None:
        """Split a layer's weight, and the bias of a column layer."""
        dim = split_dim(layer, style)
        for name, parameter in list(layer.named_parameters(recurse=False)):
            placement = Shard(dim) if name == "weight" or style == "column" else Replicate()
            split = distribute_tensor(parameter.detach(), self._axis.mesh, [placement], src_data_rank=None)
            setattr(layer, name, nn.Parameter(split, parameter.requires_grad))
        run = functools.partial(self._run, layer, path, style == "row" and dim == 1, path in self._owners)
        is_vocabulary = style == "column" and path == self._vocabulary

        def call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # A loss is to run on the parts of the logits. Compiled code could not take those.
            are_logits = is_vocabulary and torch.is_grad_enabled() and not torch.compiler.is_compiling()
            return run(are_logits, forward, *args, *kwargs.values())

        self._axis.wrap_forward(layer, call)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(
        self,
        layer: Any,
        path: str,
        is_row: bool,
        has_partner: bool,
        are_logits: bool,
        forward: Any,
        first: Tensor,
        *rest: Any,
    ) -> Tensor:
        """Run a split layer on this rank's positions. Its output stays split if a row layer or a loss is to take it."""
        axis, is_embedding = self._axis, isinstance(layer, nn.Embedding)
        kept = [cut for cut in cuts_of(first) if cut.axis is not axis and (is_embedding or cut.dim < first.dim() - 1)]
        kept = [cut for cut in kept if 0 not in cut.lengths]
        is_shared = has_partner and axis.depth > 0  # the end of the module around it lets go of the input
        with axis.together():
            if is_row:
                part = conform(first, [*kept, self._cut_of_width(first, layer.weight.size(1), path)])
                given = DTensor.from_local(part, axis.mesh, [Shard(part.dim() - 1)], run_check=False)
            else:
                given = self._shared_input(first, kept) if is_shared else self._replicated(first, kept)
        if is_embedding:  # a word that no rank holds has to raise, as on one device
            torch.empty(len(layer.weight), device=first.device).index_select(0, given.to_local().flatten())
        output = forward(given, *rest)
        if has_partner or are_logits:
            part = output.redistribute(placements=[Shard(output.dim() - 1)]).to_local()
            kept.append(Cut.even(axis, output.dim() - 1, output.size(-1), (path, output.numel())))
        else:
            with axis.strategy.waiting():
                part = output.full_tensor()
        # What a DTensor hands out is a view, which the model could not write to.
        return wrap(with_gradient(part, Tensor.detach, lambda gradient: gradient), kept)

    def _cut_of_width(self, tensor: Tensor, width: int, path: str) -> Cut:
        if tensor.size(-1) != width:
            raise RuntimeError(f"{path} takes {width} features, and its input has the shape {tuple(tensor.shape)}.")
        return Cut.even(self._axis, tensor.dim() - 1, width)

    def _replicated(self, tensor: Tensor, kept: list[Cut]) -> DTensor:
        """Make a DTensor, whose backward adds up the ranks' parts of the gradient."""
        return DTensor.from_local(conform(tensor, kept), self._axis.mesh, [Replicate()], run_check=False)

    def _shared_input(self, tensor: Tensor, kept: list[Cut]) -> DTensor:
        """Convert an input once for query, key and value, which then add up its gradient in one exchange."""
        if tensor.is_inference():
            return self._replicated(tensor, kept)
        state = compat.version_of(tensor), torch.is_grad_enabled()
        if self._last_input is None or self._last_input[0] is not tensor or self._last_input[1] != state:
            self._last_input = tensor, state, self._replicated(tensor, kept)
        return self._last_input[2]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_owner(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a module that holds both layers, uncompiled, and gather what it returns."""
        with self._axis.together():
            try:
                result = forward(*args, **kwargs)
            finally:
                self._last_input = None
            if any(map(self._is_inner, compat.tree_leaves(result))):
                return compat.tree_map(lambda each: without(self._axis, each) if self._is_inner(each) else each, result)
        return result

    def _is_inner(self, value: Any) -> bool:
        return any(cut.axis is self._axis and cut.origin[0] != self._vocabulary for cut in cuts_of(value))

    def _before_styled(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        """Give a layer in one of torch's styles a DTensor in place of a `Split`."""
        if not any(isinstance(each, Split) for each in args):
            return None
        return tuple(self._replicated(each, []) if isinstance(each, Split) else each for each in args)


def _watch_backward(layer: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (node := getattr(output, "grad_fn", None)):
        node.register_prehook(refuse_double_backward)


def _vocabulary_layer(model: nn.Module) -> str | None:
    """Find a language model's output layer: the widest, if it is much wider than its input and feeds no other."""
    layers = [(path, each) for path, each in model.named_modules() if isinstance(each, nn.Linear)]
    if layers and any(isinstance(each, nn.Embedding) for each in model.modules()):
        path, last = max(layers, key=lambda each: each[1].out_features)
        if last.out_features > 3 * last.in_features and not any(
            each is not last and each.in_features == last.out_features for _, each in layers
        ):
            return str(path)
    return None


def _owners(model: nn.Module, plan: Mapping[str, Any]) -> dict[str, str]:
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
            is_called = type(model.get_submodule(path := _parent(path))).forward is not nn.Module.forward
            if is_called and any(not path or row.startswith(f"{path}.") for row in partners):
                owners[layer] = path
                break
    return owners


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
