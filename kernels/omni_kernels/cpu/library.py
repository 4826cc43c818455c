"""Loads the variant of the C++ kernels that suits this CPU, or says why there is none."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from omni_kernels.cpu.build import FAILURE, LIBRARIES, VARIANTS, library_path
from omni_kernels.cpu.interface import SIGNATURES


class Library(NamedTuple):
    functions: Any  # None without a library. ctypes releases the GIL during each call.
    description: str


def runnable_variants(cpu: Mapping[str, Any]) -> list[str]:
    """The fastest first. `cpu` is torch's reading of CPUID."""
    variants = [name for name, features in reversed(VARIANTS.items()) if all(map(cpu.get, features))]
    if "Intel" in cpu.get("cpu_name", ""):  # Its bfloat16 instruction is slower than widening to float32.
        return [name for name in variants if name != "avx512_bf16"]
    return variants


def open_functions(path: Path) -> ctypes.CDLL:
    functions = ctypes.CDLL(str(path))
    for name, argument_types in SIGNATURES.items():
        getattr(functions, name).argtypes = argument_types
    return functions


def load(cpu: Mapping[str, Any], folder: Path = LIBRARIES) -> Library:
    if os.environ.get("OMNI_KERNELS") == "torch":
        return Library(None, "none, because OMNI_KERNELS is torch")
    if not (variants := runnable_variants(cpu)):
        return Library(None, "none, because they need an x86-64 CPU with AVX2")

    failure = folder / FAILURE
    cause = "they are not built from the present sources. Install the package again"
    if failure.exists():
        cause = failure.read_text(encoding="utf-8")
    variant = next((name for name in variants if library_path(name, folder).exists()), None)
    if variant is None:
        return Library(None, f"none, because {cause}")
    try:
        functions = open_functions(library_path(variant, folder))
    except OSError as error:
        return Library(None, f"none, because they do not load: {error}")
    return Library(
        functions, variant if variant == variants[0] else f"{variant} and not {variants[0]}, because {cause}"
    )


LIBRARY = load(torch.cpu.get_capabilities())
