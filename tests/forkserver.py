"""Start Python programs by forking a process that has imported torch, which spares each start several CPU seconds.

After `install()`, a `subprocess.Popen` of `core ...`, `python script.py`, `python -c ...` or `python -m core ...` is
such a fork, in this virtual environment and in those of `installs.Venv`. It gets the caller's environment, working
directory and streams, and becomes the caller's own child, so signals and exit codes need no relay. Other programs start
as usual, and so do all in a test that is marked `cold`.

The server belongs to the process that has started it, and ends when that closes its socket. Run as a program, this file
is the server.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import io
import multiprocessing.util
import os
import pickle
import pkgutil
import py_compile
import runpy
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import types
from importlib.util import find_spec
from pathlib import Path

BIN = Path(sys.executable).parent
PRELOADED = (
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "psutil",
    "pytest",
)
PACKAGES = ("core", "builtin_plugins")
# The server imports as much of these as the tests have imported.
LIBRARIES = ("transformers", "peft", "datasets", "sklearn", "torchao")
# Python, the loader or torch reads these at start-up, so a fork cannot have other values than the server.
READ_AT_START = ("LD_", "OMP_", "MKL_", "TORCH_", "PYTHON", "LC_", "LANG", "HF_")
_SET_SUBREAPER, _GET_SUBREAPER, _MESSAGE_BYTES = 36, 37, 2**20

is_enabled = True
_server = None
_execute_child, _spawn = subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds


class Server:
    """The caller's end of a fork server."""

    def __init__(self, connection, pid, environ):
        self.connection, self.pid, self.environ = connection, pid, environ
        self.owner, self.lock = os.getpid(), threading.Lock()
        atexit.register(self.stop)

    @classmethod
    def start(cls):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with tempfile.TemporaryDirectory() as folder, theirs:
            # Under this name its frames are left out of reports, as those of `python -m` are.
            program = py_compile.compile(__file__, f"{folder}/forkserver.pyc", "<frozen runpy>", doraise=True)
            os.set_inheritable(theirs.fileno(), True)
            streams = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
            words = [sys.executable, program, str(theirs.fileno())]
            pid = os.posix_spawn(sys.executable, words, environ, file_actions=streams)
            theirs.close()
            assert ours.recv(1), "the fork server did not start"
        return cls(ours, pid, environ)

    def stop(self):
        if os.getpid() == self.owner:
            self.connection.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, 0)

    def can_serve(self, environ):
        names = {name for name in (*environ, *self.environ) if name.startswith(READ_AT_START)} - {"PYTHONPATH"}
        return os.getpid() == self.owner and all(environ.get(name) == self.environ.get(name) for name in names)

    def fork(self, words, environ, cwd, descriptors, new_session=False, preexec_fn=None):
        """Return the id of a new child of this process. `descriptors` maps its numbers to ours."""
        request = types.SimpleNamespace(
            python=words[0], words=words[1:], environ=dict(environ), cwd=os.path.abspath(cwd or ".")
        )
        request.numbers, request.new_session, request.preexec_fn = list(descriptors), new_session, preexec_fn
        request.libraries = [name for name in list(sys.modules) if name.partition(".")[0] in LIBRARIES]
        ours, theirs = socket.socketpair()
        with ours, self.lock, _adopting_orphans():
            with theirs:
                socket.send_fds(self.connection, [pickle.dumps(request)], [theirs.fileno(), *descriptors.values()])
            pid = int(ours.recv(32))
            assert self.connection.recv(1), "the fork server has ended"  # the process in between has gone
            ours.send(b"!")
            ours.recv(1)
        return pid


@contextlib.contextmanager
def _adopting_orphans():
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_SET_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_SUBREAPER, before.value, 0, 0, 0)


def _python_words(words):
    """Return the command line as one of `python`, or None for a program that is not forked."""
    program, *rest = map(os.fsdecode, words)
    folder, name = Path(program).parent, Path(program).name
    if folder != BIN and not any(folder.parent.glob("lib/*/site-packages/borrowed.pth")):
        return None
    if name == "core":
        return [str(folder / "python"), program, *rest]
    if not name.startswith("python") or not rest:
        return None
    is_module = rest[0] == "-m" and rest[1].partition(".")[0] in ("core", "pytest")
    return [program, *rest] if is_module or rest[0] == "-c" or rest[0].endswith(".py") else None


_starting = threading.Lock()


def _server_for(environ):
    global _server
    with _starting:
        _server = _server or Server.start()
    return _server if _server.can_serve(environ) else None


def _fork_or_execute(*arguments):
    call = types.SimpleNamespace(**inspect.signature(_execute_child).bind(*arguments).arguments)
    environ = os.environ if call.env is None else call.env
    is_plain = is_enabled and isinstance(call.args, list | tuple) and not call.shell
    if not (is_plain and (words := _python_words(call.args)) and (server := _server_for(environ))):
        return _execute_child(*arguments)
    streams = (call.p2cread, call.c2pwrite, call.errwrite)
    descriptors = {number: number if given == -1 else given for number, given in enumerate(streams)}
    descriptors |= {number: number for number in call.pass_fds}
    call.self.pid = server.fork(words, environ, call.cwd, descriptors, call.start_new_session, call.preexec_fn)
    call.self._child_created = True
    call.self._close_pipe_fds(call.p2cread, call.p2cwrite, call.c2pread, call.c2pwrite, call.errread, call.errwrite)


def _fork_or_spawn(path, words, descriptors):
    """Stand in for multiprocessing's start of a process by the method `spawn`."""
    if "--multiprocessing-fork" in words and (ours := _python_words(words)) and (server := _server_for(os.environ)):
        return server.fork(ours, os.environ, None, {number: number for number in (0, 1, 2, *descriptors)})
    return _spawn(path, words, descriptors)


def install():
    if sys.platform == "linux":
        subprocess.Popen._execute_child = _fork_or_execute


def _imports_of_torch_xla():
    """Return the modules that torch_xla imports. It reads the environment at import, so only a copy may load it."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            importlib.import_module("torch_xla")
            writer.send([name for name in sys.modules if not name.startswith(("torch_xla", "_XLAC"))])
        finally:
            os._exit(0)
    writer.close()
    names = reader.recv()
    os.waitpid(pid, 0)
    return names


def _preload():
    for name in PRELOADED:
        importlib.import_module(name)
    if (os.environ.get("PJRT_DEVICE"), os.environ.get("TPU_SKIP_MDS_QUERY")) == ("CPU", "1") and find_spec("torch_xla"):
        for name in _imports_of_torch_xla():
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        assert "torch_xla" not in sys.modules
    for package in map(importlib.import_module, PACKAGES):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with contextlib.suppress(Exception):  # the test that needs it will say what is wrong
                importlib.import_module(module.name)


def _serve(connection):
    """Fork for each request. Returns in the new process only, with its request."""
    tried = set()
    while True:
        data, descriptors, *_ = socket.recv_fds(connection, _MESSAGE_BYTES, 64)
        if not data:
            os._exit(0)
        request = pickle.loads(data)
        for name in [name for name in request.libraries if name not in tried]:
            tried.add(name)
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        gc.freeze()
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)  # which leaves the new process to the caller
            connection.close()
            request.handshake, request.descriptors = socket.socket(fileno=descriptors[0]), descriptors[1:]
            return request
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(between, 0)
        connection.send(b"!")


def _take_over(request):
    """Give this process what `exec` would have, and wait until the caller is its parent."""
    import fcntl

    with request.handshake as handshake:
        if request.new_session:
            os.setsid()
        handshake.send(str(os.getpid()).encode())
        handshake.recv(1)
        handshake.send(b"!")
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(request.numbers) + 1) for descriptor in request.descriptors]
    for descriptor in request.descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request.numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.environ)
    if request.preexec_fn:
        request.preexec_fn()


def _start_afresh():
    """Redo those parts of start-up whose results differ from one process to the next."""
    is_buffered = not os.environ.get("PYTHONUNBUFFERED")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        file = open(number, "wb" if number else "rb", -1 if is_buffered or not number else 0, closefd=False)  # noqa: SIM115
        by_line = number == 2 or file.isatty()
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, write_through=not is_buffered)
        setattr(sys, name, stream), setattr(sys, f"__{name}__", stream)
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()
    tempfile.tempdir = None
    importlib.invalidate_caches()


def _fork_own_server(environ):
    """Keep a clean copy of this process, from which its own programs fork. In those, returns their request."""
    global _server
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        _server = Server(ours, pid, environ)
        install()
        multiprocessing.util.spawnv_passfds = _fork_or_spawn
        # A launcher must not take the copy for a process that a rank has left behind.
        process = sys.modules["psutil"].Process
        children = process.children
        process.children = lambda *args, **kwargs: [child for child in children(*args, **kwargs) if child.pid != pid]
        return None
    ours.close()
    for number in (0, 1, 2):
        os.dup2(null := os.open(os.devnull, os.O_RDWR), number)
        os.close(null)
    return _serve(theirs)


def _may_launch(python, words):
    """Return whether the program is likely to start others. torch_xla spawns its ranks, and so may a new plugin."""
    if "PJRT_DEVICE" in os.environ or Path(python).parent != BIN:
        return "--multiprocessing-fork" not in words
    if Path(words[0]).name in ("core", "-m"):
        return bool({"check", "verify", "pytest"} & set(words[1:3]))
    with contextlib.suppress(OSError):
        source = words[1] if words[0] == "-c" else Path(words[0]).read_text()
        return "launch(" in source or "assert_conforms(" in source
    return False


def _enter_environment(python):
    """Switch to a virtual environment that has this one's third-party packages, and a `core` of its own."""
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    del sys.path[sys.path.index(sysconfig.get_path("purelib")) :]
    sys.executable = python
    sys.prefix = sys.exec_prefix = str(Path(python).parent.parent)
    site.addsitedir(sysconfig.get_path("purelib", vars={"base": sys.prefix}))
    sys.modules["torch"]._import_device_backends()


def _run(words):
    """Run the program as `python` does for this command line."""
    main = types.ModuleType("__main__")
    extra = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:0] = extra
    if any(Path(path, "sitecustomize.py").exists() for path in extra):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    sys.modules["forkserver"], sys.modules["__main__"] = sys.modules["__main__"], main
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path.insert(0, os.getcwd())
        sys.modules.pop(f"{words[1]}.__main__", None)
        return runpy._run_module_as_main(words[1])
    if words[0] == "-c":
        source, name, folder, sys.argv = words[1], "<string>", "", ["-c", *words[2:]]
    else:
        main.__file__ = name = os.path.abspath(words[0])
        source, folder, sys.argv = Path(name).read_bytes(), os.path.dirname(os.path.realpath(name)), words
    sys.path.insert(0, folder)
    return exec(compile(source, name, "exec", dont_inherit=True), vars(main))


def _main():
    del sys.path[0]
    environ, connection = dict(os.environ), socket.socket(fileno=int(sys.argv[1]))
    gc.disable()
    _preload()
    # Python ends in order. The destructors of torch's libraries, which take longer than most programs, are left out.
    (libc := ctypes.CDLL(None)).on_exit(libc._exit, None)
    connection.send(b"!")
    request = _serve(connection)
    while True:
        _take_over(request)
        if not _may_launch(request.python, request.words) or not (inner := _fork_own_server(environ)):
            break
        request = inner
    gc.enable()
    _start_afresh()
    if Path(request.python).parent != BIN:
        _enter_environment(request.python)
    _run(request.words)


if __name__ == "__main__":
    _main()
