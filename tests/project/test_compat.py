"""Each private name of torch that we use still does what we rely on, and only the `compat` modules use any."""

import ast
import inspect
import os
import re
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ROOT, Ranks, run
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import builtin_plugins.compat as builtin
import plugins_cuda.compat as cuda
from core._utils import compat

ranks = Ranks(2)
SOURCES = [
    path for folder in ("core", "builtin_plugins", "plugins_cuda/src", "plugins_tpu/src", "plugins_xla/src")
    for path in (ROOT / folder).rglob("*.py")
]  # fmt: skip


def test_dispatch_mode_and_writes_in_place():
    class Listen(compat.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(compat.writes_in_place(operation))
            return operation(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with Listen():
        x.add(x).add_(x)
    assert seen == [False, True]


def test_as_dispatched():
    assert compat.as_dispatched(plain := torch.ones(2)) is plain
    assert compat.as_dispatched(torch._to_functional_tensor(plain)) is plain


def test_operator_name_and_argument_names():
    assert compat.operator_name(operator := torch.ops.aten.bernoulli_.float) == "bernoulli_"
    assert compat.argument_names(operator) == ("self", "p", "generator")


def test_compiled_module():
    assert getattr(torch.compile(model := nn.Linear(1, 1), backend="eager"), compat.COMPILED_MODULE) is model


def test_version_of():
    before = compat.version_of(x := torch.ones(2))
    x[:1].zero_()
    assert compat.version_of(x) == before + 1


def test_is_collective():
    assert compat.is_collective(torch.ops._c10d_functional.all_gather_into_tensor.default)
    assert not compat.is_collective(torch.ops.aten.gather.default)


def test_what_a_dry_run_asks_about_operators():
    from torch._subclasses import FakeTensorMode

    aten = torch.ops.aten
    assert [compat.returns_nothing(each) for each in (aten._foreach_mul_.Scalar, aten.mul_.Scalar)] == [True, False]
    assert compat.run_composite(aten.clone.default, torch.ones(2)).tolist() == [1, 1]
    with FakeTensorMode():
        assert compat.is_faking()
    assert not compat.is_faking()


def test_places_that_wait():
    names = {name for owner, name in compat.places_that_wait() if callable(getattr(owner, name))}
    assert {"allreduce", "broadcast", "barrier", "wait_tensor"} <= names


def test_a_wrapper_subclass():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            return "intercepted"

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    hollow = builtin.make_wrapper(Hollow, (2, 3), (1, 2), torch.ones(1).double())
    assert hollow.stride() == "intercepted"
    with builtin.without_subclasses():
        assert (hollow.shape, hollow.stride(), hollow.dtype) == ((2, 3), (1, 2), torch.float64)


def test_base_of():
    assert compat.base_of((x := torch.ones(2, 2))[0][:1]) is x
    assert compat.base_of(x) is None


def test_shape_of_result():
    _, rest = torch.ones(3, requires_grad=True).split([1, 2])
    assert compat.shape_of_result(rest.grad_fn, rest.output_nr) == (2,)


def test_saved_by():
    x, y, loss = torch.ones(2, 3, requires_grad=True), torch.tensor([1, -100]), nn.functional.cross_entropy
    node = loss(x, y).grad_fn
    assert [compat.saved_by(node, name) for name in ("total_weight", "total_weight", "reduction", "weight")] == [
        1,
        1,
        1,
        None,
    ]
    assert compat.saved_by(checkpoint(loss, x, y, use_reentrant=False).grad_fn, "total_weight") is None


def test_without_modes():
    with FlopCounterMode(display=False) as mode, compat.without_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert not mode.get_total_flops()


def test_pathlib_copies():
    assert all(each.unlink is os.unlink for each in compat.PATHLIB_COPIES)
    assert bool(compat.PATHLIB_COPIES) == (sys.version_info < (3, 11))


def test_multiply_each():
    tensors = [torch.ones(2), torch.ones(1)]
    compat.multiply_each(tensors, 2)
    compat.multiply_each(tensors, torch.tensor(3.0))
    assert torch.cat(tensors).tolist() == [6, 6, 6]


def test_a_modules_own_tensors():
    (norm := nn.BatchNorm1d(1)).register_buffer("cache", torch.ones(1), persistent=False)
    norm.child = nn.BatchNorm1d(1)
    assert compat.own_parameters(norm) == builtin.own_parameters(norm) == dict(norm.named_parameters(recurse=False))
    assert dict(compat.own_buffers(norm)) == dict(norm.named_buffers(recurse=False))
    assert list(compat.non_persistent_buffers(norm)) == ["cache"]


def test_convert_tensors():
    compat.convert_tensors(model := nn.Sequential(nn.BatchNorm1d(1)), torch.Tensor.double)
    assert {each.dtype for each in model.state_dict().values()} == {torch.float64}


def test_reset_method():
    nn.init.zeros_((attention := nn.MultiheadAttention(2, 1)).in_proj_weight)
    compat.reset_method(attention)()
    assert attention.in_proj_weight.all()
    assert compat.reset_method(nn.Tanh()) is None


def test_is_state_dict():
    assert compat.is_state_dict(state := nn.Linear(1, 1).state_dict())
    assert not compat.is_state_dict(dict(state))


def test_loader_iterator():
    assert isinstance(iter(DataLoader(range(2))), compat.LoaderIterator)


def test_forget_workers():
    first = iter(loader := DataLoader(range(2), num_workers=1, persistent_workers=True))
    assert iter(loader) is first
    compat.forget_workers(loader)
    assert iter(loader) is not first


@pytest.mark.parametrize(
    ("module", "queue", "order"),
    [(compat, compat.after_backward, ["outer", "end"]), (builtin, builtin.queue_callback, ["end", "outer"])],
)
def test_callbacks_and_numbers_of_nested_backwards(module, queue, order):
    def hook(name, _):
        numbers.append(module.current_backward())
        queue(lambda: events.append("end")) if name == "inner" else events.append(name)

    events, numbers, x, weight = [], [], torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: hook("outer", gradient))
    weight.register_hook(lambda gradient: hook("inner", gradient))
    checkpoint(lambda x: x * weight, x * 2, use_reentrant=True).backward()
    assert events == order
    assert len({*numbers, -1}) == 3
    assert module.current_backward() == -1


def test_trees():
    assert builtin.tree_leaves(builtin.tree_map(abs, {"a": [-1], "b": (-2,)})) == [1, 2]
    assert builtin.tree_map_only(int, abs, [-1, -2.0]) == [1, -2.0]


def test_vendor_device_type():
    source = "import torch, builtin_plugins.compat as c; torch.utils.rename_privateuse1_backend('npu'); "
    assert run("python", "-c", source + "print(c.vendor_device_type())").stdout == "npu\n"


def test_preload_compiler():
    builtin.preload_compiler()
    assert "torch._dynamo" in sys.modules


def test_gradient_hooks():
    handle = (x := torch.ones(1, requires_grad=True)).register_hook(abs)
    assert list((hooks := builtin.gradient_hooks(x)).values()) == [abs]
    handle.remove()
    assert not hooks


def test_has_chosen_inputs():
    seen, y = [], (x := torch.ones(1, requires_grad=True)) + 1
    y.grad_fn.register_prehook(lambda _: seen.append(builtin.has_chosen_inputs()))
    y.backward(), y.backward(inputs=[x]), torch.autograd.grad(y, x)
    assert seen == [False, True, True]


def test_module_hooks_and_versions():
    model = nn.Linear(1, 1)
    for kind in ("forward_pre", "forward", "load_state_dict_post"):
        getattr(model, f"register_{kind}_hook")(lambda *_: None)
    assert list(map(len, builtin.module_hooks(model))) == [1] * 3
    assert builtin.version_of(torch.ones(1).add_(1)) == 1
    assert builtin.version_of(torch.inference_mode()(torch.ones)(1)) == 0
    assert [builtin.writes_in_place(each) for each in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor)] == [1, 0]


@ranks.case(each=[{"mesh": "shard=2"}])
def test_the_insides_of_dtensor(rt):
    split = DTensor.from_local(local := torch.ones(1), rt.mesh["shard"], [Shard(0)])
    assert builtin.local_tensor(split).data_ptr() == local.data_ptr()
    assert builtin.local_tensor(local) is local
    builtin.set_local_tensor(split, local * 2)
    assert split.full_tensor().tolist() == [2, 2]
    assert builtin.root_of(split.device_mesh) is rt.mesh
    equal = DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("shard",))
    assert (split + 1).device_mesh is not equal
    builtin.forget_meshes()
    assert (DTensor.from_local(local, equal, [Shard(0)]) + 1).device_mesh is equal
    builtin.let_go_of_groups(equal)
    assert "ProcessGroup" not in repr(vars(equal))


@ranks.case(each=[{"mesh": "shard=2"}])
def test_before_post_backward(rt):
    block, seen = fully_shard(nn.Linear(2, 2), mesh=rt.mesh["shard"]), []
    builtin.before_post_backward(block, lambda shard=block.weight: seen.append(shard.grad))
    block(torch.ones(2)).sum().backward()
    assert (seen, block.weight.grad.full_tensor().sum()) == ([None], 4)


@ranks.case(each=[{"mesh": "shard=2"}])
def test_the_insides_of_fully_shard(rt):
    block = fully_shard(nn.Linear(2, 2), mesh=(mesh := rt.mesh["shard"]), reshard_after_forward=True)
    shards, x = list(block.parameters()), torch.ones(2, requires_grad=True)
    assert (list(map(id, builtin.shards_of(block))), builtin.data_meshes_of(block)) == (list(map(id, shards)), [mesh])
    assert sum(map(builtin.is_fsdp_attribute, vars(block))) == 3
    assert len(builtin.tensors_with_gradients({"a": [x, x.detach()], "b": mock.Mock(value=x)})) == 1
    builtin.remove_fsdp_hooks(block)
    assert not any(builtin.module_hooks(block)[:2])
    builtin.set_local_tensor(block.bias, torch.ones(1))
    builtin.refresh_shards(block)
    args, _ = builtin.begin_forward(block, block, (x,), {})
    assert block.state_dict()["bias"].tolist() == [1, 1]
    (gathered := block.bias).grad = torch.ones(2)
    builtin.end_forward(block, block(*args))
    assert block.weight is shards[0]
    seen, other = [], torch.ones(1, requires_grad=True)
    other.register_hook(lambda _: builtin.begin_backward(block) or seen.append(block.bias is gathered))
    other.backward()
    assert (seen, shards[1].grad is None) == ([True], False)
    builtin.begin_forward(block, block, (x,), {})
    gathered.grad = torch.ones(2)
    builtin.reset_after_error(block)
    assert (block.weight is shards[0], gathered.grad) == (True, None)


@ranks.case
def test_count_collectives(rt):
    group, before = dist.new_group([0, 1]), builtin.count_collectives()
    dist.all_reduce(torch.ones(1), group=group)
    assert sorted(count - before[name] for name, count in builtin.count_collectives().items())[-2:] == [0, 1]


def test_the_agents_overridden_methods_exist():
    """tests/launch runs the rest of it, in every launch."""
    agent = builtin.agent_base()
    overridden = [name for name in vars(agent) if name[0] == "_" != name[1]]
    assert len(overridden) >= 4
    assert all(hasattr(agent.__base__, name) for name in overridden)


def test_the_default_groups_store_timeout_and_abort():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1, timeout=timedelta(0, 7))
    builtin.default_store().set("key", "value")
    assert (store.num_keys() > 0, builtin.timeout_of_world(torch.device("cpu"))) == (True, 7)
    builtin.abort_groups()
    assert not dist.is_initialized()


def test_stop_heartbeats():
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

    handler = object.__new__(DynamicRendezvousHandler)
    handler._keep_alive_timer = timer = mock.Mock()
    builtin.stop_heartbeats(handler)
    timer.cancel.assert_called_once()


def test_architecture_flags():
    """A build for the CPU lacks the function, but its Python code still shows the name."""
    [name] = re.findall(r"torch\._C\.\w+\(\)", inspect.getsource(cuda.architecture_flags))
    assert name in inspect.getsource(torch.cuda.get_arch_list)


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    trees = {path: list(ast.walk(ast.parse(path.read_text()))) for path in SOURCES if path.name != "compat.py"}
    nodes = [node for tree in trees.values() for node in tree]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    ours |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours |= {"_exit", "_asdict", "_fields", "_make", "_replace", "_getframe", "_current_frames"}  # Python's own
    ours |= {"_shutdown", "_run_exitfuncs"}
    found = []
    for path, tree in trees.items():
        for node in tree:
            names = [node.attr] if isinstance(node, ast.Attribute) and node.attr not in ours else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                dotted = [f"{getattr(node, 'module', None) or ''}.{each.name}".lstrip(".") for each in node.names]
                names = [part for each in dotted if each.startswith("torch") for part in each.split(".")]
            found += [f"{path.relative_to(ROOT)}:{node.lineno} {name}" for name in names if is_private(name)]
    assert not found


def test_loads_in_its_own_way():
    assert [compat.loads_in_its_own_way(each) for each in (nn.Linear(1, 1), nn.BatchNorm1d(1))] == [False, True]


def test_before_threads_end():
    source = "import concurrent.futures as f, core._utils.compat as c; pool = f.ThreadPoolExecutor()\n"
    assert run("python", "-c", f"{source}c.before_threads_end(lambda: pool.submit(print, 1).result())").stdout == "1\n"
