"""A collective back end for the simulated device that behaves as NCCL does, over real processes.

- A call only puts its work on the device's stream. Later operations queue up behind it, and a read is what blocks.
- Nobody hears that a peer has gone, as between the GPUs of one machine: the work never finishes. After the group's
  timeout the process is aborted, as torch's watchdog does. With SIMCCL_ERROR_SECONDS, a lost peer is an error after
  that long, as over a network, which ends the process too.
- `shutdown` waits for this rank's work, and for peers that are in a collective. `abort` waits for nothing.
- CPU tensors are refused.

The device also gets what `fully_shard` asks of one. Its streams are all the same one, so a missing wait does not show.

The bytes travel through gloo, on the stream's thread.
"""

import contextlib
import os
import queue
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

import sim_device
from sim_device import SimTensor

run_now = SimTensor.__torch_dispatch__.__func__


class Stream:
    """Runs its work in order, on a thread. `reads` counts how often the host has asked for numbers."""

    def __init__(self):
        self.work, self.reads, self.is_aborted = queue.Queue(), 0, False
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            function = self.work.get()
            with torch.no_grad():
                function()
            del function
            self.work.task_done()

    def is_busy(self):
        return self.work.unfinished_tasks > 0 and not self.is_aborted

    def wait(self):
        while self.is_busy():
            time.sleep(0.0005)


stream = None


def _inner(leaf):
    return leaf.inner if isinstance(leaf, SimTensor) else leaf


def _dispatch(cls, function, types, args=(), kwargs=None):
    kwargs = kwargs or {}
    if len(types) > 1:  # a real device's tensors are plain ones, so another subclass has the first word
        return NotImplemented
    if function.namespace == "_c10d_functional":
        return _functional(function.__name__.partition(".")[0], *args)
    target = kwargs.get("device") or (args[0].device if function is torch.ops.aten.copy_.default else sim_device.NAME)
    is_read = torch.device(target).type != sim_device.NAME or bool(_READS & set(function.tags))
    stream.reads += is_read
    if is_read or torch.Tag.nondeterministic_seeded in function.tags:
        stream.wait()
    if not stream.is_busy() or function.is_view or torch.Tag.inplace_view in function.tags:
        return run_now(cls, function, types, args, kwargs)

    # The shapes come from a run on zeros, which are valid indices too. The numbers follow when the stream gets here.
    def copied(leaf):
        return cls(torch.zeros_like(leaf.inner)) if isinstance(leaf, cls) else leaf

    def held(leaf):  # a CPU tensor is copied at the call
        return leaf.inner if isinstance(leaf, cls) else leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    copies = tree_map(copied, (args, kwargs))
    originals = {id(new): old for new, old in zip(tree_leaves(copies), tree_leaves((args, kwargs)), strict=True)}
    try:
        shaped = run_now(cls, function, types, *copies)
    except RuntimeError:  # as in a division of integers
        stream.wait()
        return run_now(cls, function, types, args, kwargs)
    result = tree_map(lambda leaf: originals.get(id(leaf), leaf), shaped)
    outputs = [None if id(leaf) in originals else _inner(leaf) for leaf in tree_leaves(shaped)]
    later, named = tree_map(held, (args, {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs))

    def compute():
        for output, value in zip(outputs, tree_leaves(function(*later, **named)), strict=True):
            if isinstance(output, torch.Tensor) and "empty" not in str(function):
                output.copy_(value)

    stream.work.put(compute)
    return result


def _functional(name, tensor, *arguments):
    """Run one of DTensor's collectives. torch's own kernels would get the tensors without their device."""
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return tensor
    *arguments, group = arguments
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    if name == "all_gather_into_tensor":
        output = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
        dist.all_gather_single(output, tensor.contiguous(), group)
    elif name == "reduce_scatter_tensor":
        output = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
        dist.reduce_scatter_single(output, tensor.contiguous(), getattr(dist.ReduceOp, arguments[0].upper()), group)
    elif name == "all_to_all_single":
        output = tensor.new_empty(sum(arguments[0]), *tensor.shape[1:])
        dist.all_to_all_single(output, tensor.contiguous(), *arguments, group)
    else:
        assert name == "all_reduce", name
        output = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(output, getattr(dist.ReduceOp, arguments[0].upper()), group)
    return output


def _storage(tensor):
    """Return a tensor's memory. `fully_shard` frees it and takes it again, which happens in the stream's order."""
    storage = tensor.inner.untyped_storage()
    storage.resize_ = lambda size: stream.wait() or torch.UntypedStorage.resize_(storage, size)
    return storage


def _set_data(tensor, new):
    torch.Tensor.data.__set__(tensor, new)
    tensor.inner = new.inner


class OneStream:
    """Stands for every stream and every event."""

    def __init__(self, *args, **options):
        pass

    def wait_stream(self, other=None):
        pass

    wait_event = record = wait_stream

    def record_event(self):
        return self

    def synchronize(self):
        stream.wait()


_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tolist(tensor):
    stream.reads += 1
    stream.wait()
    return tensor.inner.tolist()


class Done(dist.Work):
    def __init__(self, tensors):
        super().__init__()
        self.future = torch.futures.Future()
        self.future.set_result(tensors)

    def get_future(self):
        return self.future

    def wait(self, timeout=None):
        """It makes the stream wait, not the host."""
        return True


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store, self.seconds, self.calls = store, timeout.total_seconds(), 0
        self.gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)

    def getBackendName(self):
        return "simccl"

    def setGroupName(self, name):
        self.own_name = name

    def getGroupName(self):
        return self.own_name

    def _get_sequence_number_for_group(self):
        return self.calls

    def _enqueue(self, name, *arguments):
        if any(isinstance(leaf, torch.Tensor) and not isinstance(leaf, SimTensor) for leaf in tree_leaves(arguments)):
            raise RuntimeError("No backend type associated with device type cpu")
        done = Done(arguments[0])
        arguments, began = tree_map(_inner, arguments), time.monotonic()
        self.calls += 1
        self.store.add(f"calls/{self.rank()}", 1)

        def exchange():
            try:
                getattr(self.gloo, name)(*arguments).wait()
            except RuntimeError:
                time.sleep(
                    min(
                        float(os.environ.get("SIMCCL_ERROR_SECONDS", "inf")),
                        max(0, began + self.seconds - time.monotonic()),
                    )
                )
                if not stream.is_aborted:
                    print("simccl: a collective has failed or timed out, so the process is taken down", file=sys.stderr)
                    os.abort()

        stream.work.put(exchange)
        return done

    def allreduce(self, tensors, options):
        return self._enqueue("allreduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._enqueue("broadcast", tensors, options)

    def all_gather_single(self, output, tensor, options=None):
        return self._enqueue("_allgather_base", output, tensor)

    def all_to_all_single(self, output, tensor, output_sizes, sizes, options):
        return self._enqueue("alltoall_base", output, tensor, output_sizes, sizes, options)

    def reduce_scatter_single(self, output, tensor, options):
        return self._enqueue("_reduce_scatter_base", output, tensor, options)

    def allgather(self, outputs, tensors, options):
        return self._enqueue("allgather", outputs, tensors, options)

    _allgather_base, alltoall_base, _reduce_scatter_base = all_gather_single, all_to_all_single, reduce_scatter_single

    def shutdown(self):
        stream.wait()
        peers = [f"calls/{rank}" for rank in range(self.size())]
        root = self.store
        while isinstance(root, dist.PrefixStore):
            root = root.underlying_store
        with contextlib.suppress(RuntimeError, OSError):  # the store has gone with rank 0
            if any(self.store.add(peer, 0) > self.calls for peer in peers):
                # Wait until it goes. To ask it again and again would print torch's C++ frames when it does.
                with socket.create_connection((root.host, root.port)) as line:
                    line.recv(1)

    def abort(self):
        stream.is_aborted = True


def register():
    global stream
    sim_device.register()
    if stream is None or stream.is_aborted:
        stream = Stream()
    SimTensor.__torch_dispatch__, SimTensor.tolist = classmethod(_dispatch), _tolist
    SimTensor.untyped_storage, SimTensor.data_ptr = _storage, lambda tensor: tensor.inner.data_ptr()
    SimTensor.data = property(torch.Tensor.data.__get__, _set_data)
    module = getattr(torch, sim_device.NAME)
    module.synchronize = lambda *_: stream.wait()
    module.Stream = module.Event = module.current_stream = OneStream
    module.stream = contextlib.nullcontext
