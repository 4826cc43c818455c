"""Chooses between an op's torch and Triton versions, and trusts the Triton one only after checking it."""

import os
import warnings
from collections.abc import Callable, Hashable
from functools import cached_property, update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative L2


def _triton_device_type() -> str | None:
    if os.environ.get("OMNI_KERNELS") == "torch" or find_spec("triton") is None:
        return None
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


class Op(Generic[P, R]):
    """Decorates a torch function whose Triton twin has the same name in the module `<its own>_triton`.

    The first call of each variant runs both. If they disagree, or Triton fails, the op warns and stays with torch.
    """

    def __init__(self, torch_version: Callable[P, R]) -> None:
        update_wrapper(self, torch_version)
        self.name = torch_version.__name__
        self.torch_version = torch_version
        self.triton_device_type = _triton_device_type()
        self.checked: set[Hashable] = set()
        self.traced: Callable[P, R] = torch_version  # what `torch.compile` sees; tracing.py sets it

    @cached_property
    def triton_version(self) -> Callable[P, R]:
        return getattr(import_module(f"{self.torch_version.__module__}_triton"), self.name)

    def backend(self, device: torch.device) -> str:
        return "triton" if device.type == self.triton_device_type else "torch"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles
            return self.traced(*args, **kwargs)
        first: Any = args[0]
        if first.device.type != self.triton_device_type:
            return self.torch_version(*args, **kwargs)
        variant = tuple(map(_variant, (*args, *kwargs.values())))
        with torch.cuda.device_of(first):  # Triton launches on the current device
            if variant in self.checked:
                return self.triton_version(*args, **kwargs)
            expected = self.torch_version(*args, **kwargs)
            try:
                result = self.triton_version(*args, **kwargs)
                require_close(result, expected)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.triton_device_type = None
                warnings.warn(
                    f"The Triton {self.name} failed its check, so torch's runs instead: {error}", stacklevel=2
                )
                return expected
        self.checked.add(variant)
        return result


def _variant(argument: object) -> Hashable:
    """What selects another compiled kernel: everything but the number of tokens."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:]
    return argument if isinstance(argument, bool) else getattr(argument, "variant", argument is None)


def require_close(result: Any, expected: Any) -> None:
    if isinstance(expected, tuple):
        for pair in zip(result, expected, strict=True):
            require_close(*pair)
    elif expected is not None and expected.isfinite().all():
        error, size = (result.float() - expected.float()).norm(), expected.float().norm()
        if not error <= TOLERANCES[expected.dtype] * size:
            raise ArithmeticError(f"relative error {error / size:.2g} in {expected.dtype}")
