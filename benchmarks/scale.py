"""How a loader's memory grows with the number of ranks."""

from measure import cost, record
from torch.utils.data import DataLoader

import core


class Crowd:
    """One real rank among many that all say what it says."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks

    @core.hookimpl
    def detect_environment(self) -> core.Offer:
        return core.Offer("crowd", 99, type("Crowd", (core.Environment,), {"world_size": self.ranks}))

    @core.hookimpl
    def make_strategy(self, config, accelerator, environment) -> core.Offer:
        kind = type("Echo", (core.Strategy,), {"all_gather": lambda _, flat, group: flat.expand(self.ranks, -1)})
        return core.Offer("echo", 99, lambda: kind(config, accelerator, environment))


def loader_bytes(outer: core.Runtime, ranks: int) -> float:
    outer.close()
    with core.Runtime(plugins=[Crowd(ranks)], environment="crowd", strategy="echo") as rt:
        loader = rt.prepare(DataLoader(range(10**7), 32, shuffle=True))
        return cost(lambda: sum(1 for _ in loader))[1]


if __name__ == "__main__":
    sizes = {f"{ranks} ranks": core.launch(loader_bytes, ranks, accelerator="cpu") for ranks in (8, 256, 4096)}
    record("loader memory", sizes, unit="B")
