"""Models under torch's `fully_shard`, over the data axes of the mesh."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.adoption import MARK, check_adopted
from builtin_plugins.strategies.fsdp.boxes import Boxes
from builtin_plugins.strategies.fsdp.dtensors import UNSHARDED, like_plain_tensors
from builtin_plugins.strategies.fsdp.passes import Passes, Tree
from builtin_plugins.strategies.fsdp.plain import as_plain_model
from builtin_plugins.strategies.fsdp.regions import Region
from builtin_plugins.strategies.fsdp.splitting import Splitting, keep_placements
from builtin_plugins.strategies.fsdp.stand_ins import Slots, Use, Writes, explaining_backwards, ready_for_hooks


class Sharding:
    def __init__(self, strategy: core.Strategy) -> None:
        self._strategy, self._options, kind = strategy, strategy.options, strategy.device.type
        if not hasattr(getattr(torch, kind, None), "Stream"):
            raise core.CoreError(f"fsdp needs streams, and torch.{kind} has no Stream class. Use ddp.")
        self._mesh, self.boxes = _data_mesh(strategy), Boxes()
        mesh = strategy.mesh
        self._region = Region(mesh["tensor"], strategy) if mesh and mesh["tensor"].size() > 1 else None
        self._fills_unused = dist.get_world_size() > 1 and hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        self._passes = Passes(strategy, self._fills_unused)
        self._whole: set[nn.Parameter] = set()
        self._shards: dict[int, Tensor] = {}  # by their ids, the parameters that have stand-ins
        self._calls: dict[nn.Module, Callable[..., Any]] = {}
        self._inside: set[nn.Module] = set()  # the models that run a method with whole weights, or are unsharded
        self._undo = ExitStack()
        self._undo.enter_context(like_plain_tensors(self.boxes))
        self._undo.enter_context(explaining_backwards(self._shards, self._region is not None))

    def release(self) -> None:
        self._undo.close()
        compat.let_go_of_groups(self._mesh)
        self._whole, self._calls, self._shards = set(), {}, {}

    def begin(self, model: nn.Module, plan: Mapping[str, Any]) -> None:
        """Before the first block of a model."""
        check_adopted(model, self._strategy)
        self._model, self._tree = model, self._passes.new_tree(type(model).__name__.removeprefix("FSDP"))
        self._tree.may_keep = "reshard_after_forward" not in self._options and not isinstance(model, FSDPModule)
        mesh = self._strategy.mesh
        self._splitting = Splitting(model, plan, mesh["tensor"], self._region) if mesh and self._region else None

    def shard(self, block: nn.Module) -> None:
        if self._splitting:
            self._splitting.split_within(block)
        vars(block)[MARK] = True
        if self._mesh is None and not isinstance(block, FSDPModule):
            return
        slots = self._slots(block)
        earlier = [compat.gradient_hooks(getattr(module, name)) for module, name in slots]
        sharded: Any = block
        if isinstance(block, FSDPModule):
            earlier = [{} for _ in slots]
        else:
            options = {"reshard_after_forward": True, **self._options}
            options = {name: options[name] for name in ("reshard_after_forward", "mp_policy") if name in options}
            sharded = fully_shard(block, mesh=self._mesh, ignored_params=self._whole, **options)
        if dist.get_backend() != "nccl":  # few other back ends can average
            sharded.set_force_sum_reduction_for_comms(True)
        if self._fills_unused:
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        self._follow(block, slots, earlier)

    def _slots(self, block: nn.Module) -> Slots:
        """Where the parameters are that this block shards. Those that `fully_shard` refuses stay whole."""
        found = [
            (module, name, parameter)
            for module in block.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if id(parameter) not in self._shards and parameter not in self._whole
        ]
        if isinstance(block, FSDPModule):
            taken = set(map(id, compat.shards_of(block)))
            self._whole.update(parameter for _, _, parameter in found if id(parameter) not in taken)
        else:
            self._leave_out(found)
        for module, name, parameter in found:
            if isinstance(parameter, DTensor) and parameter in self._whole:
                raise core.CoreError(
                    f"{type(module).__name__}.{name} is split along the tensor axis, but cannot be sharded with its "
                    "block, so its gradient would not be averaged. Give it the dtype of the others, or leave it whole."
                )
        return [(module, name) for module, name, parameter in found if parameter not in self._whole]

    def _leave_out(self, found: list[tuple[nn.Module, str, nn.Parameter]]) -> None:
        sizes: Counter[torch.dtype] = Counter()
        for module, name, parameter in found:
            if nn.parameter.is_lazy(parameter):
                raise core.CoreError(f"{type(module).__name__}.{name} has no shape yet. Run a batch before prepare.")
            sizes[parameter.dtype] += parameter.numel() * (parameter.is_floating_point() and parameter.dim() > 0)
        for module, _, parameter in found:
            usual = parameter.dim() and parameter.is_floating_point() and parameter.dtype == sizes.most_common(1)[0][0]
            if not usual or not parameter.numel() or getattr(module, "sparse", False) is True:
                self._whole.add(parameter)
            elif not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()

    def _follow(self, block: nn.Module, slots: Slots, earlier_hooks: list[Mapping[int, Any]]) -> None:
        tree, passes, is_root = self._tree, self._passes, block is self._model
        place, has_blocks = len(tree.blocks), any(isinstance(each, FSDPModule) for each in list(block.modules())[1:])
        use = Use(slots, earlier_hooks, functools.partial(passes.on_stand_in, tree))
        writes = Writes(type(block).__name__.removeprefix("FSDP"), slots, self._strategy, self.boxes)
        tree.blocks.append(block)
        tree.uses.append(use)
        self._shards.update((id(each), each) for each in use.shards)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def reach(*_: Any) -> None:
            passes.reach(tree, place)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def enter(*_: Any) -> None:
            use.listen()
            if tree.hold is None:
                writes.before()

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def leave(module: nn.Module, inputs: Any, output: Any) -> Any:
            is_outermost = is_root and block not in self._inside
            if has_blocks or is_root:  # another rank may be at one more of the inner blocks
                passes.reach(tree, (-2 if is_outermost else -3) - 2 * place, is_last=is_outermost)
            writes.after()
            passes.follow(tree, place, output := ready_for_hooks(output))
            if is_outermost:
                passes.end_forward(tree)
                passes.keep(tree, output)
            return output

        block.register_forward_pre_hook(reach, prepend=True)
        block.register_forward_pre_hook(enter)
        compat.run_before_fsdp(block, block.register_forward_hook(leave))
        if is_root:
            self._gather_for_methods(block, tree, reach, enter, leave)

    def _gather_for_methods(self, model: Any, tree: Tree, reach: Any, enter: Any, leave: Any) -> None:
        def run(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            enter()
            with self._marked(model):
                result = method(*args, **kwargs)
            return leave(model, (), result)

        def call(*args: Any, **kwargs: Any) -> Any:
            reach()
            return gathered(*args, **kwargs)

        def after_call(*_: Any) -> None:
            if model in self._inside:  # a method that calls its own model needs the whole weights afterwards too
                model.unshard()
            else:  # the call may have raised
                self._passes.end_forward(tree)

        vars(model)["_core_run"] = run
        register_fsdp_forward_method(model, "_core_run")
        gathered, self._calls[model] = vars(model).pop("_core_run"), call
        model.register_forward_hook(after_call, always_call=True)

    @contextmanager
    def _marked(self, model: nn.Module) -> Iterator[None]:
        self._inside.add(model)
        try:
            yield
        finally:
            self._inside.discard(model)

    def shard_root(self, model: nn.Module) -> None:
        if type(model).forward is nn.Module.forward and isinstance(model, nn.ModuleList | nn.ModuleDict):
            raise core.CoreError(f"fsdp cannot shard a bare {type(model).__name__}. Prepare each of its members.")
        self.shard(model)
        for parameter in model.parameters():
            if isinstance(parameter, DTensor) and id(parameter) not in self._shards:
                keep_placements(parameter)
        del self._model, self._tree, self._splitting

    @contextmanager
    def suspended(self, model: nn.Module) -> Iterator[None]:
        with self._marked(model), as_plain_model(model):
            yield

    def with_whole_weights(self, model: nn.Module, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Gathering is a collective, so a method that takes no tensor, such as `count_parameters`, goes without."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if model in self._inside:
                return method(*args, **kwargs)
            if name in self._options.get("methods", ()) or any(map(_holds_tensor, (*args, *kwargs.values()))):
                run = functools.partial(self._calls[model], method) if model in self._calls else method
                with self._region.listening() if self._region else nullcontext():  # a cache may hold split tensors
                    return run(*args, **kwargs)
            try:
                return method(*args, **kwargs)
            except RuntimeError as error:
                if not any(words in str(error) for words in ("DTensor", "invalid python storage")):
                    raise
                raise core.CoreError(
                    f"{name} needs whole weights, and it ran on the shards, since it takes no tensor. {UNSHARDED} "
                    f"If it only computes with the model, give options={{'fsdp': {{'methods': [{name!r}]}}}}."
                ) from error

        return functools.wraps(method, updated=())(call)


def _data_mesh(strategy: core.Strategy) -> DeviceMesh | None:
    """The ranks that read different data. With a tensor axis alone there is nothing for `fully_shard` to do."""
    mesh, sizes = strategy.mesh, strategy.config.mesh
    if mesh is None or sizes is None:
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, strategy.device.type)
    if min(sizes["shard"], sizes["tensor"]) > 1 and not compat.keeps_strided_shards(mesh["shard", "tensor"]):
        raise core.CoreError(
            f"torch {torch.__version__} forgets where the parts of a tensor lie that is both sharded and split, so an "
            "optimizer's state would be saved wrongly. Install a newer torch, such as 2.13, or use replicate in place "
            "of shard."
        )
    if sizes["replicate"] > 1:
        return mesh["replicate", "shard"]
    return mesh["shard"] if sizes["shard"] > 1 or sizes["tensor"] == 1 else None


def _holds_tensor(value: Any) -> bool:
    leaves = compat.tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return any(isinstance(leaf, Tensor) or hasattr(leaf, "__dataclass_fields__") for leaf in leaves)
