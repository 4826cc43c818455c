"""The `omni` command. Its modules import torch only once a command runs, so that `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.batch import Batch
from omni_pipelines.apps.cli.chat import Chat
from omni_pipelines.apps.cli.check import Check
from omni_pipelines.apps.cli.comfyui import Comfyui
from omni_pipelines.apps.cli.demo import Demo
from omni_pipelines.apps.cli.export import Export
from omni_pipelines.apps.cli.generate import Generate
from omni_pipelines.apps.cli.info import Info
from omni_pipelines.apps.cli.reject import Reject
from omni_pipelines.apps.cli.serve import Serve
from omni_pipelines.apps.cli.train import Train
from omni_pipelines.apps.cli.tune_cache import TuneCache

COMMANDS: dict[str, type] = {
    "generate": Generate,
    "batch": Batch,
    "reject": Reject,
    "export": Export,
    "demo": Demo,
    "serve": Serve,
    "comfyui": Comfyui,
    "train": Train,
    "chat": Chat,
    "info": Info,
    "check": Check,
    "tune-cache": TuneCache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.cli(
        Generate | Batch | Reject | Export | Demo | Serve | Comfyui | Train | Chat | Info | Check | TuneCache,
        prog="omni",
        description="Run NVIDIA's Cosmos3 models.",
        args=arguments,
        config=(tyro.conf.DisallowNone,),
    )
    try:
        with warnings.catch_warnings():
            say_once = cache(partial(print, "omni: warning:", file=sys.stderr))
            warnings.showwarning = lambda message, *_, **__: say_once(str(message))
            return command.run()
    except KeyboardInterrupt:
        print("omni: stopped", file=sys.stderr)
        return 130
    except (ValueError, OSError, FloatingPointError, ImportError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not omni_pipelines.is_out_of_memory(error):
            raise
        print("omni:", *getattr(error, "__notes__", ()), error, file=sys.stderr)
        return 1
