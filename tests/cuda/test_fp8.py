"""The logic of `fp8`, on the CPU, where torchao emulates the card's float8 products."""

import pytest
import torch
from support import Ranks, shared_folder, told
from torch import nn

import core
from plugins_cuda.fp8 import Fp8


class Emulated:
    @core.hookimpl
    def create_precision(self, config, accelerator):
        return core.Offer("fp8", 1, lambda: Fp8(config, accelerator, emulate=True))


ranks = Ranks(2, defaults={"precision": "fp8", "plugins": [Emulated()]})
PLAN = {"0": "column", "2": "row"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Linear(32, 3))


def kinds(model):
    return [type(each).__name__.removeprefix("FSDP") for each in model if isinstance(each, nn.Linear)]


@ranks.case(each=[{"mesh": f"{axis}=2"} for axis in ("replicate", "shard", "tensor")])
def test_it_steps_as_torchao_does_and_saves_plain_weights(rt):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, reference, unrounded, x = network(), network(), network(), torch.randn(5, 32)
    config = Float8LinearConfig(emulate=True, pad_inner_dim=True)
    convert_to_float8_training(reference, module_filter_fn=lambda _, path: path != "3", config=config)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), 1.0), plan=PLAN)
    assert kinds(model) == ["Float8Linear", "Float8Linear", "Linear"]
    rt.backward((output := model(x)).square().mean())
    assert (output.dtype, rt.precision) == (torch.float32, "fp8")
    rt.optimizer_step(optimizer)
    for each in (reference, unrounded):
        with torch.autocast("cpu", torch.bfloat16):
            output = each(x)
        output.float().square().mean().backward()
        torch.optim.SGD(each.parameters(), 1.0).step()
    with shared_folder(rt) as folder:
        rt.save(folder, {"model": model})
        rt.load(folder, {"model": (plain := network())})
    ours, theirs, other = (nn.utils.parameters_to_vector(each.parameters()) for each in (plain, reference, unrounded))
    assert (ours - theirs).norm() <= 0.3 * (rt.data_world_size == 1) * (other - theirs).norm() + 1e-6


@ranks.case(strategy="fsdp", options={"fp8": {"skip": "2", "recipe": " Rowwise"}})
def test_options_meta_models_and_models_that_it_cannot_serve(rt):
    with torch.device("meta"):
        model = network().eval()
    assert kinds(model := rt.prepare(model)) == ["Float8Linear", "Linear", "Linear"]
    assert not model[0].training
    assert model(torch.ones(1, 32)).isfinite().all()
    with told() as messages:
        rt.prepare(nn.Sequential(nn.Linear(4, 4))), rt.prepare(nn.Linear(16, 16))
    assert len(messages) == 2
    assert all("runs as under bf16-mixed" in each for each in messages)


def test_a_wrong_recipe_is_refused():
    with pytest.raises(core.CoreError, match="no recipe 'blockwise'"):
        core.Runtime(precision="fp8", plugins=[Emulated()], options={"fp8": {"recipe": "blockwise"}})
