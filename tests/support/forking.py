"""Runs a Python command in a fork of a process that has already imported vLLM.

Importing vLLM takes ten times as long as the rest of a tiny server's start, and each of a server's
processes does it. `launcher()` gives a stand-in for the `python` executable. It hands its
arguments, environment and open files to a fork server, and lives as long as the fork does.

The fork server has loaded no general plugin. So a fork, like a new process, has none of our
patches, and gets its configuration only through vLLM. vLLM's own new processes are forks too.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAUNCHER = "EAACD_TEST_PYTHON"  # the environment variable that has the launcher's path
# vLLM's GPU runner and our kernels, on the CPU.
INTERPRETER = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# A library reads each of these once, on import, so a command that sets one gets a new process.
READ_ON_IMPORT = ("PROMETHEUS_MULTIPROC_DIR",)
PRELOADED = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.preload",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.transformers",
)


@contextlib.contextmanager
def launcher():
    """Puts the launcher's path in the environment. Its fork servers end with this block."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ending:
        path = Path(folder, "python")
        command = shlex.join([sys.executable, "-IS", __file__, "launch", folder])
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o700)
        os.environ[LAUNCHER] = str(path)
        ending.callback(os.environ.pop, LAUNCHER)
        # Triton picks its interpreter on import, so each choice has a fork server of its own.
        for choice in ({"TRITON_INTERPRET": "0"}, INTERPRETER):
            server = _start_fork_server(folder, os.environ | choice)
            ending.enter_context(server)
            ending.callback(server.kill)
        yield


def python():
    """The executable for a command that imports vLLM. Outside the tests it is Python itself."""
    return os.environ.get(LAUNCHER, sys.executable)


def _launch(folder, arguments):
    if any(name in os.environ for name in READ_ON_IMPORT):
        os.execv(sys.executable, [sys.executable, *arguments])
    files = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_open(fd)]
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(_address(folder, os.environ))
    socket.send_fds(connection, [b"."], files)
    request = {"arguments": arguments, "env": dict(os.environ), "cwd": os.getcwd(), "files": files}
    connection.sendall(json.dumps(request).encode() + b"\n")
    for fd in files:
        os.close(fd)
    replies = connection.makefile()
    pid = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    os._exit(int(replies.read() or 1))  # a fork that crashed has sent no exit code


def _is_open(fd):
    return os.path.exists(f"/proc/self/fd/{fd}")


def _address(folder, env):
    return f"{folder}/interpret={env.get('TRITON_INTERPRET', 0)}"


def _start_fork_server(folder, env):
    env["OMP_NUM_THREADS"] = "1"  # OpenMP's threads would not survive a fork
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with socket.create_server(_address(folder, env), family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", __name__, "serve", folder, str(listener.fileno())]
        return subprocess.Popen(
            command, env=env, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )


def _serve(listener):
    """Returns only in a fork, with its connection and what importing added to the environment."""
    added = None
    # Standard input becomes readable when it closes, which it does even if pytest is killed.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if added is None:  # not before, since many tests start no server
            added = _import_vllm()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return socket.socket(fileno=_out_of_the_way(connection.detach())), added
    os._exit(0)


def _import_vllm():
    from tests.support import garbage, interpreter

    before = dict(os.environ)
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    garbage.take_over_freezing()
    garbage.freeze_survivors()
    gc.enable()

    from vllm import plugins
    from vllm.model_executor.models import registry

    assert not plugins.plugins_loaded
    if os.environ["TRITON_INTERPRET"] == "1":
        interpreter.speed_up()
    multiprocessing.set_executable(python())
    registry._SUBPROCESS_COMMAND[0] = python()
    return dict(os.environ.items() - before.items())


def _out_of_the_way(fd):
    """Moves a file above the numbers that the launcher's files have."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 900)
    os.close(fd)
    return moved


def _take_over(connection, added):
    """Gives this fork the launcher's files, environment and lifetime. Returns its arguments."""
    import torch

    os.setsid()
    _, files, _, _ = socket.recv_fds(connection, 1, 64)
    request = json.loads(connection.makefile().readline())
    for fd, number in zip([*map(_out_of_the_way, files)], request["files"], strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(added | request["env"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    torch._logging._init_logs()  # reads TORCH_LOGS
    connection.sendall(b"%d\n" % os.getpid())

    def end_with_the_launcher():
        with contextlib.suppress(ConnectionError):
            connection.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_launcher, daemon=True).start()
    return request["arguments"]


def _run(first, *rest):
    """Does what `python` does with these arguments."""
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = [*rest]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, os.path.dirname(first))
        runpy.run_path(first, run_name="__main__")


def _main(role, folder, *arguments):
    if role == "launch":
        _launch(folder, arguments)
    code = 1

    @atexit.register  # the first to be registered runs last
    def report():
        sys.stdout.flush()
        connection.sendall(b"%d" % code)
        os._exit(code)  # Python would take seconds to free the modules

    connection, added = _serve(socket.socket(fileno=int(arguments[0])))
    try:
        _run(*_take_over(connection, added))
        code = 0
    except SystemExit as stop:
        code = 1 if isinstance(stop.code, str) else int(stop.code or 0)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
