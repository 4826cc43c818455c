"""Chooses between an op's torch version and its twins, and trusts a twin only after checking it."""

import os
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from omni_kernels.cpu.interface import FEW_ROWS
from omni_kernels.cpu.library import LIBRARY

P = ParamSpec("P")
R = TypeVar("R")
Sample = Callable[[tuple], tuple]  # from an op's arguments to cheaper ones that check the same kernel

# Relative L2 errors.
TOLERANCES = {
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 3e-2,
    torch.int8: 3e-2,
    torch.float8_e4m3fn: 6e-2,
}
CHECKED_TOKENS = 512  # A check takes many times the op's own memory, so a video's tokens are not all used.


def _triton_device_type() -> str | None:
    if os.environ.get("OMNI_KERNELS") == "torch" or find_spec("triton") is None:
        return None
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


class UnsupportedError(Exception):
    """A native twin leaves these arguments to the torch version."""


class Op(Generic[P, R]):
    """A torch function with twins of the same name: Triton's in the module `<its own>_triton`, and C++'s in native.py.

    Each variant runs both versions, until they have agreed on an input that would expose a wrong kernel. If they
    disagree, or Triton fails, the op warns and stays with torch.
    """

    def __init__(
        self, torch_version: Callable[P, R], *, triton: bool = True, native: bool = False, sample: Sample | None = None
    ) -> None:
        update_wrapper(self, torch_version)
        self.name = torch_version.__name__
        self.torch_version = torch_version
        self.has_triton, self.has_native = triton, native
        self.sample = sample or (lambda args: args)
        self.triton_device_type = _triton_device_type() if triton else None
        self.uses_native = native and LIBRARY.functions is not None
        self.checked: set[Hashable] = set()
        self.inconclusive_checks = 0  # A forward pass that raises this count is not ready for a CUDA graph.
        self.traced: Callable[P, R] = torch_version  # what `torch.compile` sees; tracing.py sets it

    @cached_property
    def triton_version(self) -> Callable[P, R]:
        return getattr(import_module(f"{self.torch_version.__module__}_triton"), self.name)

    @cached_property
    def native_version(self) -> Callable[P, R]:
        return getattr(import_module("omni_kernels.native"), self.name)

    def backend(self, device: torch.device) -> str:
        if device.type == self.triton_device_type:
            return "triton"
        return "native" if self.uses_native and device.type == "cpu" else "torch"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():  # `is_compiling` is also true while another thread compiles
            return self.traced(*args, **kwargs)
        first: Any = args[0]
        backend = self.backend(first.device)
        if backend == "torch" or needs_gradient(*args, *kwargs.values()):
            return self.torch_version(*args, **kwargs)
        if backend == "native":
            return self._run_native(args, kwargs)
        with torch.cuda.device_of(first):  # Triton launches on the current device.
            return self._run_triton(args, kwargs)

    def is_trusted(self, variant: Hashable) -> bool:
        return variant in self.checked

    def _run_triton(self, args: Any, kwargs: Any) -> R:
        variant = tuple(map(_triton_variant, (*args, *kwargs.values())))
        if self.is_trusted(variant):
            return self.triton_version(*args, **kwargs)
        if (sample := self.sample(args)) is not args:
            self._check("triton", variant, sample, kwargs, lambda: self.triton_version(*sample, **kwargs))
            if self.is_trusted(variant) or self.triton_device_type is None:
                return self(*args, **kwargs)
        return self._check("triton", variant, args, kwargs, lambda: self.triton_version(*args, **kwargs))

    def _run_native(self, args: Any, kwargs: Any) -> R:
        if torch.is_autocast_enabled("cpu"):  # Only torch knows which of its operators autocast lowers.
            return self.torch_version(*args, **kwargs)
        variant = (_has_few_rows(args[0]), *map(_native_variant, (*args, *kwargs.values())))
        with suppress(UnsupportedError):
            if not self.is_trusted(variant):
                sample = self.sample(args)
                result = self.native_version(*sample, **kwargs)  # It may leave these to torch, with nothing to check.
                result = self._check("native", variant, sample, kwargs, lambda: result)
                if sample is args:
                    return result
            if self.uses_native:
                return self.native_version(*args, **kwargs)
        return self.torch_version(*args, **kwargs)

    def _check(self, backend: str, variant: Hashable, args: Any, kwargs: Any, twins_result: Callable[[], R]) -> R:
        expected = self._expected(*args, **kwargs)
        if not is_finite(expected):
            self.inconclusive_checks += 1
            return expected
        is_conclusive = self._would_expose_a_fault(expected, args, kwargs)
        try:
            result = twins_result()
            require_close(result, expected)
        except (torch.OutOfMemoryError, MemoryError, UnsupportedError):
            raise
        except Exception as error:
            self._give_up(backend, error)
            return expected
        if is_conclusive:
            self.checked.add(variant)
        else:
            self.inconclusive_checks += 1
        return result

    def _expected(self, *args: Any, **kwargs: Any) -> Any:
        return self.torch_version(*args, **kwargs)

    def _give_up(self, backend: str, error: Exception) -> None:
        if backend == "triton":
            self.triton_device_type = None
        else:
            self.uses_native = False
        twin = "Triton" if backend == "triton" else backend
        warnings.warn(f"The {twin} {self.name} failed its check, so torch's runs instead: {error}", stacklevel=2)

    def _would_expose_a_fault(self, expected: R, args: Any, kwargs: Any) -> bool:
        """No input may be constant, and the result has to depend on the first one.

        For example, attention over equal values gives the same result for any queries.
        """
        if any(_is_constant(argument) for argument in (*args, *kwargs.values())):
            return False
        first, *rest = args
        if first.numel() == 0:
            return True
        without_first = self._expected(torch.zeros_like(first), *rest, **kwargs)
        return not all(_is_close(*compared, margin=2) for compared in _comparisons(without_first, expected))


class StatefulOp(Op[P, R]):
    """An op that updates its last argument but one in place, so it can run only once on a call's own arguments.

    `sample` gives it other states for a check, which compares the updated states too. Until a variant has passed, the
    torch version does the work.
    """

    def _run_triton(self, args: Any, kwargs: Any) -> R:
        return self._run_once("triton", tuple(map(_triton_variant, args)), self.triton_version, args)

    def _run_native(self, args: Any, kwargs: Any) -> R:
        with suppress(UnsupportedError):
            return self._run_once("native", tuple(map(_native_variant, args)), self.native_version, args)
        return self.torch_version(*args, **kwargs)

    def _run_once(self, backend: str, variant: Hashable, twin: Any, args: Any) -> R:
        if not self.is_trusted(variant):
            sample = self.sample(args)
            self._check(backend, variant, sample, {}, lambda: with_updated_states(twin, *sample))
        version: Any = twin if self.is_trusted(variant) else self.torch_version
        return version(*args)

    def _expected(self, *args: Any, **kwargs: Any) -> Any:
        return with_updated_states(self.torch_version, *args)


def with_updated_states(version: Callable[..., Any], *args: Any) -> Any:
    """Runs a version of a `StatefulOp` on a copy of the states, and returns its result and that copy."""
    *inputs, states, rows = args
    states = states.clone()
    return version(*inputs, states, rows), states


def op(
    *, triton: bool = True, native: bool = False, sample: Sample | None = None
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Makes an `Op` with these twins."""
    return lambda function: Op(function, triton=triton, native=native, sample=sample)


def stateful_op(*, sample: Sample) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Makes a `StatefulOp` with both twins."""
    return lambda function: StatefulOp(function, native=True, sample=sample)


def first_tokens(count: int) -> Sample:
    """For an op that treats each token alone. Its first `count` arguments have a row for each token."""

    def sample(args: tuple) -> tuple:
        if args[0].ndim < 2 or len(args[0]) <= CHECKED_TOKENS:
            return args
        shortened = [None if x is None else x[:CHECKED_TOKENS] for x in args[:count]]
        return (*shortened, *args[count:])

    return sample


def needs_gradient(*arguments: object) -> bool:
    """The twins have no backward pass, and neither have the torch versions' in-place shortcuts."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def _triton_variant(argument: object) -> Hashable:
    """What selects another compiled kernel: everything but the number of tokens."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:], argument.stride()
    if isinstance(argument, bool | torch.dtype):
        return argument
    return getattr(argument, "variant", argument is None)


def _native_variant(argument: object) -> Hashable:
    """The C++ kernels take all sizes and strides at run time."""
    return argument.dtype if isinstance(argument, Tensor) else _triton_variant(argument)


def _has_few_rows(x: Tensor) -> bool:
    return x.numel() <= FEW_ROWS * x.shape[-1]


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
