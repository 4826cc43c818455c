"""How the C++ kernels are built and chosen, and test_native.py under the address and undefined-behaviour sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from omni_kernels.cpu import build, library
from tests.helpers.cpu_kernel_cases import RUNNABLE

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
PORTABLE = [f'-DOMNI_PORTABLE="{HERE / "portable_intrinsics.h"}"', "-Wno-psabi"]

needs_tools = pytest.mark.skipif(
    "CI" not in os.environ and not (RUNNABLE and Path("/usr/include/simde").exists()),
    reason="This needs an x86-64 CPU, g++ and SIMDe (libsimde-dev).",
)


def runtime(name):
    return subprocess.check_output([*build.compiler(), f"-print-file-name={name}"], text=True).strip()


# The smallest and the largest variant have all of the code between them. The others run here if this CPU lacks them.
@needs_tools
@pytest.mark.parametrize("variant", sorted({"avx2", "avx512_bf16", *build.VARIANTS.keys() - RUNNABLE}))
def test_a_build_without_warnings_passes_under_the_sanitizers(variant, tmp_path):
    """AVX-512 is always SIMDe's here, since the sanitizer cannot see into the real masked loads and stores."""
    flags = [*WARNINGS, *SANITIZERS, *build.instruction_flags("avx2"), *(PORTABLE if variant != "avx2" else [])]
    try:
        build.compile_library(variant, tmp_path / "library.so", flags)
    except subprocess.CalledProcessError as error:
        pytest.fail(error.stderr)
    environment = os.environ | {
        "OMNI_TEST_LIBRARY": str(tmp_path / "library.so"),
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    command = [sys.executable, "-m", "pytest", "--noconftest", "--capture=sys", "-p", "no:cacheprovider"]
    result = subprocess.run([*command, HERE / "test_native.py"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def cpu(name, variant):
    return dict.fromkeys(build.VARIANTS[variant], True) | {"cpu_name": name}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (cpu("AMD EPYC 7763", "avx2"), "avx2"),
        (cpu("AMD EPYC 9654", "avx512_bf16"), "avx512_bf16"),
        (cpu("Intel Xeon Gold 6148", "avx512"), "avx512"),
        (cpu("Intel Xeon Platinum 8581C", "avx512_bf16"), "avx512_vnni"),
        (cpu("A virtual CPU", "avx512_bf16") | {"avx512_bw": False}, "avx2"),
    ],
)
def test_cpuid_chooses_the_variant(features, expected):
    assert library.runnable_variants(features)[0] == expected


@needs_tools
def test_this_cpu_uses_its_best_variant():
    assert library.LIBRARY.description == library.runnable_variants(torch.cpu.get_capabilities())[0]


@needs_tools
@pytest.mark.parametrize(
    ("compiler", "cause"), [("absent++", "no C++ compiler (absent++)"), ("false", "failed on avx2")]
)
def test_without_a_working_compiler_the_build_ends_and_loading_says_why(compiler, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    assert cause in build.build(tmp_path)
    functions, description = library.load(cpu("AMD", "avx2"), tmp_path)
    assert functions is None and cause in description


def test_other_reasons_for_having_no_library(tmp_path, monkeypatch):
    def description(features):
        return library.load(features, tmp_path).description

    assert "x86-64" in description({"cpu_name": "Apple M3", "neon": True})
    (tmp_path / "avx2-000000000000.so").touch()
    assert "present sources" in description(cpu("AMD", "avx2"))
    build.library_path("avx2", tmp_path).touch()
    assert "do not load" in description(cpu("AMD", "avx2"))
    monkeypatch.setenv("OMNI_KERNELS", "torch")
    assert "OMNI_KERNELS" in description(cpu("AMD", "avx2"))
