"""From `prepare(plan=)`, or a model's own plan, to the layers that a strategy splits along the tensor axis."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from core._contracts.description import Description
from core._contracts.errors import CoreError, log, nearest, suggest, warn
from core._distributed.communicator import Communicator
from core._utils import compat

Plan = Mapping[str, Any] | Literal["whole"] | None
Styles = dict[str, Any]  # by a module's full path

_STYLES = ("column", "row", "whole")
# The names under which `checkpoint_wrapper` and `torch.compile` keep the module that they wrap.
_WRAPPED = (compat.CHECKPOINTED_MODULE, compat.COMPILED_MODULE)
# Where attention modules keep the width of a head, or else the number of heads.
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")


def resolve_plans(plan: Any, models: Sequence[nn.Module], comm: Communicator) -> dict[nn.Module, Styles | None]:
    """What `Strategy.use_plan` gets for each model. Nothing is changed, so a refusal leaves the models as they were."""
    if isinstance(plan, str) and plan.strip().lower() == "whole":
        return dict.fromkeys(models)
    given = None if plan is None else _parsed(plan)
    size = comm.strategy.config.mesh["tensor"] if comm.strategy.config.mesh else 1
    if size == 1 or not models:
        return {model: {} for model in models}
    _check_matches(given or {}, models)
    plans: dict[nn.Module, Styles | None] = {}
    for model in models:
        is_split = any(hasattr(each, "device_mesh") for each in model.parameters())
        styles = _matched(model, given) if given is not None else {} if is_split else _own_plan(model, size, comm)
        notices = list(_untie(model, styles))
        _check_sizes(model, styles, size)
        if not styles and not is_split and given is None:
            notices.append(
                f"{type(model).__name__} has no plan for the mesh's tensor axis, so {size} devices repeat the same "
                "work. Give prepare a plan={'path': 'column', ...} for its nn.Linear layers, or plan='whole' if that "
                "is meant; or use the shard axis, which needs no plan."
            )
        for notice in notices if comm.is_global_zero else ():
            warn(notice)
        log("%d layers of %s are split along the tensor axis", len(styles), type(model).__name__)
        plans[model] = styles
    return plans


def _parsed(plan: Any) -> dict[str, Any]:
    if not isinstance(plan, Mapping) or not all(isinstance(path, str) for path in plan):
        raise CoreError(
            f"plan={reprlib.repr(plan)} is not valid. Give 'whole', or a map such as "
            "{'layers.*.up': 'column', 'layers.*.down': 'row'}."
        )
    parsed = {path.strip(): each.strip().lower() if isinstance(each, str) else each for path, each in plan.items()}
    for path, style in parsed.items():
        if isinstance(style, str) and style not in _STYLES:
            cure = suggest(next((each for each in _STYLES if each[:3] in style), style), _STYLES)
            raise CoreError(f"The plan's style {style!r} for {path!r} is not valid. {cure}")
    return parsed


def _fits(path: str, pattern: str) -> bool:
    """Match a path, with or without the parts that wrappers add. A `*` stays within one part."""
    parts, patterns = ([part for part in each.split(".") if part not in _WRAPPED] for each in (path, pattern))
    return bool(path or not pattern) and len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def _check_matches(plan: Mapping[str, Any], models: Sequence[nn.Module]) -> None:
    paths = [path for model in models for path, _ in model.named_modules(remove_duplicate=False)]
    for pattern in plan:
        if not any(_fits(path, pattern) for path in paths):
            general = dict.fromkeys(".".join("*" if p.isdigit() else p for p in path.split(".")) for path in paths)
            match = next((each for each in general if each.endswith(f".{pattern}")), None) or nearest(pattern, general)
            raise CoreError(
                f"The plan's path {pattern!r} matches no module of {' or '.join(type(m).__name__ for m in models)}. "
                + (f"Did you mean {match!r}?" if match else "Take the paths from model.named_modules().")
            )


def _matched(model: nn.Module, plan: Mapping[str, Any]) -> Styles:
    """A later entry beats an earlier one, and `whole` covers all that is inside its module."""
    styles: Styles = {}
    paths = {module: path for path, module in model.named_modules()}
    for pattern, style in plan.items():
        for path, module in model.named_modules(remove_duplicate=False):
            if not _fits(path, pattern):
                continue
            if style == "whole":
                styles = {key: each for key, each in styles.items() if key not in map(paths.get, module.modules())}
            elif not isinstance(style, str):
                # A wrapper and the module inside it match the same path, and only one of them may be split.
                styles |= {} if any(name in _WRAPPED for name, _ in module.named_children()) else {paths[module]: style}
            elif _can_split(layer := _layer(module)):
                styles[paths[layer]] = style
            else:
                raise CoreError(
                    f"The plan splits {path or 'the model itself'}, which is a {type(module).__name__}. {style!r} is "
                    "for an nn.Linear or an nn.Embedding whose weight is a plain parameter: not computed, as by a "
                    "weight norm, and without sparse, max_norm or scale_grad_by_freq. Leave this one out of the plan."
                )
    return styles


def _own_plan(model: nn.Module, size: int, comm: Communicator) -> Styles:
    """Join the plans that libraries give for the model and its submodules."""
    styles: Styles = {}
    paths = {module: path for path, module in model.named_modules()}
    for owner in paths:
        description = comm.strategy.describe_model(owner) or Description()
        optional = description.optional_splits()
        for pattern, style in _parsed(description.plan()).items():
            layers = (_layer(module) for path, module in owner.named_modules() if _fits(path, pattern))
            for layer in filter(_can_split, layers):
                if pattern not in optional or _width(layer, style) % size == 0:
                    styles[paths[layer]] = style
    return styles


def _layer(module: nn.Module) -> nn.Module:
    """Find the layer inside a wrapper, or inside an adapter such as LoRA."""
    inner = [child for name, child in module.named_children() if name in (*_WRAPPED, "base_layer")]
    return _layer(inner[0]) if inner else module


def _can_split(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.scale_grad_by_freq or layer.max_norm is not None):
        return False
    return isinstance(layer, nn.Linear | nn.Embedding) and type(layer.weight) is nn.Parameter


def _split_dim(layer: nn.Module, style: str) -> int:
    """Of its weight. A `Linear` holds its matrix transposed."""
    return int((style == "column") == isinstance(layer, nn.Embedding))


def _width(layer: nn.Module, style: str) -> int:
    return layer.get_parameter("weight").shape[_split_dim(layer, style)]


def _untie(model: nn.Module, styles: Styles) -> Iterator[str]:
    """Tied weights are split alike or not at all. Yields a notice for each that this keeps whole."""
    users: dict[int, dict[str, int | None]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_split = isinstance(style := styles.get(path), str)
            dim = _split_dim(module, str(style)) if is_split and name == "weight" else -1 if is_split else None
            users.setdefault(id(parameter), {})[path] = dim
    for dims in users.values():
        if len(set(dims.values())) > 1 and (split := [path for path in dims if isinstance(styles.get(path), str)]):
            for path in split:
                del styles[path]
            yield (
                f"{' and '.join(dims)} share a weight, which the plan does not split alike, so it stays whole. A "
                "'row' embedding goes with a 'column' output layer, whose bias has to be its own."
            )
            yield from _untie(model, styles)  # those layers may share other weights
            return


def _check_sizes(model: nn.Module, styles: Styles, size: int) -> None:
    sizes: dict[str, int] = {}
    for path, style in styles.items():
        if isinstance(style, str):
            layer = model.get_submodule(path)
            width, parent = _width(layer, style), path.removesuffix(".base_layer").rpartition(".")[0]
            if heads := _heads(model.get_submodule(parent), width):
                sizes[f"{heads} head(s) of {path}"] = heads
            sizes[f"{width} {style}s of {path}"] = width
    if what := next((what for what, count in sizes.items() if count % size), None):
        common = math.gcd(*sizes.values())
        fitting = ", ".join(str(each) for each in range(1, min(common, 64) + 1) if common % each == 0)
        raise CoreError(
            f"The mesh's tensor={size} does not divide the {what}. With this plan, {type(model).__name__} fits these "
            f"sizes of the tensor axis: {fitting}. Choose one, or leave that layer out of the plan."
        )


def _heads(parent: nn.Module, width: int) -> int | None:
    numbers = {name: value for name, value in vars(parent).items() if type(value) is int and value > 0}
    counts = [width // numbers[name] for name in _HEAD_WIDTHS if name in numbers and width % numbers[name] == 0]
    counts += [numbers[name] for name in _HEAD_COUNTS if name in numbers and width % numbers[name] == 0]
    return counts[0] if counts else None
