"""What `--judge` means: a model, the loaded model's reasoner, or a function of the user's."""

import re
import sys
from collections.abc import Sequence
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.judges import JudgeFunction, require_judgeable

REASONER = "reasoner"
_FUNCTION = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")


def names_code(name: str) -> bool:
    return name.endswith(".py") or _FUNCTION.fullmatch(name) is not None


def load_judge(
    name: str, *, ask: str | Sequence[str] | None = None, pipeline: Any = None, device: Any = None
) -> JudgeFunction:
    """`name` may run code, so it has to come from the command line, and never from a file or a request.

    Args:
        name: What `Judge.from_pretrained` takes, "reasoner", "module:function" or "file.py:function".
        pipeline: The Cosmos3 pipeline whose reasoner is meant.
    """
    ask = ask or None
    if function := _FUNCTION.fullmatch(name):
        if ask is not None:
            raise ArgumentError("`ask` is for a vision LLM, and the function {} takes no question.", name)
        return _imported(function["module"], function["name"])
    if name.endswith(".py"):
        raise ArgumentError("`judge` should name a function in that file, as in {}:score.", name)

    from omni_pipelines.judging.judge import Judge  # It imports torch, which `omni --help` does without.

    if name != REASONER:
        return Judge.from_pretrained(name, ask=ask, device_map=device)
    if pipeline is None:
        raise ArgumentError("`judge` {} needs a loaded Cosmos3.", REASONER)
    return Judge.from_pretrained(pipeline, ask=ask)


def _imported(module_name: str, name: str) -> JudgeFunction:
    module = _import_file(Path(module_name)) if module_name.endswith(".py") else _import(module_name, Path.cwd())
    try:
        judge = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ArgumentError("`judge`: {} has no {!r}.", module_name, name) from None
    require_judgeable(judge, [])
    return judge


def _import_file(path: Path) -> Any:
    file = path.expanduser().absolute()
    if not file.is_file():
        raise ArgumentError("`judge`: there is no file {}.", path)
    module = _import(file.stem, file.parent)
    if Path(getattr(module, "__file__", None) or "").resolve() != file.resolve():
        raise ArgumentError("`judge`: Python has another module named {}. Give {} another name.", file.stem, path)
    return module


def _import(name: str, folder: Path) -> Any:
    """The folder comes last on the path, so that its other files cannot hide a library that is imported later."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module is there, and one of its own imports failed.
            raise
        raise ArgumentError("`judge`: there is no module {!r}, here or among the installed ones.", name) from None
