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
TOLERANCES = {
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
    torch.int8: 3e-2,
    torch.float8_e4m3fn: 6e-2,
}
_CHECKED_TOKENS = 4096  # A check takes many times the op's own memory, so a video's tokens are not all used.


def _triton_device_type() -> str | None:
    if os.environ.get("OMNI_KERNELS") == "torch" or find_spec("triton") is None:
        return None
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


class Op(Generic[P, R]):
    """Decorates a torch function whose Triton twin has the same name in the module `<its own>_triton`.

    Each variant runs both, until they have agreed on an input that would expose a wrong kernel. If they disagree, or
    Triton fails, the op warns and stays with torch.
    """

    def __init__(self, torch_version: Callable[P, R], token_arguments: int = 0) -> None:
        update_wrapper(self, torch_version)
        self.name = torch_version.__name__
        self.torch_version = torch_version
        self.token_arguments = token_arguments  # See `tokenwise`.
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
            if self.token_arguments and len(first) > _CHECKED_TOKENS:
                self._check(variant, self._first_tokens(args), kwargs)
                if self.is_trusted(variant) or self.backend(first.device) == "torch":
                    return self(*args, **kwargs)
            return self._check(variant, args, kwargs)

    def is_trusted(self, variant: Hashable) -> bool:
        return variant in self.checked

    def _first_tokens(self, args: Any) -> tuple[Any, ...]:
        shortened = [None if x is None else x[:_CHECKED_TOKENS] for x in args[: self.token_arguments]]
        return (*shortened, *args[self.token_arguments :])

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
        return not all(_is_close(*compared, margin=2) for compared in _comparisons(without_first, expected))


def tokenwise(token_arguments: int) -> Callable[[Callable[P, R]], Op[P, R]]:
    """`Op` for a function that treats each token alone, so that some of the tokens are enough to check it.

    Its first `token_arguments` arguments have a row for each token.
    """
    return lambda torch_version: Op(torch_version, token_arguments)


def needs_gradient(*arguments: object) -> bool:
    """The Triton versions have no backward pass, and neither have the torch versions' in-place shortcuts."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _variant(argument: object) -> Hashable:
    """What selects another compiled kernel: everything but the number of tokens."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:], argument.stride()
    if isinstance(argument, bool | torch.dtype):
        return argument
    return getattr(argument, "variant", argument is None)


def _is_constant(argument: object) -> bool:
    """Only activations count. A norm's weights may well all be one."""
    if not isinstance(argument, Tensor) or argument.ndim < 2 or argument.numel() < 2:
        return False
    if argument.dtype.itemsize == 1:  # FP8 has no `amin`.
        argument = argument.view(torch.uint8)
    return bool(argument.amin() == argument.amax())


def _tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _tensors_in(part)]
    return [result]


def _comparisons(result: Any, expected: Any) -> list[tuple[Tensor, Tensor, float]]:
    """Pairs of tensors, with the tolerance of the coarsest. A scale is no more exact than the values that it is for."""
    wanted = _tensors_in(expected)
    tolerance = max(TOLERANCES[tensor.dtype] for tensor in wanted)
    return [(*pair, tolerance) for pair in zip(_tensors_in(result), wanted, strict=True)]


def _is_close(result: Tensor, expected: Tensor, tolerance: float, margin: float = 1) -> bool:
    error = (result.float() - expected.float()).norm()
    return bool(error <= margin * tolerance * expected.float().norm())


def is_finite(result: Any) -> bool:
    return all(tensor.float().isfinite().all() for tensor in _tensors_in(result))


def require_close(result: Any, expected: Any) -> None:
    """Both are a tensor or tuples of tensors. A NaN on either side fails."""
    for actual, wanted, tolerance in _comparisons(result, expected):
        if not _is_close(actual, wanted, tolerance):
            error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
            raise ArithmeticError(f"relative error {error:.2g} in {wanted.dtype}")
