"""One step on four ranks with the library that is named. Rank 0 prints the time, and a weight."""

import sys
import time

import torch


def train(prepare, backward, step, rank):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    backward(model(torch.full((32, 64), rank + 1.0)).square().mean())
    step(optimizer)
    if rank == 0:
        print(time.time(), f"{next(model.parameters()).sum():.2f}")


def bare_step(optimizer):
    optimizer.step()


def with_ignite(rank):
    import ignite.distributed as idist

    train(lambda model, each: (idist.auto_model(model), idist.auto_optim(each)), torch.Tensor.backward, bare_step, rank)


if __name__ == "__main__":
    if sys.argv[1] == "core":
        import core

        with core.Runtime() as rt:
            train(rt.prepare, rt.backward, rt.optimizer_step, rt.global_rank)
    elif sys.argv[1] == "Fabric":
        from lightning_fabric import Fabric

        (fabric := Fabric(accelerator="cpu", devices=4, strategy="ddp_fork")).launch(
            lambda _: train(fabric.setup, fabric.backward, bare_step, fabric.global_rank)
        )
    elif sys.argv[1] == "Accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        train(accelerator.prepare, accelerator.backward, bare_step, accelerator.process_index)
        accelerator.end_training()
    elif sys.argv[1] == "Ignite":
        import ignite.distributed as idist

        idist.spawn("gloo", with_ignite, args=(), nproc_per_node=4, start_method="fork")
    else:
        torch.distributed.init_process_group("gloo")
        ddp, rank = torch.nn.parallel.DistributedDataParallel, torch.distributed.get_rank()
        train(lambda model, optimizer: (ddp(model), optimizer), torch.Tensor.backward, bare_step, rank)
        torch.distributed.destroy_process_group()
