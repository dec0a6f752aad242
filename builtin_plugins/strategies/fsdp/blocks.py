"""Which submodules `fsdp` gathers one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

import core


def choose_blocks(model: nn.Module, wanted: Any, usual: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """Follow the user's own sharding or option, or else take the `usual` blocks."""
    if adopted := [each for each in model.modules() if isinstance(each, FSDPModule)]:
        return [each for each in adopted if each is not model]
    uses = _uses(model)
    if wanted is None:
        return usual
    rules = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
    chosen = {
        name: each for name, each in model.named_modules() if name and any(_fits(rule, name, each) for rule in rules)
    }
    if rules and not chosen and usual:
        raise core.CoreError(
            f"The fsdp option blocks={wanted!r} fits nothing in {type(model).__name__}. "
            f"Did you mean {type(usual[0]).__name__!r}? With several models, name the blocks of each."
        )
    for name, block in chosen.items():
        if not is_called(block):
            raise core.CoreError(
                f"{name} cannot be a block of fsdp, as it has no forward. Choose its members: {name}.*"
            )
        if not _stands_alone(block, uses):
            raise core.CoreError(
                f"{name} cannot be a block of fsdp, because it shares a weight with another part of the model. "
                "Leave it out, or choose a module that holds both."
            )
    return list(chosen.values())


def _fits(rule: Any, path: str, module: nn.Module) -> bool:
    if isinstance(rule, type):
        return isinstance(module, rule)
    if isinstance(rule, str):  # a `*` stays within one part of the path
        return type(module).__name__ == rule or (path.count(".") == rule.count(".") and fnmatchcase(path, rule))
    if callable(rule) and not isinstance(rule, nn.Module):
        return bool(rule(module))
    raise core.CoreError(
        f"The fsdp option blocks cannot hold {rule!r}. Give classes, their names, paths such as 'layers.*', or a "
        "function from a module to a bool."
    )


def is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _stands_alone(block: nn.Module, uses: Counter[int]) -> bool:
    return all(uses[key] == count for key, count in _uses(block).items())
