"""`core.launch`: run a function on every local rank, from a clean process."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
from attrs import frozen

from core._contracts.config import FLAG_SETTINGS, Launch, parse_settings, resolve
from core._contracts.errors import CoreError, RankError, UsageError, describe, warn
from core._contracts.strategy import Strategy
from core._launch import signals
from core._launch.jobs import job_folder, launched_rank, run_job
from core._plugins.selection import Selection
from core._utils.processes import die_with_parent, handling

T = TypeVar("T")

# The caller's import path comes first: its `core`, and the modules that its function refers to, are found by it.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from core._launch.function import serve; serve(sys.argv[1])"


def launch(fn: Callable[..., T], /, *args: Any, **settings: Any) -> list[T]:
    """Run `fn(rt, *args)` on every rank of this machine, each with a `Runtime` of its own.

    The ranks come from a clean process, so this works from a notebook and whatever the caller has done with torch.
    `fn`, `args` and the results travel by value. Under torchrun or a scheduler, where the ranks exist already, `fn`
    runs in this process.

    Args:
        fn: Any function that cloudpickle can carry, lambdas and notebook functions included.
        *args: Its arguments after the runtime. Tensors arrive on the CPU.
        **settings: Those of `Runtime`. Unset, `devices` is all of them, or 1 on the CPU.

    Returns:
        The results in rank order, with their tensors on the CPU.

    Raises:
        RankError: A rank failed, or returned something sharded. It has `.rank`, the exception as `.error`, and its
            traceback in the message.
        CoreError: A setting is not valid, or something cannot be pickled.
    """
    if not callable(fn):
        raise UsageError(f"launch takes a function first, not a {type(fn).__name__}. Pass `fn`, not `fn(...)`.")
    if has_ranks(selection := plan(settings)):
        return [pickle.loads(_call(settings, fn, args)[1])]
    results: list[T] = start_ranks(selection, settings, _call, fn, args)
    return results


def _environ() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != Launch.VARIABLE}


def plan(settings: Mapping[str, Any]) -> Selection:
    environ = _environ()
    return Selection(resolve(settings, environ), environ).choose(launching=True)


def has_ranks(selection: Selection) -> bool:
    """Return whether this process is one of several ranks that something else has started."""
    return selection.environment.creates_processes_externally and selection.environment.world_size > 1


def start_ranks(
    selection: Selection, settings: Mapping[str, Any], main: Callable[..., tuple[int, bytes]], *args: Any
) -> list[Any]:
    """Run `main(settings, *args)` in new ranks. It returns its rank and its pickled result."""
    selection.check_not_alone()
    for notice in selection.warnings():
        warn(notice)
    with job_folder() as folder:
        Path(folder, "settings").write_bytes(_pickle(settings, "A setting", settings.get("plugins") or ()))
        Path(folder, "call").write_bytes(_pickle((main, args), "The function or an argument", args[:1]))
        command, received = [sys.executable, "-c", _BOOTSTRAP, folder, *map(str, sys.path)], list[int]()
        code = _wait(subprocess.Popen(command, env=_environ()), received)
        if received and (code or Path(folder, "error").exists()):  # no orderly stop, so the signal ends the caller too
            signal.raise_signal(received[0])
        if Path(folder, "error").exists():
            error = pickle.loads(Path(folder, "error").read_bytes())
            if isinstance(error, RankError):
                with contextlib.suppress(Exception):  # many exceptions cannot be rebuilt from their pickle
                    error.error = pickle.loads(Path(folder, f"raised-{error.rank}").read_bytes())
            raise error
        results = sorted(Path(folder).glob("result-*"), key=lambda path: int(path.name.partition("-")[2]))
        if code:
            raise CoreError(f"The launcher ended with code {code} before its ranks did. See its output above.")
        ranks = (selection.config.device_count or 1) // selection.strategy.devices_per_rank
        if len(results) < ranks:
            rank = next(rank for rank in range(ranks) if Path(folder, f"result-{rank}") not in results)
            raise RankError(
                f"Rank {rank} exited before the function returned. Return instead of calling exit.", rank, 0
            )
        return [pickle.loads(path.read_bytes()) for path in results]


def _wait(launcher: subprocess.Popen[bytes], received: list[int]) -> int:
    def pass_on(sign: int, frame: object) -> None:
        received.append(sign)
        launcher.send_signal(sign)

    try:
        with handling(pass_on):
            return launcher.wait()
    except BaseException:  # Ctrl-C, or a notebook's interrupt, which reaches this process alone
        launcher.send_signal(signal.SIGINT)
        try:
            launcher.wait(5)
        except subprocess.TimeoutExpired:
            launcher.kill()
            launcher.wait()
        raise


def serve(folder: str) -> None:
    """Launch the ranks from this clean process. Only they unpickle the call, which may start threads or a device."""
    die_with_parent()
    try:
        settings = pickle.loads(Path(folder, "settings").read_bytes())
        selection = Selection(resolve(settings, os.environ), os.environ).choose(launching=True)
        flags = parse_settings({name: value for name, value in settings.items() if name in FLAG_SETTINGS})
        run_job(selection, flags, _Task(folder), folder, tracebacks=True, grace=signals.parse_grace(None, os.environ))
    except CoreError as error:
        Path(folder, "error").write_bytes(pickle.dumps(error))
    except KeyboardInterrupt:
        sys.exit(130)


@frozen
class _Task:
    folder: str

    def __call__(self) -> None:
        settings = pickle.loads(Path(self.folder, "settings").read_bytes())
        main, args = pickle.loads(Path(self.folder, "call").read_bytes())
        try:
            rank, result = main(settings, *args)
        except Exception as error:
            with contextlib.suppress(CoreError):
                Path(self.folder, f"raised-{launched_rank.get()}").write_bytes(_pickle(error, "The exception"))
            raise
        Path(self.folder, f"result-{rank}").write_bytes(result)


def _call(settings: Mapping[str, Any], fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[int, bytes]:
    from core._runtime import Runtime

    with Runtime(**settings) as runtime:
        return runtime.global_rank, _pickle(fn(runtime, *args), "The function's result", strategy=runtime.strategy)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Moves tensors to the CPU, and refuses those of which `strategy` gives this rank only a part."""

    def __init__(self, file: io.BytesIO, strategy: Strategy | None) -> None:
        super().__init__(file)
        self._strategy = strategy

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and self._strategy and isinstance(item, torch.nn.Module | torch.Tensor):
            tensors = item.parameters() if isinstance(item, torch.nn.Module) else [item]
            if any(self._strategy.local_shard(tensor) is not None for tensor in tensors):
                raise CoreError(
                    f"The function's result holds a {type(item).__name__} that is sharded over the ranks, so this rank "
                    "has only a part of it. Return whole weights instead, on every rank: "
                    "`with rt.unsharded(model): return model.state_dict()`. Or write them with rt.save."
                )
        if torch and isinstance(item, torch.Tensor) and not item.is_meta and (not item.is_cpu or item.grad_fn):
            plain = item.detach().cpu()
            if isinstance(item, torch.nn.Parameter):
                return torch.nn.Parameter, (plain, item.requires_grad)
            return torch.Tensor.detach, (plain,)
        return super().reducer_override(item)


def _pickle(value: Any, what: str, code: Any = (), strategy: Strategy | None = None) -> bytes:
    """Pickle with tensors on the CPU. Modules of `code` that a new process could not import go along too."""
    names = {item.__name__ if isinstance(item, type(sys)) else getattr(item, "__module__", None) for item in code}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[name] for name in names if name in sys.modules and not _importable(name)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO(), strategy).dump(value)
    except CoreError:
        raise
    except Exception as error:
        raise CoreError(
            f"{what} cannot be sent between processes ({describe(error)}). "
            "Pass plain data, and make open files, locks and prepared loaders inside the function."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _importable(name: str) -> bool:
    top = name.partition(".")[0]
    return top in sys.builtin_module_names or PathFinder.find_spec(top) is not None
