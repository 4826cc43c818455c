"""Real processes on the CPU, forked from one that has already spent ten seconds on importing torch and diffusers."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from torch.distributed import TCPStore

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["omni_pipelines.cosmos3.modes.image", "cache_dit", "peft", "matplotlib.figure"])


def _run(module, arguments, environment, folder, log):
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None  # so that TMPDIR is read again
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job would ignore
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv[1:] = arguments
    run = runpy.run_path if module.endswith(".py") else runpy.run_module
    run(module, run_name="__main__")


@contextmanager
def running(module, *arguments, environment=(), folder="."):
    """As `python -m`, or as `python` for a file. The process's `said()` gives its output so far."""
    with tempfile.NamedTemporaryFile() as log:
        given = (module, list(map(str, arguments)), dict(environment), Path(folder).resolve(), log.name)
        process = _CONTEXT.Process(target=_run, args=given)
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):  # for the server
            process.start()
        process.said = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()
            process.join()


def omni(*arguments, **options):
    return running("omni_pipelines.apps.cli", *arguments, **options)


def status_of(process):
    process.join(400)
    return process.exitcode


def run_ranks(count, *command):
    """As torchrun does it, except that its store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": _LOOPBACK}
    with ExitStack() as stack:
        ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        processes = [stack.enter_context(running(*command, environment=rank)) for rank in ranks]
        statuses, outputs = list(map(status_of, processes)), [process.said() for process in processes]
    assert statuses == [0] * count, "\n".join(output[-3000:] for output in outputs)
    return outputs
