"""The folders of peft's models, which hold an adapter without its base model."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.libraries.models import BY_THE_LIBRARY, SAVING_METHODS, in_own_class, is_instance, renaming

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_CONFIG = "adapter_config.json"
# The settings that change what an adapter's weights compute, but neither their keys nor their shapes.
_UNSEEN_IN_SHAPES = re.compile("alpha|scaling|rslora|prng_key|random_seed")


class Adapted(core.Description):
    """Describes the active adapter."""

    weights_name, saving_methods = "adapter_model", SAVING_METHODS

    def __init__(self, model: Any) -> None:
        self._model = model

    def files(self) -> Mapping[str, str | None]:
        config, base = copy.deepcopy(self._model.active_peft_config), in_own_class(self._model.get_base_model())
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
        home = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else home)
            return {path.name: path.read_text("utf-8") for path in Path(folder).iterdir()}

    def to_folder(self, weights: dict[str, Tensor]) -> Mapping[str, Tensor]:
        if self._model.active_peft_config.is_prompt_learning or len(self._model.peft_config) > 1:
            raise core.CoreError(f"It has several adapters, or one that learns a prompt. {BY_THE_LIBRARY}")
        tensors = self._adapter(weights, self._has_new_vocabulary())
        written = set(map(id, tensors.values()))
        for key, weight in weights.items():
            if weight.requires_grad and id(weight) not in written:
                raise core.CoreError(
                    f"Its {key} is trained, and an adapter's folder has no place for that. Save the model that "
                    "merge_and_unload() returns, or train that layer through modules_to_save."
                )
            if key.endswith(".running_mean") and id(weight) not in written and ".original_module." not in key:
                raise core.CoreError(
                    f"Training changes its {key}, and an adapter's folder has no place for that. List the batch norms "
                    f"in modules_to_save. Or have they stayed in eval()? {BY_THE_LIBRARY}"
                )
        return tensors

    def _adapter(self, weights: dict[str, Tensor], with_embeddings: bool) -> dict[str, Tensor]:
        import peft

        from builtin_plugins.libraries.views import WithoutCopies

        with WithoutCopies():
            found = peft.get_peft_model_state_dict(
                self._model, weights, self._model.active_adapter, save_embedding_layers=with_embeddings
            )
        return dict(found)

    def _has_new_vocabulary(self) -> bool:
        """Compare the size with that of the base model on disk. Left to decide this itself, peft would ask the hub."""
        config: Any = getattr(self._model.get_base_model(), "config", None)
        with contextlib.suppress(Exception):
            name = self._model.active_peft_config.base_model_name_or_path
            stored = name and type(config).from_pretrained(name, local_files_only=True)
            return bool(stored and stored.get_text_config().vocab_size != config.get_text_config().vocab_size)
        return False

    def _names(self, keys: Collection[str], with_embeddings: bool) -> dict[str, str]:
        """Map the keys of a folder to the model's, by letting peft write a stand-in for each."""
        import torch

        if self._model.active_peft_config.is_prompt_learning:
            return {}
        stand_ins = {key: torch.empty(0, device="meta") for key in keys}
        owners = {id(each): key for key, each in stand_ins.items()}
        written = self._adapter(dict(stand_ins), with_embeddings)
        return {key: owners[id(each)] for key, each in written.items() if id(each) in owners}

    def from_folder(self, stored: Sequence[str], keys: Collection[str]) -> Iterator[core.Conversion]:
        if self._model.active_peft_config.is_prompt_learning and not set(stored) <= set(keys):
            raise core.CoreError("Open an adapter that learns a prompt with PeftModel.from_pretrained, before prepare.")
        names = self._names(keys, with_embeddings=False)
        if not set(stored) <= names.keys() | keys and hasattr(self._model, "get_input_embeddings"):
            names = self._names(keys, with_embeddings=True)
        yield renaming({key: names[key] for key in stored if key in names})

    def optional_keys(self, keys: Collection[str]) -> Collection[str]:
        own = self._names(keys, with_embeddings=False).values()
        return set(keys) - set(own) if own else ()

    def misfit(self, read: Callable[[str], str | None]) -> str | None:
        ours, theirs = json.loads(self.files()[_CONFIG] or "{}"), json.loads(read(_CONFIG) or "{}")
        for name in filter(_UNSEEN_IN_SHAPES.search, sorted(ours.keys() & theirs.keys())):
            if (ours[name] or None) != (theirs[name] or None):
                return f"Its {_CONFIG} has {name}={theirs[name]!r}, and the model {ours[name]!r}."
        return None

    def new_weights(self, keys: Collection[str]) -> Collection[str]:
        """List the embeddings if they have been resized. Their new rows are frozen, and in no base model."""
        return list(self._names(keys, with_embeddings=True).values()) if self._has_new_vocabulary() else ()


@core.hookimpl(trylast=True)
def describe_model(model: Module) -> core.Description | None:
    return Adapted(model) if is_instance(model, "peft.peft_model", "PeftModel") else None
