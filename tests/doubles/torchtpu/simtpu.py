"""TorchTPU 0.2.0 as its source describes it, on the simulated device and over real processes.

- torch loads it when it is imported. The device `tpu` exists only if the machine has a chip.
- The runtime starts at the first use of the device, and reads its variables then. With WORLD_SIZE it needs torchrun's
  others, a topology of that size, and an address for each rank, the same on all, of which it listens on its own.
- A process has one chip, whose index is 0, and a chip has one process. A forked child cannot use it.
- Several functions of `torch.tpu` serve only callers inside torch. It has none for memory.
- The device has a generator of its own, and multiplies float32 in bfloat16 until it is told otherwise.
- The back end `tpu_dist` takes no CPU tensors, returns at once, keeps no count, and waits for ever. The first group is
  the whole slice. For a later one, every rank has to make a group of that size, and these must not overlap.
- At exit it waits in a barrier, if a process group is left.
"""

import atexit
import fcntl
import functools
import math
import os
import socket
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import simccl
import torch
import torch.distributed as dist

import sim_device

ROOT = Path(os.environ["SIMTPU_ROOT"])
NEEDED = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")
CUBES = ("1,1,1", "1,2,1", "2,2,1", "2,2,2")
ON_ONE_HOST = {"0x005e": CUBES, "0x006f": ("1,1,1", "2,2,1", "2,4,1"), "0x0076": ("1,1,1,2", "1,2,1,2", "2,2,1,2")}
aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.convolution)
generator, precision, started = torch.Generator(), "medium", None


def chips():
    return sorted(ROOT.glob("dev/vfio/*"))


class Started:
    """The runtime, which holds this process's chip and its port."""

    def __init__(self):
        self.process, self.rank, self.size, self.slice, self.groups = os.getpid(), 0, 1, "", 0
        visible, chip = os.environ.get("TPU_VISIBLE_DEVICES", ""), 0
        if "WORLD_SIZE" in os.environ:
            if missing := [name for name in NEEDED if name not in os.environ]:
                raise RuntimeError(f"simtpu: a distributed run needs {', '.join(missing)}")
            self.rank, self.size, chip = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
            addresses, topology = os.environ[NEEDED[-2]].split(","), os.environ[NEEDED[-1]]
            if not len(addresses) == math.prod(map(int, topology.split(","))) == self.size:
                raise RuntimeError(f"simtpu: {addresses} and {topology} are not a slice of {self.size}")
            kind = next(ROOT.glob("sys/bus/pci/devices/*/device")).read_text().strip()
            if len({each.split(":")[0] for each in addresses}) == 1 and topology not in ON_ONE_HOST[kind]:
                raise RuntimeError(f"simtpu: one host cannot be the slice {topology}")
            host, port = addresses[self.rank].split(":")
            self.slice, self.listener = f"{addresses} {topology}", socket.create_server((host, int(port)))
        self.chip = chips()[int(visible) if visible.isdecimal() else chip].open()
        try:
            fcntl.flock(self.chip, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise RuntimeError(f"simtpu: open({self.chip.name}): Device or resource busy") from None


def start(device=None):
    global started
    if device is not None and torch.device(device).index:
        raise RuntimeError(f"simtpu: this process has tpu:0 only, and no {device}")
    started = started or Started()
    if started.process != os.getpid():
        raise RuntimeError("simtpu: a forked process cannot use the TPU")
    return started


def for_torch_only(function):
    @functools.wraps(function)
    def checked(*args):
        if sys._getframe(1).f_globals["__name__"].partition(".")[0] != "torch":
            raise RuntimeError(f"simtpu: {function.__name__} is internal, and serves only callers inside torch")
        return function(*args)

    return checked


def experimental(name):
    if sys._getframe(2).f_globals["__name__"].partition(".")[0] != "torch":
        warnings.warn(f"{name} is experimental and may change", stacklevel=3)


class Module:
    """What torch offers as `torch.tpu`."""

    is_available = for_torch_only(lambda self: True)
    device_count = for_torch_only(lambda self: 1 if started else len(chips()))
    current_device = for_torch_only(lambda self: 0)
    set_device = for_torch_only(lambda self, device: set_device_index(device))
    get_rng_state = for_torch_only(lambda self, device=None: generator.get_state())

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def is_initialized(self):
        experimental("is_initialized")
        return bool(started)

    @property
    def default_generators(self):
        experimental("default_generators")
        return start() and (generator,)

    def manual_seed_all(self, seed):
        experimental("manual_seed_all")
        generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def _is_in_bad_fork(self):
        return bool(started) and started.process != os.getpid()


def set_device_index(device):
    start(f"tpu:{device}" if isinstance(device, int) else device)


def compute(cls, function, types, args=(), kwargs=None):
    if torch.Tag.nondeterministic_seeded in function.tags:
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(generator.get_state())
            result = simccl._dispatch(cls, function, types, args, kwargs)
            generator.set_state(torch.get_rng_state())
        return result
    if precision == "medium" and function.overloadpacket in PRODUCTS:
        args = [each.bfloat16().float() if getattr(each, "dtype", None) == torch.float32 else each for each in args]
    return simccl._dispatch(cls, function, types, args, kwargs)


def set_precision(name):
    global precision
    precision = name


class Group(simccl.Group):
    def __init__(self, store, rank, size, timeout):
        runtime, root = start(), store
        if runtime.size % size or (not runtime.groups and size != runtime.size):
            raise RuntimeError(f"simtpu: a slice of {runtime.size} cannot have this group of {size}")
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        if size > 1:
            store.set(f"rank/{rank}", str(runtime.rank))
            members = b" ".join(store.get(f"rank/{each}") for each in range(size)).decode()
            key = f"simtpu/{os.environ.get('_CORE_ROUND')}/{runtime.groups}"
            root.set(f"{key}/{runtime.rank}", f"{members}|{runtime.slice}")
            rows = [root.get(f"{key}/{each}").decode().split("|") for each in range(runtime.size)]
            if len({each for each, _ in rows}) * size != runtime.size or {each for _, each in rows} != {runtime.slice}:
                raise RuntimeError(f"simtpu: the ranks' groups or slices do not fit together: {rows}")
        runtime.groups += 1
        super().__init__(store, rank, size, timedelta(days=1))

    def _get_sequence_number_for_group(self):
        raise RuntimeError("simtpu: this back end keeps no count")

    def shutdown(self):
        """It has nothing to end."""

    abort = shutdown


def _starting(kernel):
    return lambda *args, **options: start(options.get("device")) and kernel(*args, **options)


def _last_barrier():
    if started and dist.is_initialized():
        dist.all_reduce(one := torch.ones(1, device="tpu"))
        one.item()


def load():
    (ROOT / "loaded").touch()
    if not chips():
        return
    sim_device.NAME, sim_device._DeviceModule = "tpu", Module
    sim_device._empty, sim_device._empty_strided = _starting(sim_device._empty), _starting(sim_device._empty_strided)
    simccl.register()
    sim_device.SimTensor.__torch_dispatch__ = classmethod(compute)
    torch.accelerator.synchronize, torch.tpu.synchronize = torch.tpu.synchronize, for_torch_only(torch.tpu.synchronize)
    torch.accelerator.set_device_index = set_device_index
    torch.set_float32_matmul_precision, torch.get_float32_matmul_precision = set_precision, lambda: precision
    dist.Backend.register_backend("tpu_dist", Group, devices=["tpu"])
    atexit.register(_last_barrier)
