"""Quantization-aware training as a precision: linear layers compute with their weights rounded to 8 bits.

The weights themselves stay in float32, and the gradient passes straight through the rounding. So the model learns
weights that lose little when they are quantized for serving, with one scale for each output.

    core run --precision int8-qat train.py
"""

import functools
from fnmatch import fnmatchcase

import core


def rounded(weight, bits):
    """To the nearest of the levels that `bits` signed bits have, up to each row's largest magnitude."""
    detached = weight.detach()
    step = (detached.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp(min=1e-12)
    return weight + ((detached / step).round() * step - detached)


@functools.cache
def quantized_linear():
    from torch import nn  # a plugin is imported at every start, so torch waits until here

    class QuantizedLinear(nn.Linear):
        """It is still a `Linear` with the same parameters, so plans, optimizers and checkpoints work as before."""

        def __init__(self, layer, bits):
            super().__init__(layer.in_features, layer.out_features, device="meta")
            self.weight, self.bias, self.bits = layer.weight, layer.bias, bits
            self.train(layer.training)

        def forward(self, input):
            return nn.functional.linear(input, rounded(self.weight, self.bits), self.bias)

    return QuantizedLinear


class Int8(core.Precision):
    name = "int8-qat"

    def __init__(self, config, accelerator):
        super().__init__(config, accelerator)
        options = config.options.get(self.name, {})
        self.bits, skip = options.get("bits", 8), options.get("skip", ())
        self.skip = [skip] if isinstance(skip, str) else skip
        if self.bits not in range(2, 17):
            raise core.CoreError(f"bits={self.bits!r} is not valid. Give a whole number from 2 to 16.")

    def option_names(self):
        """`skip` has paths, such as `lm_head`, of layers that stay as they are."""
        return ("bits", "skip")

    def convert_model(self, model):
        from torch import nn

        if type(model) is nn.Linear:
            raise core.CoreError("int8-qat replaces the layers inside a model. Put this Linear into an nn.Sequential.")
        for path, layer in list(model.named_modules(remove_duplicate=False)):
            if type(layer) is nn.Linear and not any(fnmatchcase(path, pattern) for pattern in self.skip):
                model.set_submodule(path, quantized_linear()(layer, self.bits))


@core.hookimpl
def create_precision(config, accelerator):
    if "32" not in accelerator.precisions:
        return core.Decline("int8-qat", f"it computes in float32, which {accelerator.name} lacks")
    return core.Offer("int8-qat", 0, lambda: Int8(config, accelerator), "linear layers with weights rounded to 8 bits")
