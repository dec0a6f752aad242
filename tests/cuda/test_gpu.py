"""On a real GPU: `make test-cuda`. This process makes no CUDA context; its ranks do."""

import json
import re
import time

import pytest
import torch
from support import DIGITS, assert_moves, assert_same, finish, free_port, mlp, plain_loss, regression, run, start
from torch import nn
from torch.utils.data import DataLoader

import core
import core.testing
import plugins_cuda
from builtin_plugins.compat import count_collectives
from plugins_cuda import cards

pytestmark = pytest.mark.skipif("not config.getoption('--require-gpu')", reason="needs a GPU: make test-cuda")


class OneCardTwice:
    """NCCL refuses two ranks on one card, so they exchange through gloo."""

    def __init__(self, **attributes):
        self.attributes = attributes

    @core.hookimpl
    def create_accelerator(self):
        class Twice(plugins_cuda.Cuda):
            def device(self, index):
                return super().device(0)

        for name, value in self.attributes.items():
            setattr(Twice, name, value)
        return core.Offer("cuda", 99, lambda: Twice(cards.ask_driver().cards[:1] * 2))


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 1},
        {"strategy": "ddp"},
        {"strategy": "fsdp"},
        {"strategy": "dp"},
        {"plugins": [OneCardTwice(collectives_on_cpu=True)]},
        {"plugins": [OneCardTwice(distributed_backend="gloo")], "options": {"ddp": {"bucket_cap_mb": 1}}},
        {"mesh": "shard=-1"},
    ],
    ids=["single", "ddp", "fsdp", "dp", "staged", "overlapped", "mesh"],
)
def test_it_conforms(settings):
    core.testing.assert_conforms(accelerator="cuda", **settings)


@pytest.mark.parametrize(
    "flags", [[], ["--strategy", "ddp", "--precision", "16-mixed", "--memory-format", "channels_last"]]
)
def test_the_example_trains_unchanged(flags):
    assert json.loads(run("core", "list-plugins", "--json").stdout)["accelerators"][0]["name"] == "cuda"
    [(right, total)] = re.findall(r"\((\d+) of (\d+)\)", run("core", "run", *flags, DIGITS).stdout)
    assert (int(right) / int(total) >= 0.97, total) == (True, "359")


def test_we_count_the_devices_that_cuda_shows(monkeypatch):
    uuid = cards.ask_driver().cards[0].uuid
    values = ["0", "", "-1", "0,0", "0,-1", "99,0", " 0", "0x", uuid, uuid[:9], "GPU-zz", f"{uuid},0"]
    source = "import torch; print(torch._C._cuda_getDeviceCount())"
    for value, process in [
        (each, start("python", "-c", source, env={"CUDA_VISIBLE_DEVICES": each})) for each in values
    ]:
        assert len(cards.visible(cards.ask_driver().cards, value)) == int(finish(process).stdout), value


def test_more_devices_than_exist_are_refused():
    with pytest.raises(core.CoreError, match="needs more than"):
        core.launch(print, accelerator="cuda", devices=99)


def memory_and_layout(rt):
    pinned, transfer = [], rt.accelerator.transfer
    rt.accelerator.transfer = lambda tensor, device: pinned.append(tensor.is_pinned()) or transfer(tensor, device)
    model, loader = rt.prepare(nn.Conv2d(3, 512, 64), DataLoader(torch.ones(4, 3, 64, 64), 2))
    for x in loader:
        assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (x, model.weight))
    figures = rt.accelerator.memory_stats(rt.device)
    assert figures["reserved"] >= figures["peak"] >= figures["allocated"] >= model.weight.nbytes
    del x
    rt.close()
    return pinned, torch.cuda.memory_reserved()


def test_batches_are_pinned_and_laid_out_and_close_empties_the_cache():
    assert core.launch(memory_and_layout, devices=1, memory_format="channels_last") == [([True, True], 0)]


def objects_and_plain_calls(rt):
    value = rt.broadcast({"on": torch.ones(2, device=rt.device)} if rt.is_global_zero else None)
    model, loader = rt.prepare(mlp(), DataLoader(regression(4), 2))
    plain_loss(model, *next(iter(loader))).backward()
    return value["on"].device == rt.device, model[0].weight.grad


def test_objects_land_on_the_receivers_device_and_a_plain_backward_meets():
    plain_loss(reference := mlp(), *regression(4).tensors).backward()
    for landed, gradient in core.launch(objects_and_plain_calls, plugins=[OneCardTwice(collectives_on_cpu=True)]):
        assert landed
        assert_same(gradient, reference[0].weight.grad)


def test_data_parallel_computes_in_bfloat16_in_its_threads():
    def work(rt):
        from plugins_cuda.replicas import replicated

        model, seen = mlp(dtype=torch.float32).cuda(), []
        model[0].register_forward_hook(lambda module, inputs, output: seen.append((len(output), output.dtype)))
        with rt.autocast():
            replicated(model, [0, 0], bf16=True)(torch.ones(4, 4).cuda())
        return seen

    assert core.launch(work, devices=1, precision="bf16-mixed") == [[(2, torch.bfloat16)] * 2]


def test_a_launch_works_after_the_caller_has_used_the_gpu():
    source = """import torch, core
torch.ones(1).cuda()
print(core.launch(lambda rt: rt.all_reduce(torch.ones(1, device=rt.device)).item() == rt.world_size, strategy="ddp")[0])
"""
    assert run("python", "-c", source).stdout == "True\n"


def test_a_task_that_is_shown_one_gpu_binds_to_it():
    shared = {"CUDA_VISIBLE_DEVICES": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    source = """import core, plugins_cuda
plugins_cuda.Cuda.collectives_on_cpu = True
with core.Runtime() as rt:
    print(rt.device, rt.all_reduce(1))
"""
    ranks = [start("python", "-c", source, env=shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in range(2)]
    assert [finish(rank).stdout for rank in ranks] == ["cuda:0 2\n"] * 2


def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(tmp_path):
    two = {"accelerator": "cpu", "devices": 2}
    assert_moves(tmp_path, two | {"strategy": "fsdp"}, {"devices": 1}, {"strategy": "fsdp", "devices": 1}, two)


def test_a_hang_on_the_gpu_is_reported():
    def work(rt):
        time.sleep(99) if rt.global_rank else rt.barrier()

    with pytest.raises(core.RankError, match=r"(?s)Waiting: rank 0.*Missing: rank 1"):
        core.launch(work, plugins=[OneCardTwice(distributed_backend="gloo")], timeout=8)


def test_nccl_keeps_the_count_that_hangs_are_found_by():
    def work(rt):
        before = sum(count_collectives().values())
        rt.strategy.all_reduce(torch.ones(1, device=rt.device), "sum", None)
        return sum(count_collectives().values()) - before

    assert set(core.launch(work, strategy="ddp")) == {1}


def test_fp8_trains_where_the_card_has_it():
    def train(rt):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)), torch.randn(37, 64)
        model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        for _ in range(50):
            rt.backward(loss := (model(x) - rt.to_device(x)).square().mean())
            rt.optimizer_step(optimizer)
            optimizer.zero_grad()
        return type(model[0]).__name__, loss.item() < 0.1

    if cards.ask_driver().cards[0].capability < (8, 9):
        pytest.skip("this GPU has no float8")
    assert core.launch(train, accelerator="cuda", devices=1, precision="fp8") == [("Float8Linear", True)]


def test_batches_that_are_copied_ahead_arrive_whole():
    def sums(rt):
        rows, busy, found = torch.arange(64.0)[:, None].expand(-1, 2**20), torch.randn(4096, 4096, device=rt.device), []
        for batch in rt.prepare(DataLoader(rows, 2, num_workers=2)):
            busy @ busy  # the device lags behind the host
            found.append(batch.double().mean(1))
        return torch.cat(found).tolist()

    assert core.launch(sums, accelerator="cuda", devices=1) == [list(range(64))]


def test_convolutions_at_32_keep_all_their_bits():
    def error(rt):
        layer, x = nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)
        expected = layer(x)
        return ((rt.prepare(layer)(x).cpu() - expected).norm() / expected.norm()).item()

    assert core.launch(error, accelerator="cuda", devices=1)[0] < 2e-5


def test_batches_that_cannot_be_pinned_arrive():
    def sums(rt):
        on_device = DataLoader(torch.ones(4, 3, device=rt.device), 2)
        expanded = DataLoader(range(4), 2, num_workers=1, collate_fn=lambda rows: torch.ones(3).expand(len(rows), 3))
        return [batch.sum().item() for loader in rt.prepare(on_device, expanded) for batch in loader]

    assert core.launch(sums, accelerator="cuda", devices=1) == [[6] * 4]


def test_recurrent_dropout_is_the_cpus_in_exact_mode():
    def output(rt):
        torch.manual_seed(0)
        layer, x = nn.LSTM(4, 5, 3, dropout=0.4, batch_first=True), torch.randn(2, 7, 4)
        return rt.prepare(layer)(x)[0].detach().cpu()

    outputs = [core.launch(output, accelerator=name, devices=1, exact=True, seed=0) for name in ("cuda", "cpu")]
    assert_same(*outputs, atol=1e-5)
