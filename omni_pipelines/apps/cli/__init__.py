"""The `omni` command. Its modules import torch only once a command runs, so that `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial, reduce
from importlib.metadata import version
from operator import or_
from typing import Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.batch import Batch
from omni_pipelines.apps.cli.chat import Chat
from omni_pipelines.apps.cli.check import Check
from omni_pipelines.apps.cli.comfyui import Comfyui
from omni_pipelines.apps.cli.demo import Demo
from omni_pipelines.apps.cli.export import Export
from omni_pipelines.apps.cli.generate import Generate
from omni_pipelines.apps.cli.help import command_help, overview
from omni_pipelines.apps.cli.info import Info
from omni_pipelines.apps.cli.reject import Reject
from omni_pipelines.apps.cli.serve import Serve
from omni_pipelines.apps.cli.setting_flags import flag_names
from omni_pipelines.apps.cli.train import Train
from omni_pipelines.apps.cli.tune_cache import TuneCache
from omni_pipelines.spec.errors import Message

COMMANDS: dict[str, Any] = {
    "generate": Generate,
    "batch": Batch,
    "reject": Reject,
    "export": Export,
    "train": Train,
    "tune-cache": TuneCache,
    "demo": Demo,
    "serve": Serve,
    "comfyui": Comfyui,
    "chat": Chat,
    "info": Info,
    "check": Check,
}
_HELP_FLAGS = {"-h", "--help"}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    before_positionals = words[: words.index("--")] if "--" in words else words
    if words == ["--version"]:
        print("omni-pipelines", version("omni-pipelines"))
    elif not words or words[0] in _HELP_FLAGS:
        print(overview(COMMANDS))
    elif words[0] in COMMANDS and _HELP_FLAGS.intersection(before_positionals):
        print(command_help(words[0], COMMANDS[words[0]]))
    else:
        return _run(parse(words))
    return 0


def parse(words: Sequence[str]) -> Any:
    config = (tyro.conf.DisallowNone,)
    if words[0] in COMMANDS:  # Alone, so that an error suggests only this command's flags.
        return tyro.cli(COMMANDS[words[0]], prog=f"omni {words[0]}", args=words[1:], config=config)
    any_command: Any = reduce(or_, COMMANDS.values())
    return tyro.cli(any_command, prog="omni", args=words, config=config)


def _run(command: Any) -> int:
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
        print("omni:", *getattr(error, "__notes__", ()), _worded_with_flags(error, command), file=sys.stderr)
        return 1


def _worded_with_flags(error: Exception, command: Any) -> str:
    # An `ArgumentError` is a message, and an error of a built-in class may hold one.
    message = next((part for part in (error, *error.args) if isinstance(part, Message)), None)
    return str(error) if message is None else message.render(flag_names(type(command)))
