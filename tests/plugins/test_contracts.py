"""Strategies and precisions from outside, written on the public names alone."""

import contextlib
import random

import pytest
import torch
from support import (
    Ranks,
    adamw,
    assert_parity,
    assert_same,
    loss_scale,
    mlp,
    plain_loss,
    regression,
    run,
    shared_folder,
    told,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import core
from builtin_plugins.distributed import ProcessGroupStrategy


class Hybrid(ProcessGroupStrategy):
    """Shards within pairs of ranks, and replicates across them. It reports each half of its rows as a box."""

    name, shards_models = "hybrid", True

    def prepare_model(self, model):
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within")))
        model.set_force_sum_reduction_for_comms(True)
        return model

    def local_shard(self, tensor):
        if not isinstance(tensor, DTensor):
            return None
        with torch.no_grad():
            local, rank = tensor.to_local(), self.environment.global_rank
            first, half, rest = -(-len(tensor) // 2) * (rank % 2), len(local) // 2, (0,) * (tensor.dim() - 1)
            return [(local[:half], (first, *rest)), (local[half:], (first + half, *rest))], rank < 2


class Counting(ProcessGroupStrategy):
    """Averages in its own way, and counts how often."""

    name, calls = "counting", 0

    def reduce_gradients(self, parameters, group):
        self.calls += 1
        for each in parameters:
            each.grad.copy_(self.all_gather(each.grad.reshape(-1), group).mean(0).view(each.shape))
        return True

    def state_dict(self):
        return {"calls": torch.tensor(self.calls)}

    def load_state_dict(self, state):
        self.calls = int(state.get("calls", -1))


class Islands(ProcessGroupStrategy):
    """Two pairs of ranks, each with a model of its own."""

    name = "islands"

    def layout(self):
        return core.Layout(data=range(4), model=(0, 0, 1, 1))


class Plugin:
    @core.hookimpl
    def make_strategy(self, config, accelerator, environment):
        return [each.offer(-1, "", config, accelerator, environment) for each in (Hybrid, Counting, Islands)]


ranks = Ranks(4, defaults={"plugins": [Plugin()]})


@ranks.case(strategy="hybrid")
def test_a_strangers_sharding_clips_by_the_right_norm_and_saves(rt):
    reference, data = mlp(), regression(7)
    model, optimizer, loader = rt.prepare(
        model := mlp(), adamw(model.parameters()), torch.utils.data.DataLoader(data, 2)
    )
    x, y = next(iter(loader))
    rt.backward(plain_loss(model, x, y), count=len(x))
    plain_loss(reference, *data.tensors).backward()
    assert_same(rt.clip_grad_norm(model, 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    rt.optimizer_step(optimizer)
    adamw(reference.parameters()).step()
    with shared_folder(rt) as folder:
        rt.save(folder, {"model": model, "optimizer": optimizer})
        rt.load(folder, {"model": (plain := mlp(1))})
        rt.load(folder, {"model": (sharded := rt.prepare(mlp(1)))})
    assert_same(plain.state_dict(), reference.state_dict())
    with rt.unsharded(sharded):
        assert_same(dict(sharded.named_parameters()), dict(reference.named_parameters()))
    assert not isinstance(rt.prepare(mlp(), plan="whole")[0].weight, DTensor)


@ranks.case(strategy="counting")
def test_a_strategy_may_reduce_gradients_and_keep_state(rt):
    model = assert_parity(rt, mlp())
    state = {"optimizer": rt.prepare(adamw(model.parameters()))}
    assert rt.strategy.calls == 4
    with shared_folder(rt) as folder:
        rt.save(folder, state)
        rt.strategy.calls = 0
        rt.load(folder, {})
        assert rt.strategy.calls == 0
        rt.load(folder, state)
        assert rt.strategy.calls == 4
        with core.Runtime(strategy="ddp") as other, told() as messages:
            other.load(folder, state)
            other.save(folder, state)
        assert not messages
        rt.load(folder, state)
        assert rt.strategy.calls == -1


@ranks.case(strategy="islands")
def test_ranks_may_train_several_models_and_a_checkpoint_holds_each(rt):
    reference, data = mlp(), regression(7)
    model, optimizer, loader = rt.prepare(
        model := mlp(), adamw(model.parameters()), torch.utils.data.DataLoader(data, 2)
    )
    rt.backward(plain_loss(model, *next(iter(loader))))
    plain_loss(reference, *(data[4:] if rt.global_rank > 1 else data[:4])).backward()
    with shared_folder(rt) as folder:
        rt.save(folder, {"model": model, "optimizer": optimizer})
        for each in (optimizer, adamw(reference.parameters())):
            each.step()
        rt.save(f"{folder}/later", {"model": model})
        rt.load(folder, {"model": model, "optimizer": optimizer})
        rt.optimizer_step(optimizer)
        assert_same(model.state_dict(), reference.state_dict())
        rt.load(f"{folder}/later", {"model": model})
        assert_same(model.state_dict(), reference.state_dict())
        with core.Runtime(strategy="ddp") as other, told() as messages:
            with pytest.raises(core.CoreError, match=r"go on from rank 0's.*strict=False"):
                other.load(f"{folder}/later", {"model": model})
            other.load(f"{folder}/later", {"model": model}, strict=False)
    assert ["go on from rank 0's" in each for each in messages] == [True] * rt.is_global_zero
    assert_same(model.state_dict(), rt.broadcast(reference.state_dict()))


@pytest.mark.parametrize("layout", [None, core.Layout(data=(0, 1), model=(0, 0)), core.Layout(data=(1,), model=(0,))])
def test_a_wrong_layout_is_refused(layout):
    class Wrong(core.Strategy):
        def layout(self):
            return layout

    class Offering:
        @core.hookimpl
        def make_strategy(self, config, accelerator, environment):
            return core.Offer("wrong", 99, lambda: Wrong(config, accelerator, environment))

    with pytest.raises(core.CoreError, match="The layout of strategy 'wrong' is not valid"):
        core.Runtime(plugins=[Offering()])


def offering(name, priority=0, **members):
    class Offering:
        @core.hookimpl
        def create_precision(self, config, accelerator):
            return core.Offer(name, priority, lambda: type("Own", (core.Precision,), members)(config, accelerator))

    return Offering()


def test_a_precision_converts_inputs_and_outputs_and_scales_the_loss():
    entered = []
    members = {"convert_input": lambda _, x: x.round(), "convert_output": lambda _, y: y * 2, "dtype": "float64"}
    members |= {"autocast": lambda _, device: entered.append(device) or contextlib.nullcontext(), "loss_scale": 8.0}
    with core.Runtime(precision=" Own", plugins=[offering("own", **members)]) as rt:
        model, x = rt.prepare(mlp(dtype=torch.float32)), torch.randn(3, 4)
        assert_same(model(x), 2 * mlp()(x.round().double()))
        rt.backward(model(x).sum())
        assert (rt.precision, model[2].bias.grad.item(), len(entered), loss_scale(rt)) == ("own", 3 * 2, 2, 8)


def test_a_plugin_may_serve_a_built_in_name_and_its_mistakes_are_named():
    with core.Runtime(plugins=[offering("32", 1, dtype="float64")]) as rt:
        assert rt.prepare(nn.Linear(1, 1)).weight.dtype == torch.float64
    with pytest.raises(core.CoreError, match=r"dtype='fp16'. Its plugin has to give the name"):
        core.Runtime(plugins=[offering("32", 1, dtype="fp16")])


def test_a_mesh_may_be_typed_in_any_usual_way():
    generator = random.Random(0)
    for _ in range(200):
        sizes = {axis: generator.randint(1, 9) for axis in generator.sample(["replicate", "shard", "tensor"], 2)}
        equals, comma = generator.choice(["=", " = ", ":", ": "]), generator.choice([",", ", ", ";", " ", "\n"])
        quote, case = generator.choice(["", '"', "'"]), generator.choice([str.lower, str.upper, str.title])
        text = comma.join(f"{quote}{case(axis)}{quote}{equals}{size}" for axis, size in sizes.items())
        text = generator.choice(["{}", " {}, ", "{{{}}}"]).format(text)
        assert core.Config(mesh=text).mesh == {"replicate": 1, "shard": 1, "tensor": 1} | sizes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh": "tp=2"}, "no axis 'tp'. Did you mean 'tensor'"),
        ({"mesh": "shard=2,shard=2"}, "names shard twice"),
        ({"mesh": {"shard": -1, "tensor": -1}}, "Only one axis may be -1"),
        *(({"mesh": {"shard": size}}, "a whole number") for size in (0, -2, 1.5, True, "two", 10**30)),
        *(({"mesh": text}, "Give a size for each axis") for text in ("2x2", 4, {}, "shard")),
        ({"mesh": "shard=2,tensor=2"}, r"needs 4 device.*this run has 1.*core run --devices 4"),
        ({"mesh": "shard=2,tensor=2", "devices": 6}, "multiply to 6: shard=3,tensor=2 or shard=2,tensor=3"),
        ({"mesh": "shard=-1,tensor=4", "devices": 6}, "needs a multiple of 4.*tensor=6"),
        (
            {"mesh": "tensor=2", "devices": 2, "strategy": "ddp"},
            "'ddp' cannot be used: it cannot serve the mesh's tensor axis",
        ),
    ],
)
def test_a_mesh_that_cannot_be_had_is_refused_with_the_cure(settings, message):
    with pytest.raises(core.CoreError, match=message):
        core.Runtime(**settings)


@pytest.mark.fsdp
def test_the_mesh_is_a_flag_and_a_variable(tmp_path):
    (script := tmp_path / "a.py").write_text("import core\nwith core.Runtime() as rt: rt.print(rt.mesh.shape, rt)")
    assert "(1, 1, 1, 1, 2) <Runtime cpu, fsdp" in run("core", "run", script, env={"CORE_MESH": "tensor=2"}).stdout
    assert "multiply to 3: shard=3" in run("core", "run", "--devices", 3, "--mesh", "shard=2", script, code=2).stderr
