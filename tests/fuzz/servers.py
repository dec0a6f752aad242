"""Ranks that stay up and run one program after another, since starting them takes longer than a hundred programs."""

import contextlib
import pickle
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import mutants
import pytest
import torch
from programs import run_stint

import core


def serve(rt, address):
    """Each program's Runtime adopts the process group of this one, whose watchdog reports a hang."""
    torch.set_num_threads(1)
    with Client(address) as line:
        line.send(rt.global_rank)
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
        self.pool = self.enter_context(ThreadPoolExecutor(16))
        self.callback(lambda: [self.stop(size) for size in list(self.lines)])

    def start(self, size):
        with Listener(backlog=size) as listener:
            launched = self.pool.submit(core.launch, serve, listener.address, devices=size, timeout=20)
            lines = [listener.accept() for _ in range(size)]
        self.lines[size] = launched, sorted(lines, key=lambda line: line.recv())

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
        outcomes = []
        with contextlib.suppress(EOFError, OSError):
            for line in self.lines[size][1]:
                line.send((mutant, arguments))
            for line in self.lines[size][1]:
                outcomes.append(line.recv())
        crashes = [each["crash"] for each in outcomes if "crash" in each]
        if crashes or len(outcomes) < size:
            pytest.fail("\n".join([*crashes, str(self.stop(size))]), pytrace=False)
        return outcomes
