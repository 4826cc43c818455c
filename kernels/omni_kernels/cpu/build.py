"""Compiles the C++ kernels, once for each instruction set: `python kernels/omni_kernels/cpu/build.py`.

The package's build hook runs this before torch is installed, so it imports only the standard library.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
LIBRARIES = SOURCES / "lib"
FAILURE = "not-built.txt"  # says why a library is missing

# The CPU features that each variant needs, under torch's names, with the best variant last.
_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
VARIANTS = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
}
_MACROS = {"avx512_f": "OMNI_AVX512", "avx512_vnni": "OMNI_VNNI", "avx512_bf16": "OMNI_BF16"}
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_FLAGS += ["-fno-math-errno", "-ffp-contract=fast"]  # but not -ffast-math, which would lose NaNs


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def instruction_flags(variant: str) -> list[str]:
    return ["-m" + feature.replace("_", "").replace("fma3", "fma") for feature in VARIANTS[variant]]


def library_path(variant: str, folder: Path = LIBRARIES) -> Path:
    """The name has a digest of the sources, so a checkout never loads a library that was built from older ones."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp"), SOURCES / "build.py"])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return folder / f"{variant}-{digest[:12]}.so"


def compile_library(variant: str, target: Path, flags: Sequence[str], sources: Iterable[Path] | None = None) -> None:
    """Raises `CalledProcessError`, whose `stderr` has the compiler's messages."""
    macros = [f"-D{macro}" for feature, macro in _MACROS.items() if feature in VARIANTS[variant]]
    files = sorted(sources or SOURCES.glob("*.cpp"))
    command = [*compiler(), *_FLAGS, *macros, *flags, f"-I{SOURCES}", *map(str, files), "-o", str(target)]
    subprocess.run(command, check=True, capture_output=True, text=True)


def build(folder: Path = LIBRARIES) -> str | None:
    """Fills the folder with the libraries that can be built here. Returns why any is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.iterdir():
        earlier.unlink()
    if failure := _obstacle() or _build_variants(folder):
        (folder / FAILURE).write_text(failure, encoding="utf-8")
    return failure


def _obstacle() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "they are written for Linux on x86-64"
    if shutil.which(compiler()[0]) is None:
        return f"there was no C++ compiler ({compiler()[0]}) when the package was installed"
    return None


def _build_variants(folder: Path) -> str | None:
    def failure_of(variant: str) -> str | None:
        target = library_path(variant, folder)
        draft = target.with_suffix(".part")
        try:
            compile_library(variant, draft, ["-O2", *instruction_flags(variant)])
            draft.replace(target)
        except subprocess.CalledProcessError as error:
            cause = next((line for line in error.stderr.splitlines() if "error" in line), "no message")
            return f"the compiler failed on {variant}: {cause}"
        return None

    with ThreadPoolExecutor() as pool:
        return next(filter(None, pool.map(failure_of, VARIANTS)), None)


if __name__ == "__main__":
    if reason := build():
        print(f"Not all of the native CPU kernels were built: {reason}.")
