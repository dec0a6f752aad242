"""`Accelerator.launch_variables` and `Accelerator.explain`, as a vendor's plugin uses them."""

import pytest
from support import by_hand, run, write

import core

PLUGIN = """
    import os, pathlib, uuid, core

    class Card(core.Accelerator):
        distributed_backend, fork_safe = "gloo", True

        def device_count(self):
            return 2

        def launch_variables(self, ranks):
            pathlib.Path(__file__).with_name(f"asked-{uuid.uuid4()}").touch()
            return {"CARD_JOB": f"{ranks} {uuid.uuid4()}"}

        def device(self, index):
            import torch
            self.job = os.environ["CARD_JOB"]
            return torch.device("cpu")

        def explain(self, error):
            if "card 7" in str(error):
                return core.LostPeerError("gone") if "peer" in str(error) else core.CoreError("Reseat the card.")

    @core.hookimpl
    def create_accelerator():
        return core.Offer("card", 60, Card)
"""
SCRIPT = """
    import time, torch, core
    {before}
    with core.Runtime(timeout=60) as rt:
        assert rt.accelerator.job == rt.broadcast(rt.accelerator.job)
        assert rt.accelerator.job.split()[0] == str(rt.world_size)
        {inside}
"""


@pytest.fixture
def card(tmp_path):
    write(tmp_path / "card.py", PLUGIN)
    write(tmp_path / "card-1.dist-info/METADATA", "Name: card\nVersion: 1\n")
    write(tmp_path / "card-1.dist-info/entry_points.txt", "[core.plugins]\ncard = card\n")
    return {"PYTHONPATH": tmp_path}


def script(folder, before="", inside=""):
    return write(folder / "train.py", SCRIPT.format(before=before, inside=inside))


@pytest.mark.parametrize("launcher", ["python", "core run", "by hand", "adopted"])
def test_the_variables_are_asked_for_once_and_reach_every_rank_before_its_device(tmp_path, card, launcher):
    path = script(tmp_path, before="torch.distributed.init_process_group('gloo')" * (launcher == "adopted"))
    if launcher in ("by hand", "adopted"):
        assert [(each.returncode, each.stderr) for each in by_hand(path, card, card)] == [(0, "")] * 2
    else:
        run(*launcher.split(), path, env=card)
    assert len(list(tmp_path.glob("asked-*"))) == 1


def test_a_strategy_that_cannot_share_them_stops():
    accelerator = type("Card", (core.Accelerator,), {"launch_variables": lambda self, ranks: {"A": "b"}})()
    accelerator.device_count = lambda: 2
    environment = type("Two", (core.Environment,), {"world_size": 2, "local_world_size": 2})()
    (strategy := core.Strategy(core.Config(), accelerator, environment)).needs_launch_variables = True
    with pytest.raises(core.CoreError, match="Start `core run SCRIPT` once on each machine"):
        strategy.setup()


def test_a_plugins_lost_peer_gives_way_to_the_cause_which_ends_with_the_plugins_cure(tmp_path, card):
    inside = "time.sleep(0.5 * rt.global_rank); raise OSError(['card 7 has no peer', 'card 7'][rt.global_rank])"
    error = run("core", "run", script(tmp_path, inside=inside), env=card, code=1).stderr
    assert "Rank 1 on" in error
    assert error.endswith("OSError: card 7\nReseat the card.\n")


def test_at_set_up_the_plugins_error_is_raised_instead():
    class Card(core.Accelerator):
        def device(self, index):
            raise OSError("code 7")

        def explain(self, error):
            return core.CoreError("Reseat the card.")

    class Plugin:
        @core.hookimpl
        def create_accelerator(self):
            return core.Offer("card", 60, Card)

    with pytest.raises(core.CoreError, match="Reseat the card") as caught:
        core.Runtime(plugins=[Plugin()])
    assert isinstance(caught.value.__cause__, OSError)
