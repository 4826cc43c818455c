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

# Relative L2 errors.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2, torch.float8_e4m3fn: 6e-2}


def _triton_device_type() -> str | None:
    if os.environ.get("OMNI_KERNELS") == "torch" or find_spec("triton") is None:
        return None
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


class Op(Generic[P, R]):
    """Decorates a torch function whose Triton twin has the same name in the module `<its own>_triton`.

    Each variant runs both, until they have agreed on an input that would expose a wrong kernel. If they disagree, or
    Triton fails, the op warns and stays with torch.
    """

    def __init__(self, torch_version: Callable[P, R]) -> None:
        update_wrapper(self, torch_version)
        self.name = torch_version.__name__
        self.torch_version = torch_version
        self.triton_device_type = _triton_device_type()
        self.checked: set[Hashable] = set()
        self.inconclusive_checks = 0  # A pass that raises this count is not ready to be captured in a CUDA graph.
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
        if first.device.type != self.triton_device_type or needs_gradient(*args, *kwargs.values()):
            return self.torch_version(*args, **kwargs)
        variant = tuple(map(_variant, (*args, *kwargs.values())))
        with torch.cuda.device_of(first):  # Triton launches on the current device.
            if self.is_trusted(variant):
                return self.triton_version(*args, **kwargs)
            return self._check(variant, args, kwargs)

    def is_trusted(self, variant: Hashable) -> bool:
        return variant in self.checked

    def _check(self, variant: Hashable, args: Any, kwargs: Any) -> R:
        expected = self.torch_version(*args, **kwargs)
        if not is_finite(expected):
            self.inconclusive_checks += 1
            return expected
        try:
            result = self.triton_version(*args, **kwargs)
            require_close(result, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.triton_device_type = None
            warnings.warn(f"The Triton {self.name} failed its check, so torch's runs instead: {error}", stacklevel=3)
            return expected
        if self._would_expose_a_fault(expected, args, kwargs):
            self.checked.add(variant)
        else:
            self.inconclusive_checks += 1
        return result

    def _would_expose_a_fault(self, expected: R, args: Any, kwargs: Any) -> bool:
        """No input may be constant, and the result has to depend on the first one.

        For example, attention over equal values gives the same result for any queries.
        """
        if any(_is_constant(argument) for argument in (*args, *kwargs.values())):
            return False
        first, *rest = args
        if first.numel() == 0:
            return True
        torch_version: Any = self.torch_version
        without_first = torch_version(torch.zeros_like(first), *rest, **kwargs)
        return not all(_is_close(*pair, margin=2) for pair in _pairs(without_first, expected))


def needs_gradient(*arguments: object) -> bool:
    """The Triton versions have no backward pass, and neither have the torch versions' in-place shortcuts."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _variant(argument: object) -> Hashable:
    """What selects another compiled kernel: everything but the number of tokens."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:], argument.stride()
    if isinstance(argument, bool):
        return argument
    return getattr(argument, "variant", argument is None)


def _is_constant(argument: object) -> bool:
    """Only activations count. A norm's weights may well all be one."""
    if not isinstance(argument, Tensor) or argument.ndim < 2 or argument.numel() < 2:
        return False
    return bool(argument.amin() == argument.amax())


def _pairs(result: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    if isinstance(expected, tuple):
        return list(zip(result, expected, strict=True))
    return [(result, expected)]


def _is_close(result: Tensor, expected: Tensor, margin: float = 1) -> bool:
    error = (result.float() - expected.float()).norm()
    return bool(error <= margin * TOLERANCES[expected.dtype] * expected.float().norm())


def is_finite(result: Any) -> bool:
    tensors = result if isinstance(result, tuple) else (result,)
    return all(tensor.float().isfinite().all() for tensor in tensors)


def require_close(result: Any, expected: Any) -> None:
    """Both are a tensor or a tuple of tensors. A NaN on either side fails."""
    for actual, wanted in _pairs(result, expected):
        if not _is_close(actual, wanted):
            error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
            raise ArithmeticError(f"relative error {error:.2g} in {wanted.dtype}")
