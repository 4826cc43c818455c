"""Describes what a program can depend on: exported names, the command's flags and the demo's routes.

Nothing in this folder imports an inner module, so it runs unchanged on every commit.
"""

import inspect
import io
import os
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.metadata import entry_points
from unittest import mock

PACKAGES = ("omni_kernels", "omni_models", "omni_pipelines")
COMMANDS = ("generate", "batch", "demo", "chat", "info", "check", "tune-cache")
_LITERALS = (type(None), bool, int, float, str, tuple)


def omni(*arguments):
    (script,) = entry_points(group="console_scripts", name="omni")
    return script.load()([str(argument) for argument in arguments])


def signature_of(function):
    """One string for each parameter, in the form "KIND name=default"."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        text = f"{parameter.kind.name} {parameter.name}"
        if isinstance(parameter.default, _LITERALS):
            text += f"={parameter.default!r}"
        elif parameter.default is not parameter.empty:
            text += "=..."
        described.append(text)
    return described


def find(dotted_name):
    package, *attributes = dotted_name.split(".")
    found = import_module(package)
    for attribute in attributes:
        found = getattr(found, attribute)
    return found


def exported_names():
    """Each exported name and each public member that we define, with its signature if it has one."""
    names = []
    for package in PACKAGES:
        for name in import_module(package).__all__:
            names.append(f"{package}.{name}")
            names += [f"{package}.{name}.{member}" for member in _own_members(find(f"{package}.{name}"))]
    return {name: signature_of(find(name)) if _has_signature(find(name)) else None for name in names}


def _own_members(exported):
    members = set()
    for base in getattr(exported, "__mro__", ()):
        if base.__module__.startswith(PACKAGES):
            members |= {name for name in vars(base) if name == "__call__" or not name.startswith("_")}
    return sorted(members)


def _has_signature(value):
    is_exception = inspect.isclass(value) and issubclass(value, BaseException)
    return callable(value) and not is_exception


def flags_of(command):
    """The flags and their fixed choices, as `--help` lists them."""
    screen = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    wide = mock.patch.dict(os.environ, COLUMNS="160")  # A list of choices must not wrap.
    with wide, redirect_stdout(screen), suppress(SystemExit):
        omni(command, "--help")
    screen.seek(0)
    flags = {}
    for names, choices in re.findall(r"^│ (-[^{│]*?)(?:\{(\S+)\}|\{|  |│)", screen.read(), re.MULTILINE):
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", names):
            flags[flag] = choices.split(",") if choices else []
    return flags


def demo_routes():
    """The parameters of each route, in order, and the number of its results."""
    import omni_pipelines

    page = omni_pipelines.build_demo(omni_pipelines.Cosmos3ImagePipeline.from_pretrained("mini"))
    return {
        route: {
            "parameters": [parameter["parameter_name"] for parameter in description["parameters"]],
            "results": len(description["returns"]),
        }
        for route, description in page.get_api_info()["named_endpoints"].items()
    }
