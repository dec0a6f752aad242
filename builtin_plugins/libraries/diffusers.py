"""The blocks and folders of diffusers' models."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.libraries import compat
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


class Diffusion(core.Description):
    weights_name, saving_methods = "diffusion_pytorch_model", SAVING_METHODS

    def __init__(self, model: Any) -> None:
        self._model = in_own_class(model)

    def blocks(self) -> Sequence[Module]:
        return unsplittable_modules(self._model)

    def files(self) -> Mapping[str, str | None]:
        return {"config.json": self._model.to_json_string()}

    def to_folder(self, weights: dict[str, Tensor]) -> Mapping[str, Tensor]:
        check_plain(self._model)
        return weights

    def from_folder(self, stored: Sequence[str], keys: Collection[str]) -> Iterator[core.Conversion]:
        yield renaming(compat.current_keys(self._model, stored))


@core.hookimpl(trylast=True)
def describe_model(model: Module) -> core.Description | None:
    return Diffusion(model) if is_instance(model, "diffusers.models.modeling_utils", "ModelMixin") else None
