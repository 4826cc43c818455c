"""Identifies a judge by its content, so that a batch can tell whether its stored scores still hold."""

import dis
import enum
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from omni_models.runtime.checksum import checksum
from omni_pipelines.judging.judge import Judge
from omni_pipelines.judging.loading import REASONER, load_judge, names_code
from omni_pipelines.judging.model_identity import asked, model_identity
from omni_pipelines.media.files import digest_of, json_digest
from omni_pipelines.media.public_names import source_name
from omni_pipelines.spec.judges import JudgeFunction

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, enum.Enum, re.Pattern, np.generic)
_LIBRARY_FOLDERS = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_FOLDERS += [str(Path(__file__).parents[1])]


def identify_judge(judge: JudgeFunction | str, *, ask: str | Sequence[str] | None = None) -> dict[str, str]:
    """A name for people to read, and a digest that is the same in every process until the judge changes.

    A judge that has an `identity` is taken at its word. Any other is known by its code and all that this refers to.

    Args:
        judge: A judge, or what `load_judge` takes. No weights are loaded for that, and "reasoner" is known by its
            questions alone, since it is a part of the model that renders.
    """
    ask = ask or None
    if not isinstance(judge, str):
        name = judge.name if isinstance(judge, Judge) else getattr(judge, "__name__", type(judge).__name__)
        stated = getattr(judge, "identity", None)
        return _identified(name, stated if isinstance(stated, str | int | dict) else judge)
    if judge == REASONER:
        return _identified(REASONER, asked(ask))
    if names_code(judge):
        return identify_judge(load_judge(judge, ask=ask))
    return _identified(source_name(judge), model_identity(judge, ask, {}))


def _identified(name: str, identity: object) -> dict[str, str]:
    return {"name": name, "digest": json_digest(_Describer(_package_of(identity)).describe(identity))}


def _package_of(judge: object) -> str | None:
    """A function's package is the user's own code, even if it is installed."""
    function = judge.func if isinstance(judge, partial) else judge
    return str(function.__module__).partition(".")[0] if inspect.isroutine(function) else None


class _Describer:
    """Turns an object into plain data. It follows the user's own code, and knows a library's only by name."""

    def __init__(self, own_package: str | None) -> None:
        self._own_package = own_package
        self._seen: dict[int, object] = {}  # It keeps each object alive, so that no id is used twice.

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if id(value) in self._seen:
            return "seen"
        self._seen[id(value)] = value
        match value:
            case list():
                return [self.describe(item) for item in value]
            case set() | frozenset():  # Their order differs between processes.
                return sorted(json_digest(_Describer(self._own_package).describe(item)) for item in value)
            case dict():
                return [self.describe(item) for item in value.items()]
            case Tensor():
                return checksum([value])
            case np.ndarray() | Image.Image():
                array = np.asarray(value)
                return self.describe(array.tolist()) if array.dtype.hasobject else digest_of(array.tobytes().hex())
            case Judge():
                return value.identity
            case CodeType():  # without its file's name and its line numbers
                return self.describe((value.co_code, value.co_consts, value.co_names))
            case partial():
                return self.describe((value.func, value.args, value.keywords))
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case FunctionType():
                return self._function(value)
            case ModuleType():
                return value.__name__
            case type():
                return self._class(value)
        return self._instance(value)

    def _function(self, function: FunctionType) -> Any:
        if not self._is_own(function.__globals__.get("__name__", "")):  # It may be a decorator around the user's code.
            return [function.__qualname__, self.describe(getattr(function, "__wrapped__", None))]
        parts = (function.__code__, function.__defaults__, function.__kwdefaults__)
        return self.describe((*parts, *self._referred_to(function)))

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind.__module__):
            return kind.__qualname__
        members = [item for item in vars(kind).items() if not re.fullmatch(r"__\w+__|_abc_impl", item[0])]
        return self.describe((kind.__bases__, vars(kind).get("__call__"), *members))

    def _instance(self, value: Any) -> Any:
        kind, fields = type(value), getattr(value, "__dict__", {})
        parts: list[Any] = [kind, fields.get("__wrapped__")]
        if isinstance(value, property | staticmethod | classmethod):
            parts.append(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, nn.Module):
            parts.append(checksum([*value.parameters(), *value.buffers()]))
        if self._is_own(kind.__module__):
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            return self.describe((*parts, fields, slots))
        # A library's object, such as a pipeline, counts by its networks. Its other fields may be caches or clocks.
        return self.describe((*parts, *(field for field in fields.values() if isinstance(field, nn.Module))))

    def _referred_to(self, function: FunctionType) -> Iterator[Any]:
        """The function's closure and globals, and whatever it names in the user's other modules."""
        names = dict.fromkeys(name for code in _nested(function.__code__) for name in code.co_names)
        values = [*inspect.getclosurevars(function).nonlocals.values(), *_named(function.__globals__, names)]
        instructions = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
        modules = [sys.modules.get(step.argval) for step in instructions if step.opname == "IMPORT_NAME"]
        yield from values
        for module in [*values, *modules]:
            if isinstance(module, ModuleType) and self._is_own(module.__name__):
                yield from _named(vars(module), names)

    def _is_own(self, module_name: str) -> bool:
        if module_name.partition(".")[0] in ("__main__", self._own_package) or module_name not in sys.modules:
            return True
        file = getattr(sys.modules[module_name], "__file__", None)
        return file is not None and not any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _named(namespace: Mapping[str, Any], names: Mapping[str, None]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
