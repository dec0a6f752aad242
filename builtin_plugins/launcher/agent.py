"""The launcher's side: torchelastic's agent, set up to fork the ranks and to leave the explaining to us."""

from __future__ import annotations

import importlib
import logging
import multiprocessing
import os
import signal
import sys

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException

import core
from builtin_plugins.launcher.rank import LOGGERS, RankMain
from builtin_plugins.launcher.rendezvous import OneMachine


class _Agent(LocalElasticAgent):
    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # Ranks end by exiting, as scripts do. The agent expects a returned value, and would wait for it for ever.
        gone = not multiprocessing.active_children()
        result: RunResult = super()._monitor_workers(worker_group)
        if gone and result.state == WorkerState.HEALTHY:
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(each.global_rank for each in worker_group.workers))
        return result


def launch(job: core.Job, strategy: core.Strategy) -> None:
    fork = strategy.accelerator.fork_safe and sys.platform == "linux"
    if fork:
        importlib.import_module("torch._dynamo")  # every optimizer imports it, which takes as long as torch itself
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Not `elastic_launch`: its configuration asks torch.cuda a question, after which a fork cannot use the GPU.
    spec = WorkerSpec(
        role="rank",
        local_world_size=strategy.config.device_count or 1,
        entrypoint=RankMain(job, stdin=os.dup(0) if fork else None).main,
        rdzv_handler=OneMachine(strategy.config.timeout),
        max_restarts=0,
        monitor_interval=0.02,
    )
    agent = _Agent(spec, DefaultLogsSpecs(os.devnull), start_method="fork" if fork else "spawn")
    try:
        result = agent.run()
    except SignalException as ending:
        if ending.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + ending.sigval) from None
    for rank, failure in result.failures.items():
        raise core.RankError(f"Rank {rank} failed.", rank, failure.exitcode)
