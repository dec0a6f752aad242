"""The balancing loss of transformers' mixtures of experts, over the global batch.

It multiplies two means over tokens: how often each expert is chosen, and how likely the router finds it. So the ranks
add up the sums behind those, and the loss that the model has computed on one rank's tokens is taken out again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.dry_runs import is_dry_run

if TYPE_CHECKING:
    from torch import Tensor

_FUNCTION = "load_balancing_loss_func"


def has_balancing_loss(model: Any) -> bool:
    """Say whether the forward calls that function. Switch Transformers' takes no logits, and mixes nothing."""
    for kind in type(model).__mro__:
        forward = inspect.unwrap(vars(kind).get("forward", id))
        if inspect.isfunction(forward) and _FUNCTION in forward.__code__.co_names and _FUNCTION in forward.__globals__:
            return "gate_logits" in inspect.signature(forward.__globals__[_FUNCTION]).parameters
    return False


class Balancing:
    def __init__(self, model: Any) -> None:
        self._model, self._is_checked = model, is_dry_run()

    def call(
        self, forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], add_up: Callable[[Tensor], Tensor]
    ) -> Any:
        as_dict = self._model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
        outputs = forward(*args, **(kwargs if as_dict else {**kwargs, "return_dict": True}))
        losses = (
            [value for key, value in outputs.items() if key.endswith("aux_loss")]
            if isinstance(outputs, Mapping)
            else []
        )
        if any(getattr(each, "requires_grad", False) for each in losses):
            named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | dict(kwargs)
            self._correct(outputs, named.get("attention_mask"), add_up)
        return outputs if as_dict or not isinstance(outputs, Mapping) else tuple(outputs.values())

    def _correct(self, outputs: Any, mask: Tensor | None, add_up: Callable[[Tensor], Tensor]) -> None:
        top_k, factor = self._setting("num_experts_per_tok"), self._setting("router_aux_loss_coef", "aux_loss_coef")
        logits = outputs.get("router_logits")
        sums = _sums(logits, top_k, mask) if logits and logits[0].dim() == 2 and top_k and factor is not None else None
        # The first call shows whether the model's formula is the usual one. Reading that waits for the device.
        if sums is None or (not self._is_checked and (_loss(sums) / outputs.aux_loss - 1).abs() > 1e-3):
            raise core.CoreError(
                f"The balancing loss of {type(self._model).__name__} has a form of its own, and would see only one "
                "rank's tokens. Set output_router_logits=False, or compute it yourself from gathered logits."
            )
        self._is_checked, own = True, outputs.aux_loss
        outputs.aux_loss = _loss(add_up(sums))
        if outputs.get("loss") is not None:
            outputs.loss = outputs.loss + factor * (outputs.aux_loss - own)

    def _setting(self, *names: str) -> Any:
        holders = self._model, self._model.config.get_text_config()
        return next((getattr(each, name) for each in holders for name in names if hasattr(each, name)), None)


def _sums(logits: tuple[Tensor, ...], top_k: int, mask: Tensor | None) -> Tensor:
    """Return each expert's number of tokens, then each one's sum of probabilities, then the number of all tokens."""
    import torch

    rows = []
    for layer in logits:
        likely = layer.softmax(-1)
        chosen = torch.zeros_like(likely).scatter(1, likely.topk(top_k).indices, 1)
        table = torch.cat([chosen, likely, torch.ones_like(likely[:, :1])], 1).float()
        rows.append((table if mask is None else table * mask.reshape(-1, 1)).sum(0))
    return torch.stack(rows).sum(0)


def _loss(sums: Tensor) -> Tensor:
    chosen, likely = (sums[:-1] / sums[-1].detach()).chunk(2)
    return (chosen * likely).sum() * len(chosen)
