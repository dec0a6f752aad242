"""Ranks that stay up and run one program after another, since starting them takes longer than a hundred programs."""

import contextlib
import os
import pickle
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener, wait

import mutants
import psutil
import pytest
import torch
from programs import run_stint

import core


def serve(rt, address):
    """Each program's Runtime adopts the process group of this one, whose watchdog reports a hang."""
    torch.set_num_threads(1)
    with Client(address) as line:
        line.send(os.getpid())
        while request := line.recv():
            mutant, arguments = request
            try:
                with pytest.MonkeyPatch.context() as patch:
                    mutants.apply(mutant, patch)
                    line.send_bytes(pickle.dumps(run_stint(*arguments)))
            except Exception:
                line.send({"crash": traceback.format_exc()})
                return


class Servers(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder, self.lines = self.enter_context(tempfile.TemporaryDirectory()), {}
        self.processes = {}
        self.pool = self.enter_context(ThreadPoolExecutor(16))
        self.callback(lambda: [self.stop(size) for size in list(self.lines)])

    def start(self, size):
        with Listener(backlog=size) as listener:
            launched = self.pool.submit(core.launch, serve, listener.address, devices=size, timeout=20)
            lines = [listener.accept() for _ in range(size)]
        self.lines[size], self.processes[size] = (launched, lines), [psutil.Process(line.recv()) for line in lines]

    def stop(self, size):
        launched, lines = self.lines.pop(size)
        for line in lines:
            with contextlib.suppress(OSError), line:
                line.send(None)
        return launched.exception()

    def run(self, size, mutant, *arguments):
        """Each rank's outcome."""
        if size not in self.lines:
            self.start(size)
        outcomes, lines = [], self.lines[size][1]
        with contextlib.suppress(EOFError, OSError):
            for line in lines:
                line.send((mutant, arguments))
            while lines:
                ready = wait(lines)
                outcomes += [line.recv() for line in ready]
                lines = [line for line in lines if line not in ready]
                # A rank that stops alone leaves the others waiting for it, as no launcher ends them here.
                if any("crash" in each or each["stop"] for each in outcomes) and lines and not wait(lines, 1):
                    break
        crashes = [each["crash"] for each in outcomes if "crash" in each]
        has_stopped = any(each.get("stop") for each in outcomes)
        if crashes or len(outcomes) < size or (has_stopped and not all(each["stop"] for each in outcomes)):
            error = self.kill(size)
            if not mutant and (crashes or not has_stopped):
                pytest.fail("\n".join([*crashes, str(error), *map(str, arguments)]), pytrace=False)
            return [] if mutant else [each for each in outcomes if each["stop"]]
        return outcomes

    def kill(self, size):
        for process in self.processes.pop(size):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return self.stop(size)
