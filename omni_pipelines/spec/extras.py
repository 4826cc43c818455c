"""Imports that need one of the package's extras."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f'This needs {error.name}: pip install "omni-pipelines[{extra}]"') from None
