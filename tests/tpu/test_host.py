"""What plugins_tpu makes of a machine and its variables."""

import math
import os
import random
import shutil

import pytest
from tpus import V4, V6E, V7, tpu_host

import core
from builtin_plugins.accelerators import hints
from core._plugins.selection import Selection
from plugins_tpu import host, slices

POD = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "TPU_TOPOLOGY": "2x4"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(chips, kind=V6E, is_installed=True):
        tpu_host(tmp_path, chips, kind)
        for module in (host, hints):
            monkeypatch.setattr(module, "ROOT", tmp_path)
        if is_installed:  # the name alone, without the entry point by which torch would load the double
            (tmp_path / "torch_tpu-0.2.0.dist-info").mkdir()
            (tmp_path / "torch_tpu-0.2.0.dist-info/METADATA").write_text("Name: torch_tpu\nVersion: 0.2.0\n")
            monkeypatch.syspath_prepend(tmp_path)

    return make


def select(variables=(), **settings):
    return Selection(core.Config(**settings), {**os.environ, **dict(variables)}).choose(launching=True)


def test_it_wins_on_a_tpu_with_the_built_in_strategies_and_nothing_else_is_advised(machine):
    machine(4)
    chosen = select()
    assert (chosen.accelerator.name, chosen.strategy.name, chosen.config.device_count) == ("tpu", "ddp", 4)
    assert chosen.warnings() == []
    with pytest.raises(core.CoreError, match=r"TPUs have no float16. Use 'bf16-mixed'"):
        select(precision="16-mixed")


def test_no_plugin_is_advised_where_a_strangers_has_won(machine, monkeypatch):
    class Stranger:
        @core.hookimpl
        def create_accelerator(self):
            return core.Offer("their-tpu", 60, core.Accelerator)

    machine(4)
    monkeypatch.setattr(hints, "find_spec", lambda name: None)
    [advice] = select({"CORE_DISABLE_PLUGINS": "tpu"}).warnings()
    assert "pip install . './plugins_tpu[tpu]'" in advice
    assert select({"CORE_DISABLE_PLUGINS": "tpu"}, plugins=[Stranger()]).warnings() == []


@pytest.mark.parametrize(
    ("kind", "lacks", "words"),
    [(V6E, "TorchTPU", "TorchTPU is not installed"), (V6E, "vfio", "/dev/vfio shows none"), ("0x0027", "", "v2 or v3")],
)
def test_a_tpu_that_cannot_be_used_draws_a_warning_with_the_cure(machine, tmp_path, kind, lacks, words):
    machine(4, kind, is_installed=lacks != "TorchTPU")
    if lacks == "vfio":
        shutil.rmtree(tmp_path / "dev")
    chosen = select()
    assert chosen.accelerator.name == "cpu"
    assert words in chosen.warnings()[0]


@pytest.mark.parametrize("sign", [{"TPU_WORKER_ID": "1"}, {"TPU_TOPOLOGY": "2x4", "TPU_WORKER_HOSTNAMES": "a"}])
def test_a_host_of_a_pod_that_cannot_find_the_others_stops_unless_it_is_to_train_alone(machine, monkeypatch, sign):
    machine(4)
    for name, value in sign.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(core.CoreError, match="shows a TPU pod, but TPU_WORKER_HOSTNAMES names no other host"):
        select().check_not_alone()
    (alone := select(environment="local")).check_not_alone()
    assert alone.accelerator.launch_variables(4)[slices.TOPOLOGY] == "2,2,1"


@pytest.mark.parametrize("name", ["TPU_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS"])
def test_only_the_visible_devices_are_used(machine, monkeypatch, name):
    machine(4)
    monkeypatch.setenv(name, " 2")
    assert select().config.device_count == 1
    for wrong in ("7", "1,1", "abc"):
        monkeypatch.setenv(name, wrong)
        with pytest.raises(core.CoreError, match=f"{name}='{wrong}' is not valid"):
            select()


def variables(kind, chips, ranks, **environ):
    found = slices.variables(environ, host.Tpus(host._BY_PCI_ID[kind], chips), ranks)
    return found.get(slices.TOPOLOGY), slices.listed(found, slices.ADDRESSES)


@pytest.mark.parametrize(
    ("kind", "chips", "ranks", "topology"),
    [(V4, 4, 2, "1,2,1"), (V6E, 8, 8, "2,4,1"), (V6E, 8, 4, "2,2,1"), (V6E, 8, 1, "1,1,1"), (V7, 8, 8, "2,2,1,2")],
)
def test_one_host_is_a_slice_on_free_ports(kind, chips, ranks, topology):
    found, addresses = variables(kind, chips, ranks, TPU_WORKER_HOSTNAMES="localhost")
    assert (found, len(set(addresses))) == (topology, ranks)
    assert all(10000 <= int(each.removeprefix("localhost:")) < 20000 for each in addresses)


@pytest.mark.parametrize("hosts", ["a,b", " a, b,\r\n", "a b"])
@pytest.mark.parametrize("topology", ["2x4", "2,4,1", " 2 X 4\r"])
def test_a_pod_is_one_slice_however_its_variables_are_typed(hosts, topology):
    found = variables(V6E, 4, 4, TPU_WORKER_HOSTNAMES=hosts, TORCH_TPU_TOPOLOGY=topology)
    assert found == ("2,4,1", [f"{name}:{port}" for name in "ab" for port in range(8070, 8074)])


def test_v7_counts_two_devices_on_a_chip_and_the_users_addresses_stay():
    assert variables(V7, 8, 8, **POD | {"TPU_TOPOLOGY": "2x2x2"})[0] == "2,2,2,2"
    assert variables(V7, 8, 1) == (None, [])
    assert variables(V4, 4, 2, TORCH_TPU_SLICEBUILDER_ADDRESSES="x:1,x:2") == ("1,2,1", ["x:1", "x:2"])
    assert variables(V6E, 4, 1, **POD)[0] == "1,1,1"


@pytest.mark.parametrize(
    ("ranks", "environ", "message"),
    [
        (2, {}, "cannot run 2 ranks. It can run 1 or 4"),
        (4, {"TPU_WORKER_HOSTNAMES": "a,b"}, "Set TORCH_TPU_TOPOLOGY"),
        (4, POD | {"TPU_TOPOLOGY": "4x4"}, "has 16 devices, but TPU_WORKER_HOSTNAMES names 2 hosts with 4 each"),
        (4, POD | {"TPU_TOPOLOGY": "v6e-8"}, "TPU_TOPOLOGY='v6e-8' is not valid"),
        (4, POD | {"TORCH_TPU_BASE_PORT": "x"}, "TORCH_TPU_BASE_PORT='x' is not valid"),
    ],
)
def test_what_cannot_be_a_slice_is_refused(ranks, environ, message):
    with pytest.raises(core.CoreError, match=message):
        variables(V6E, 4, ranks, **environ)


def test_any_variables_give_a_whole_slice_or_a_message():
    generator = random.Random(0)
    values = {
        slices.HOSTS: ["", "a", "a,b", "a,b,c,d"],
        slices.TOPOLOGY: ["", "2x2", "2x4", "2,2,2", "2,2,1,2", "4x4", "0x1", "²x2", "9" * 99],
        slices.ADDRESSES: ["", "a:1", "a:1,a:2,a:3,a:4"],
    }
    for _ in range(300):
        environ = {name: generator.choice(each) for name, each in values.items()}
        kind, ranks = generator.choice([V4, V6E, V7]), generator.choice([1, 2, 3, 4])
        try:
            topology, addresses = variables(kind, 4, ranks, **environ)
        except core.CoreError:
            continue
        size = math.prod(map(int, (topology or "1").split(",")))
        assert size == ranks or (size > ranks == 4)
        assert len(addresses) == size or (not addresses and (size > ranks or not topology))


@pytest.mark.parametrize("index", ["TPU_WORKER_ID", "JOB_COMPLETION_INDEX"])
def test_each_host_of_a_pod_knows_its_place(machine, index):
    machine(4)
    found = select({"TPU_WORKER_HOSTNAMES": "a,b", index: "1"}).environment
    assert (found.name, found.global_rank, found.world_size, found.main_address) == ("tpu", 1, 2, "a")
    with pytest.raises(core.CoreError, match=f"{index}='2' is not valid"):
        select({"TPU_WORKER_HOSTNAMES": "a,b", index: "2"})
    with pytest.raises(core.CoreError, match="Set TPU_WORKER_ID"):
        select({"TPU_WORKER_HOSTNAMES": "a,b"})
