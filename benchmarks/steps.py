"""Steps, collectives and loaders, with all libraries in one process. Run it alone, and on two ranks."""

import ignite.distributed as idist
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from lightning_fabric import Fabric
from measure import in_turns, record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import core

torch.set_num_threads(1)
rt = core.Runtime(accelerator="cpu")  # first, so that it runs as it would alone; the peers use its process group
ranks = rt.world_size
fabric = Fabric(accelerator="cpu", devices=ranks, strategy="ddp" if ranks > 1 else "auto")
fabric.launch()
accelerator = Accelerator(cpu=True)


def steps() -> None:
    def new() -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, torch.optim.SGD(model.parameters(), 0.001)

    def loop(model, optimizer, backward=torch.Tensor.backward, step=None):
        models.append(model)

        def run():
            backward(F.cross_entropy(model(x), y))
            step(optimizer) if step else optimizer.step()
            optimizer.zero_grad()

        return run

    torch.manual_seed(rt.global_rank)
    x, y, models = torch.randn(32, 64), torch.randint(10, [32]), []
    (plain, plain_optimizer), (ignited, ignited_optimizer) = new(), new()
    contenders = {
        "plain": loop(nn.parallel.DistributedDataParallel(plain) if ranks > 1 else plain, plain_optimizer),
        "core": loop(*rt.prepare(*new()), rt.backward, rt.optimizer_step),
        "Fabric": loop(*fabric.setup(*new()), fabric.backward),
        "Accelerate": loop(*accelerator.prepare(*new()), accelerator.backward),
        "Ignite": loop(idist.auto_model(ignited), idist.auto_optim(ignited_optimizer)),
    }
    record("step" if ranks == 1 else "ddp step", in_turns(contenders, rounds=300, calls=10, before=rt.barrier))
    for model in models:
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=1e-4)


def reductions() -> None:
    values = {f"metric {at}": torch.tensor(float(at + rt.global_rank)) for at in range(100)}

    def copies():  # for those that reduce in place
        return {name: each.clone() for name, each in values.items()}

    def plain():
        dist.all_reduce(flat := torch.stack(list(values.values())))
        return dict(zip(values, flat.unbind(), strict=True))

    contenders = {
        "plain": plain,
        "core": lambda: rt.all_reduce(values),
        "Fabric": lambda: fabric.all_reduce(copies(), reduce_op="sum"),
        "Accelerate": lambda: accelerator.reduce(values, "sum"),
        "Ignite": lambda: {name: idist.all_reduce(each) for name, each in copies().items()},
    }
    for run in contenders.values():
        torch.testing.assert_close(run(), plain())
    record("all_reduce", in_turns(contenders, rounds=20, calls=3, before=rt.barrier))


def gather(case: str, numbers: int, rounds: int, calls: int) -> None:
    tensor = torch.full((numbers,), float(rt.global_rank))

    def plain():
        dist.all_gather_single(result := tensor.new_empty(ranks * numbers), tensor)
        return result

    contenders = {
        "plain": plain,
        "core": lambda: rt.all_gather(tensor),
        "Fabric": lambda: fabric.all_gather(tensor),
        "Accelerate": lambda: accelerator.gather(tensor),
        "Ignite": lambda: idist.all_gather(tensor),
    }
    for run in contenders.values():
        assert torch.equal(run().flatten(), plain())
    record(case, in_turns(contenders, rounds, calls, before=rt.barrier))


def loaders() -> None:
    data = TensorDataset(torch.randn(2048, 64), torch.arange(2048))

    def new() -> DataLoader:
        return DataLoader(data, 32, shuffle=True)

    prepared = {
        "plain": new(),
        "core": rt.prepare(new()),
        "Fabric": fabric.setup_dataloaders(new()),
        "Accelerate": accelerator.prepare(new()),
        "Ignite": idist.auto_dataloader(data, batch_size=32, shuffle=True),
    }
    for loader in prepared.values():
        assert torch.equal(torch.cat([y for _, y in loader]).sort().values, data.tensors[1])
    epochs = {name: lambda loader=loader: sum(1 for _ in loader) for name, loader in prepared.items()}
    record("loader", in_turns(epochs, rounds=100))


steps()
if ranks == 1:
    loaders()
else:
    reductions()
    gather("all_gather 4 B", 1, rounds=400, calls=20)
    gather("all_gather 64 MB", 16 * 2**20, rounds=15, calls=1)
rt.barrier()
