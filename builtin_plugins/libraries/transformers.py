"""The plans, blocks and folders of transformers' models."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.libraries import compat
from builtin_plugins.libraries.balancing import Balancing, has_balancing_loss
from builtin_plugins.libraries.models import (
    SAVING_METHODS,
    check_plain,
    in_own_class,
    is_instance,
    renaming,
    unsplittable_modules,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

# The styles of a model's own plan. A layer with any other stays whole, which changes no result.
_STYLES = dict.fromkeys(("colwise", "colwise_rep", "colwise_gather_output", "embedding_colwise"), "column")
_STYLES |= dict.fromkeys(("rowwise", "rowwise_rep", "rowwise_split_input", "embedding_rowwise"), "row")
_EXPERTS = ("ep_dispatch_experts", "moe_tp_experts")


class Pretrained(core.Description):
    saving_methods = SAVING_METHODS

    def __init__(self, model: Any) -> None:
        self._model, self._plan = in_own_class(model), compat.tensor_plan(model)
        self._converts = find_spec("transformers.core_model_loading") is not None  # from version 5 on
        self.mixes_samples, self._balancing = has_balancing_loss(model), Balancing(model)

    def call(
        self, forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], add_up: Callable[[Tensor], Tensor]
    ) -> Any:
        return self._balancing.call(forward, args, kwargs, add_up)

    def plan(self) -> Mapping[str, tuple[str, ...]]:
        plan: dict[str, tuple[str, ...]]
        plan = {path: (_STYLES[style],) for path, style in self._plan.items() if style in _STYLES}
        plan |= {path: ("experts",) for path, style in compat.expert_plan(self._model).items() if style in _EXPERTS}
        # The first block serves where the embedding is not called, or its output is joined with that of images.
        first = self.blocks()[:1]
        with contextlib.suppress(NotImplementedError, AttributeError):
            first = [self._model.get_input_embeddings(), *first]
        for path in (path for path, module in self._model.named_modules() if module in first):
            plan[path] = (*plan.get(path, ()), "sequence")
        return plan

    def optional_splits(self) -> Collection[str]:
        """List the layers that have no partner. A vocabulary often has an odd size, which is no reason to refuse."""
        return [path for path, style in self._plan.items() if style not in ("colwise", "rowwise") or "." not in path]

    def blocks(self) -> Sequence[Module]:
        return unsplittable_modules(self._model)

    def files(self) -> Mapping[str, str | None]:
        model, config = self._model, copy.deepcopy(self._model.config)
        config.dtype, config.architectures = str(model.dtype).removeprefix("torch."), [type(model).__name__]
        generation = model.generation_config.to_json_string() if model.can_generate() else None
        return {"config.json": config.to_json_string(), "generation_config.json": generation}

    def to_folder(self, weights: dict[str, Tensor]) -> Mapping[str, Tensor]:
        check_plain(model := self._model)
        tied = getattr(model, "all_tied_weights_keys", {})
        left_out = {key for key, source in tied.items() if weights.get(key) is weights.get(source)}
        left_out |= compat.unsaved_keys(model)
        kept = {key: each for key, each in weights.items() if key not in left_out}
        if not self._converts:
            return kept
        from transformers.core_model_loading import revert_weight_conversion

        from builtin_plugins.libraries.views import WithoutCopies

        with WithoutCopies():
            reverted: dict[str, Tensor] = revert_weight_conversion(model, kept)
        # transformers also opens a folder with the model's own keys, which serves where a conversion has to compute.
        memories = {each.untyped_storage() for each in kept.values()}
        return reverted if all(each.untyped_storage() in memories for each in reverted.values()) else kept

    def from_folder(self, stored: Sequence[str], keys: Collection[str]) -> Iterator[core.Conversion]:
        if not self._converts:
            return
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        model, known = self._model, dict.fromkeys(keys, True)
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        names: dict[str, str] = {}
        merged: dict[str, dict[str, str]] = {}  # by a weight's key: its sources, each with the pattern that it fits
        for key in sorted(stored, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if new in known and pattern is not None:
                merged.setdefault(new, {})[key] = pattern
            elif new in known:
                names[key] = new
            elif key not in known and self._is_needless(new, keys):
                yield core.Conversion((key,), lambda tensors: {})
        yield renaming(names)
        for new, patterns in merged.items():
            converter = by_pattern[next(iter(patterns.values()))]
            yield core.Conversion(tuple(patterns), partial(self._merge, converter, new, patterns))

    def _is_needless(self, key: str, keys: Collection[str]) -> bool:
        """Tell whether the model ignores a stored key, or now computes that buffer itself, as with `position_ids`."""
        computed = (name.rpartition(".")[2] for name, _ in self._model.named_buffers() if name not in keys)
        patterns = compat.ignored_patterns(self._model)
        return any(re.search(each, key) for each in patterns) or key.rpartition(".")[2] in computed

    def _merge(self, converter: Any, new: str, patterns: Mapping[str, str], tensors: dict[str, Tensor]) -> Any:
        converter = copy.deepcopy(converter)
        for key, pattern in patterns.items():
            converter.add_tensor(new, key, pattern, tensors.pop(key))
        made = converter.convert(new, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def optional_keys(self, keys: Collection[str]) -> Collection[str]:
        return compat.unsaved_keys(self._model)


@core.hookimpl(trylast=True)
def describe_model(model: Module) -> core.Description | None:
    return Pretrained(model) if is_instance(model, "transformers.modeling_utils", "PreTrainedModel") else None
