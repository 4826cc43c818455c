"""Real processes on the CPU, forked from one that has already spent ten seconds on importing torch and diffusers."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["omni_pipelines.cosmos3.image", "cache_dit"])


def _run(module, arguments, environment, folder, log):
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None  # so that TMPDIR is read again
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job would ignore
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


@contextmanager
def running(module, *arguments, environment=(), folder="."):
    """As `python -m`. The process's `said()` gives its output so far."""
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
