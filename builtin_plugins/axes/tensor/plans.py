"""Check which layers a plan splits along the tensor axis."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

import core

Styles = dict[str, Any]  # by a module's full path

# Where attention modules keep the width of a head, or else the number of heads.
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "d_head", "dim_head")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")


def checked_plan(
    axis: core.Axis, model: nn.Module, matched: Mapping[str, Any], is_given: bool, optional: Collection[str]
) -> Styles:
    is_split = any(hasattr(each, "device_mesh") for each in model.parameters())
    styles = {} if is_split and not is_given else _layers_in(model, matched, is_given, optional, axis)
    notices = list(_untie(model, styles))
    _check_sizes(model, styles, axis.size)
    name = type(model).__name__
    if not styles and not is_split and not is_given:
        notices.append(
            f"{name} has no plan for the mesh's tensor axis, so {axis.size} devices repeat the same work. Give prepare "
            "a plan={'path': 'column', ...} for its nn.Linear layers, or plan='whole' if that is meant; or use the "
            "shard axis, which needs no plan."
        )
    sizes = axis.strategy.config.mesh or {}
    is_sharded = sizes["shard"] > 1 or any(each.size > 1 and each.shards_weights for each in axis.strategy.mesh_axes)
    if not is_sharded and (share := _share_of_experts(model, styles)) > 0.5:
        notices.append(
            f"{share:.0%} of {name} is in its experts, which the tensor axis does not split, so each rank holds all of "
            f"them. Use the expert axis: mesh expert={axis.size} in place of tensor={axis.size}, or beside it."
        )
    for notice in notices:
        axis.warn(notice)
    return styles


def _layers_in(
    model: nn.Module, matched: Mapping[str, Any], is_given: bool, optional: Collection[str], axis: core.Axis
) -> Styles:
    styles: Styles = {}
    unsplit: list[str] = []
    paths = {module: path for path, module in model.named_modules()}
    for path, style in matched.items():
        layer = _layer(module := model.get_submodule(path))
        if not isinstance(style, str):
            styles[path] = style
        elif getattr(module, "lora_variant", None):
            unsplit.append(path)
        elif _can_split(layer):
            if path not in optional or _width(layer, style) % axis.size == 0:
                styles[paths[layer]] = style
        elif is_given:
            raise core.CoreError(
                f"The plan splits {path or 'the model itself'}, which is a {type(module).__name__}. {style!r} is "
                "for an nn.Linear or an nn.Embedding whose weight is a plain parameter: not computed, as by a "
                "weight norm, and without sparse, max_norm or scale_grad_by_freq. Leave this one out of the plan."
            )
    if unsplit:
        axis.warn(
            f"{len(unsplit)} layer(s), such as {unsplit[0]}, stay whole on the tensor axis, since their adapters read "
            "the whole weight, as DoRA's do. Use plain LoRA, or the shard axis."
        )
    return styles


def _share_of_experts(model: nn.Module, styles: Styles) -> float:
    """Count the weights that are not split, and that their paths call experts."""
    sizes = {path: each.numel() for path, each in model.named_parameters() if not nn.parameter.is_lazy(each)}
    experts = (size for path, size in sizes.items() if "expert" in path and path.rpartition(".")[0] not in styles)
    return sum(experts) / max(sum(sizes.values()), 1)


def _layer(module: nn.Module) -> nn.Module:
    """Find the layer inside an adapter such as LoRA."""
    inner = dict(module.named_children()).get("base_layer")
    return module if inner is None else _layer(inner)


def _can_split(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding) and (layer.sparse or layer.scale_grad_by_freq or layer.max_norm is not None):
        return False
    return isinstance(layer, nn.Linear | nn.Embedding) and type(layer.weight) is nn.Parameter


def split_dim(layer: nn.Module, style: str) -> int:
    """Of its weight. A `Linear` holds its matrix transposed."""
    return int((style == "column") == isinstance(layer, nn.Embedding))


def _width(layer: nn.Module, style: str) -> int:
    return layer.get_parameter("weight").shape[split_dim(layer, style)]


def _untie(model: nn.Module, styles: Styles) -> Iterator[str]:
    """Tied weights are split alike or not at all. Yields a notice for each that this keeps whole."""
    users: dict[int, dict[str, int | None]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_split = isinstance(style := styles.get(path), str)
            dim = split_dim(module, str(style)) if is_split and name == "weight" else -1 if is_split else None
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
        raise core.CoreError(
            f"The mesh's tensor={size} does not divide the {what}. With this plan, {type(model).__name__} fits these "
            f"sizes of the tensor axis: {fitting}. Choose one, or leave that layer out of the plan."
        )


def _heads(parent: nn.Module, width: int) -> int | None:
    numbers = {name: value for name, value in vars(parent).items() if type(value) is int and value > 0}
    counts = [width // numbers[name] for name in _HEAD_WIDTHS if name in numbers and width % numbers[name] == 0]
    counts += [numbers[name] for name in _HEAD_COUNTS if name in numbers and width % numbers[name] == 0]
    return counts[0] if counts else None
