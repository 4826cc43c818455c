"""Describes what a program can depend on: names and their arguments, the commands' flags and the demo's routes."""

import inspect
import io
import os
import re
from contextlib import redirect_stdout, suppress
from functools import reduce
from importlib.metadata import entry_points
from unittest import mock

import omni_pipelines
from omni_pipelines.apps.cli import parse
from tests.release import jobs


def omni(*arguments):
    (script,) = entry_points(group="console_scripts", name="omni")
    return script.load()([str(argument) for argument in arguments])


def pipelines_like(pipe):
    """Returns a pipeline of each class, under the names that the records use."""
    return {
        "pipe": pipe,
        "videos": omni_pipelines.Cosmos3VideoPipeline.from_pipe(pipe),
        "transfer": omni_pipelines.Cosmos3TransferPipeline.from_pipe(pipe),
        "robot": omni_pipelines.Cosmos3ActionPipeline.from_pipe(pipe),
        "drop_in": omni_pipelines.Cosmos3OmniPipeline.from_pipe(pipe),
    }


def find(dotted_name, objects):
    """A name starts at one of the objects, or else at an export of the package."""
    first, *attributes = dotted_name.split(".")
    return reduce(getattr, attributes, objects[first] if first in objects else getattr(omni_pipelines, first))


def signature_text(function):
    """Lists every argument in the form of manual.py, without the values of the defaults."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty, default=parameter.empty if parameter.default is parameter.empty else ...
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))[1:-1].replace("Ellipsis", "...")


def flags_of(command):
    """The flags and their fixed choices, as the parser itself lists them."""
    screen = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    wide = mock.patch.dict(os.environ, COLUMNS="129")  # the widest single column, so that no choices wrap
    with wide, redirect_stdout(screen), suppress(SystemExit):
        parse([command, "--help"])
    screen.seek(0)
    flags = {}
    for names, choices in re.findall(r"│ (-[^{│]*?)(?:\{(\S+)\}|\{|  |│)", screen.read()):
        for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", names):
            flags[flag] = choices.split(",") if choices else []
    return flags


def demo_routes():
    """The names of each route's parameters, and the number of its results."""
    page = omni_pipelines.build_demo(jobs.load())
    return {
        route: {
            "parameters": sorted(parameter["parameter_name"] for parameter in description["parameters"]),
            "results": len(description["returns"]),
        }
        for route, description in page.get_api_info()["named_endpoints"].items()
    }
