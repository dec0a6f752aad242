"""From `prepare(plan=)`, or a model's own plan, to the modules that each axis of the mesh changes."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from core._contracts.axis import Axis
from core._contracts.description import Description
from core._contracts.errors import CoreError, log, nearest, suggest
from core._contracts.strategy import Strategy
from core._utils import compat

Plan = Mapping[str, Any] | Literal["whole"] | None
Styles = dict[str, Any]  # by a module's full path
Entries = list[tuple[str, Any]]  # patterns of paths, each with one style

# The names under which `checkpoint_wrapper` and `torch.compile` keep the module that they wrap.
_WRAPPED = (compat.CHECKPOINTED_MODULE, compat.COMPILED_MODULE)


def resolve_plans(plan: Any, models: Sequence[nn.Module], strategy: Strategy) -> dict[nn.Module, Styles | None]:
    """Return what `Strategy.use_plan` gets for each model. A refusal leaves the models as they were."""
    if isinstance(plan, str) and plan.strip().lower() == "whole":
        return dict.fromkeys(models)
    given = None if plan is None else _parsed(plan, strategy.mesh_axes)
    axes = [axis for axis in strategy.mesh_axes if axis.size > 1]
    if not axes or not models:
        return {model: {} for model in models}
    used = [(path, style) for path, style in given or () if style == "whole" or any(each.takes(style) for each in axes)]
    _check_matches([path for path, _ in used], models)
    return {model: _plan_for(model, given, axes, strategy) for model in models}


def _plan_for(model: nn.Module, given: Entries | None, axes: Sequence[Axis], strategy: Strategy) -> Styles:
    """Ask each axis. Where the user's plan has styles only for other axes, the model's own serves this one."""
    owners = ((module, strategy.describe_model(module)) for module in model.modules())
    described = [(module, description) for module, description in owners if description]
    paths, joined = {module: path for path, module in model.named_modules()}, dict[str, list[Any]]()
    for axis in axes:
        entries = [(model, *entry) for entry in given or () if entry[1] == "whole" or axis.takes(entry[1])]
        is_given = given is not None and (
            any(style != "whole" for _, _, style in entries) or all(style == "whole" for _, style in given)
        )
        entries = entries if is_given else [*_own_entries(described, axis), *entries]
        styles: Styles = {}
        for owner, pattern, style in entries:  # a later entry beats an earlier one
            for module in _matching(owner, pattern):
                for inner in module.modules() if style == "whole" else ():
                    styles.pop(paths[inner], None)
                styles |= {} if style == "whole" else {paths[module]: style}
        optional = {
            paths[module]
            for owner, description in ([] if is_given else described)
            for pattern in description.optional_splits()
            for module in _matching(owner, pattern)
        }
        styles = dict(axis.plan(model, styles, is_given, optional))
        log("%d modules of %s are split along the %s axis", len(styles), type(model).__name__, axis.name)
        for path, style in styles.items():
            joined[path] = [*(each for each in joined.get(path, ()) if each != style), style]
    return {path: styles[0] if len(styles) == 1 else tuple(styles) for path, styles in joined.items()}


def _own_entries(described: Sequence[tuple[nn.Module, Description]], axis: Axis) -> list[tuple[nn.Module, str, Any]]:
    return [(owner, *entry) for owner, each in described for entry in _entries(each.plan()) if axis.takes(entry[1])]


def _entries(plan: Mapping[str, Any]) -> Entries:
    return [
        (path.strip(), style.strip().lower() if isinstance(style, str) else style)
        for path, styles in plan.items()
        for style in (styles if isinstance(styles, tuple | list) else [styles])
    ]


def _parsed(plan: Any, axes: Sequence[Axis]) -> Entries:
    if not isinstance(plan, Mapping) or not all(isinstance(path, str) for path in plan):
        raise CoreError(
            f"plan={reprlib.repr(plan)} is not valid. Give 'whole', or a map such as "
            "{'layers.*.up': 'column', 'layers.*.down': 'row'}."
        )
    known = [*(style for axis in axes for style in axis.styles if isinstance(style, str)), "whole"]
    for path, style in (entries := _entries(plan)):
        if isinstance(style, str) and style not in known:
            cure = suggest(next((each for each in known if each[:3] in style), style), known)
            raise CoreError(f"The plan's style {style!r} for {path!r} is not valid. {cure}")
    return entries


def _fits(path: str, pattern: str) -> bool:
    """Match a path, with or without the parts that wrappers add. A `*` stays within one part."""
    parts, patterns = ([part for part in each.split(".") if part not in _WRAPPED] for each in (path, pattern))
    return bool(path or not pattern) and len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def _matching(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    """Yield the modules that a pattern names. Of a wrapper, that is the module inside it."""
    for path, module in model.named_modules(remove_duplicate=False):
        if _fits(path, pattern) and not any(name in _WRAPPED for name, _ in module.named_children()):
            yield module


def _check_matches(patterns: Sequence[str], models: Sequence[nn.Module]) -> None:
    paths = [path for model in models for path, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not any(_fits(path, pattern) for path in paths):
            general = dict.fromkeys(".".join("*" if p.isdigit() else p for p in path.split(".")) for path in paths)
            match = next((each for each in general if each.endswith(f".{pattern}")), None) or nearest(pattern, general)
            raise CoreError(
                f"The plan's path {pattern!r} matches no module of {' or '.join(type(m).__name__ for m in models)}. "
                + (f"Did you mean {match!r}?" if match else "Take the paths from model.named_modules().")
            )
