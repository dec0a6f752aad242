"""The `fp8` precision: torchao's float8 matrix products in the linear layers, and bfloat16 autocast for the rest."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import TYPE_CHECKING

import core
from plugins_cuda.accelerator import Cuda

if TYPE_CHECKING:
    import torch

_CAPABILITY = (8, 9)
_TOO_OLD = "it needs a GPU of compute capability 8.9 or more, such as an L4 or an H100. Use 'bf16-mixed'"
_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")


def answer(config: core.Config, accelerator: core.Accelerator) -> core.Offer | core.Decline:
    if not isinstance(accelerator, Cuda):
        return core.Decline("fp8", "it is for the cuda accelerator. Use 'bf16-mixed'")
    if not any(card.capability >= _CAPABILITY for card in accelerator.cards):
        return core.Decline("fp8", _TOO_OLD)
    if not find_spec("torchao"):
        return core.Decline("fp8", "it needs torchao: pip install torchao")
    return core.Offer("fp8", 0, lambda: Fp8(config, accelerator), "float8 linear layers, by torchao")


class Fp8(core.Precision):
    """With `emulate`, torchao rounds as the card would, and multiplies in float32 on any device."""

    name = "fp8"
    autocast_dtype = "bfloat16"

    def __init__(self, config: core.Config, accelerator: core.Accelerator, emulate: bool = False) -> None:
        super().__init__(config, accelerator)
        options, self._emulate = config.options.get(self.name, {}), emulate
        self._recipe = str(options.get("recipe", _RECIPES[0])).strip().lower()
        self._skipped = [skip] if isinstance(skip := options.get("skip", ()), str) else list(skip)
        if self._recipe not in _RECIPES:
            raise core.CoreError(f"fp8 has no recipe {self._recipe!r}. Choose one of: {', '.join(_RECIPES)}.")

    def option_names(self) -> Collection[str]:
        return ("recipe", "skip")

    def check(self, device: torch.device) -> None:
        import torch

        if not self._emulate and torch.cuda.get_device_capability(device) < _CAPABILITY:
            raise core.CoreError(f"precision='fp8' cannot run on {device}: {_TOO_OLD}.")
        try:
            import torchao.float8  # noqa: F401
        except Exception as error:
            raise core.CoreError(
                f"precision='fp8' cannot import torchao ({error}). Install the torchao for torch {torch.__version__}."
            ) from error

    def convert_model(self, model: torch.nn.Module) -> None:
        import dataclasses

        from torch import nn
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        # The card multiplies tiles of 16, and a rank may hold only a part of a layer.
        tile = 16 * (self.config.mesh["tensor"] if self.config.mesh else 1)

        def fits(layer: nn.Module, path: str) -> bool:
            is_plain = type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter) and layer is not model
            is_skipped = any(fnmatchcase(path, pattern) for pattern in self._skipped)
            return is_plain and not is_skipped and not any(size % tile for size in layer.get_parameter("weight").shape)

        recipe = Float8LinearConfig.from_recipe_name(self._recipe)
        recipe = dataclasses.replace(recipe, emulate=self._emulate, pad_inner_dim=True)  # for any number of tokens
        modes = {path: layer.training for path, layer in model.named_modules()}
        convert_to_float8_training(model, module_filter_fn=fits, config=recipe)
        for path, layer in model.named_modules():
            layer.training = modes[path]
        if not any(type(layer).__module__.startswith("torchao.") for layer in model.modules()):
            warnings.warn(
                f"No layer of {type(model).__name__} runs in fp8, so it runs as under bf16-mixed. fp8 is for the "
                f"nn.Linear layers inside a model whose two sizes are multiples of {tile}.",
                core.CoreWarning,
                stacklevel=2,
            )
