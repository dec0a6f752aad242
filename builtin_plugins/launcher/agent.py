"""The launcher: torchelastic's agent, set up to fork the ranks and to leave the report of a failure to us."""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousError

import core
from builtin_plugins import compat
from builtin_plugins.distributed.rendezvous import leave_last
from builtin_plugins.distributed.watchdog import encode_error, read_error
from builtin_plugins.launcher.output import Output
from builtin_plugins.launcher.rank import LOGGERS, STACK_SIGNAL, RankMain, stack_file
from builtin_plugins.launcher.rendezvous import OneMachine, choose_rendezvous

# How long ranks get to end by themselves before they are killed.
_AFTER_FAILURE, _AFTER_INTERRUPT = 0.3, 1.5


class _Agent(compat.agent_base()):  # type: ignore[misc]
    """Starts, watches and ends the ranks. torch's own agent would give the others 30 s after one has failed."""

    def __init__(self, main: RankMain, rendezvous: OneMachine, strategy: core.Strategy) -> None:
        self._main, self._job, self._handler, self._timeout = main, main.job, rendezvous, strategy.config.timeout
        ranks = strategy.config.device_count or 1
        self._output = Output(main.folder, ranks * rendezvous.max_nodes > 1, main.job.log_dir, main.job.is_stopping)
        self._ranks: dict[int, Any] = {}
        self._done_at: float | None = None
        self.failure: core.RankError | None = None
        # Not `elastic_launch`: its configuration asks torch.cuda a question, after which a fork cannot use the GPU.
        spec = WorkerSpec(
            role="rank",
            local_world_size=ranks,
            entrypoint=main.main,
            rdzv_handler=rendezvous,
            max_restarts=main.job.max_restarts,
            monitor_interval=0.001,  # the waiting is in `monitor_ranks`
        )
        super().__init__(spec, DefaultLogsSpecs(os.devnull), start_method="spawn" if main.stdin is None else "fork")

    def start_ranks(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self._job.is_stopping():
            raise SystemExit(128 + signal.SIGTERM)
        self.failure = self._done_at = None
        self._main.streams.clear()
        self._main.streams.update(self._output.open(worker.global_rank for worker in worker_group.workers))
        pids: dict[int, Any] = super().start_ranks(worker_group)
        processes = {process.pid: process for process in self.processes()}
        self._ranks = {worker.global_rank: processes[pids[worker.local_rank]] for worker in worker_group.workers}
        return pids

    def monitor_ranks(self, worker_group: WorkerGroup) -> RunResult:
        self._output.carry(0.02 if self._handler.nodes == 1 else 0.1)
        if self._output.has_lost_reader:
            raise BrokenPipeError
        self.failure = self._find_failure()
        if not self.failure:
            done = self._all_done()
            return RunResult(*([WorkerState.SUCCEEDED, dict.fromkeys(self._ranks)] if done else [WorkerState.HEALTHY]))
        if self.failure.rank in self._ranks and (log := self._output.log_of(self.failure.rank)):
            log.write(f"{self.failure}\n".encode(errors="backslashreplace"))
        if self._job.is_stopping() or self._handler.loss_message():
            self.restarts_left = 0
        if left := self.restarts_left:
            count = f"{self._job.max_restarts - left + 1} of {self._job.max_restarts}"
            print(f"core: {self.failure}\ncore: Starting the ranks again ({count}).", file=sys.stderr, flush=True)
        return RunResult(WorkerState.FAILED)

    def _find_failure(self) -> core.RankError | None:
        """Return the first cause of a failure that any launcher knows of, and end the ranks if there is one."""
        round_store, loss = self._handler.round_store, self._handler.loss_message()
        failed = [(rank, process.exitcode) for rank, process in self._ranks.items() if process.exitcode]
        verdict = (
            core.RankError(loss, 0) if loss else read_error(round_store, "verdict") if self._handler.nodes > 1 else None
        )
        if not failed and not verdict:
            return None
        stacks = "" if loss else self._stacks_of_silent_ranks()
        local_cause = self._job.explain(*min(failed, key=lambda each: each[1])) if failed else None
        if local_cause and not verdict:
            local_cause = read_error(round_store, "hang") or local_cause
            round_store.compare_set("verdict", "", encode_error(local_cause))
            verdict = read_error(round_store, "verdict")
        self.end_ranks()
        self._job.explain(0, 0)  # forget what the others have reported since
        assert verdict is not None
        return core.RankError(f"{verdict}{stacks}", verdict.rank, verdict.exit_code)

    def _stacks_of_silent_ranks(self) -> str:
        """Get by a signal the stacks of ranks that cannot answer, as they have no runtime yet or hold the GIL."""
        silent = (
            json.loads(self._handler.round_store.get("silent")) if self._handler.round_store.check(["silent"]) else []
        )
        text = ""
        for rank in [rank for rank in silent if rank in self._ranks and self._ranks[rank].is_alive()][:3]:
            os.kill(self._ranks[rank].pid, STACK_SIGNAL)
            time.sleep(0.2)
            if (path := Path(stack_file(self._main.folder, rank))).exists() and (stack := path.read_text()):
                lines = stack.split("\n\n")[-1].splitlines()[1:]  # the main thread comes last, its innermost call first
                own = [line for line in lines[:8] if os.path.dirname(core.__file__) not in line]
                launcher = next((at for at, line in enumerate(own) if __name__.partition(".")[0] in line), None)
                text += "\n".join([f"\nRank {rank} is at:", *reversed(own[:launcher])])
        return text

    def _all_done(self) -> bool:
        """Return whether the ranks of all machines have ended.

        Launchers end together, so that all have the job's exit code, and the store outlasts every rank.
        """
        if any(process.exitcode is None for process in self._ranks.values()):
            return False
        done = self._handler.round_store.add("done", int(self._done_at is None))
        self._done_at = self._done_at or time.monotonic()
        return done == self._handler.nodes or time.monotonic() - self._done_at > self._timeout

    def end_ranks(self, death_sig: signal.Signals = signal.SIGTERM, *args: Any, **kwargs: Any) -> None:
        relayed = _signal_that_raised(sys.exc_info()[1])  # the relay has sent that signal to the ranks already
        sign = relayed or death_sig
        deadline = time.monotonic() + (_AFTER_INTERRUPT if relayed else _AFTER_FAILURE)
        self._output.drops_stalled_readers = sign != signal.SIGTERM
        try:
            if sign != signal.SIGTERM and self._handler.nodes > 1 and not self._handler.loss_message():
                text = f"The launcher on {socket.gethostname()} was ended by {sign.name}."
                self._handler.round_store.compare_set(
                    "verdict", "", encode_error(core.RankError(text, min(self._ranks, default=0), -sign))
                )
            for process in () if relayed else multiprocessing.active_children():
                os.kill(process.pid or 0, sign)
            while multiprocessing.active_children() and time.monotonic() < deadline:
                self._output.carry(0.01)
        finally:
            for process in multiprocessing.active_children():
                process.kill()
            super().end_ranks(signal.SIGKILL)  # which also ends threads of torch's that would keep this process alive
        self._output.close()

    def leave(self) -> None:
        rendezvous = self._handler
        rendezvous.shutdown()
        if rendezvous.nodes > 1 and not rendezvous.loss_message():
            leave_last(rendezvous.round_store, rendezvous.serves, rendezvous.nodes)


def _signal_that_raised(error: BaseException | None) -> signal.Signals | None:
    if isinstance(error, SystemExit):
        return next((sign for sign in (signal.SIGHUP, signal.SIGQUIT) if error.code == 128 + sign), None)
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else None


def _allow_open_files(ranks: int) -> None:
    """Raise the limit on open files to fit each rank's pipes, its log and its connections to the store."""
    needed, (soft, hard) = 12 * ranks + 128, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise core.CoreError(f"{ranks} ranks need {needed} open files, and the limit is {hard}. Raise `ulimit -n`.")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def launch(job: core.Job, strategy: core.Strategy) -> None:
    fork = strategy.accelerator.fork_safe and sys.platform == "linux"
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    _allow_open_files(strategy.config.device_count or 1)
    rendezvous = choose_rendezvous(job, strategy)
    if fork:
        compat.preload_compiler()
    gc.freeze()  # collecting torch's objects would copy their pages in each rank, and delay the launcher's exit
    if "triton" in sys.modules:  # at exit it would list its frozen objects as leaks, after the job's last words
        atexit.register(gc.unfreeze)
    folder = tempfile.mkdtemp(prefix="core-ranks-")
    try:
        agent = _Agent(RankMain(job, os.dup(0) if fork else None, folder), rendezvous, strategy)
        try:
            agent.run()
        finally:
            with contextlib.suppress(DistError):
                agent.leave()
    except (DistError, RendezvousError) as error:
        raise core.CoreError(rendezvous.loss_message() or f"The launchers have lost touch: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if agent.failure:
        raise agent.failure
