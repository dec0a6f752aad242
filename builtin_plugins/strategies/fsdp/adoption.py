"""A model that the user has sharded or parallelized is taken as it is, if its meshes agree with the run's."""

from __future__ import annotations

from typing import NoReturn

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.tensors import UNSHARDED

MARK = "_core_sharded"  # on the modules that a runtime has sharded


class Uncopyable:
    """The mark of a module that axes have split. A copy of that would run the original's layers."""

    def __reduce__(self) -> NoReturn:
        raise core.CoreError(f"A split model cannot be copied or pickled. {UNSHARDED}")


def check_adopted(model: nn.Module, strategy: core.Strategy) -> None:
    """Raise if a model is sharded or split in a way that this run cannot take over."""
    name, rank, data = type(model).__name__, strategy.environment.global_rank, strategy.layout().data
    if any(MARK in vars(module) for module in model.modules()):
        raise core.CoreError(f"{name} is sharded already. Build it anew, and load its weights.")
    tensor_group = {other for other, part in enumerate(data) if part == data[rank]}
    cure = "Give the Runtime a mesh= with the same sizes, and shard on rt.mesh."
    blocks = [each for each in model.modules() if isinstance(each, FSDPModule)]
    for ranks in (mesh.mesh.flatten().tolist() for block in blocks for mesh in compat.data_meshes_of(block)):
        if sorted(data[each] for each in ranks) != sorted(set(data)):
            raise core.CoreError(
                f"{name} is sharded over the ranks {ranks}, which are not those that read different data in this "
                f"run, so its gradients would be averaged wrongly. {cure}"
            )
    shards = {id(shard) for block in blocks for shard in compat.shards_of(block)}
    for path, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and id(parameter) not in shards:
            ranks = parameter.device_mesh.mesh.flatten().tolist()
            is_ours = strategy.mesh is not None and compat.root_of(parameter.device_mesh) is strategy.mesh
            if set(ranks) != tensor_group or not (is_ours or len(set(data)) == 1):
                raise core.CoreError(
                    f"{name}.{path} is split over the ranks {ranks}, on a mesh that is not the tensor axis of this "
                    f"run. {cure}"
                )
