"""The stages that show whether the GPU path is right: the tests in tests/gpu, and the `omni` command."""

import io
import warnings
from contextlib import redirect_stdout

import pytest
import torch

from benchmarks.gpu.sizes import Finding, Findings, Size
from omni_pipelines.apps import cli

_ERROR_CHARACTERS = 3000


def machine(size: Size) -> Findings:
    yield {"name": "libraries", "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    warnings.resetwarnings()  # A kernel that fails here shows in the output, and the later stages say why.
    yield _command("info")


def mini(size: Size) -> Findings:
    for dtype in ("float32", "bfloat16"):
        yield _command("check", "mini", "--dtype", dtype, *size.mini_options)


def _command(*arguments: str) -> Finding:
    with redirect_stdout(io.StringIO()) as printed:
        status = cli.main(list(arguments))
    finding = {"name": " ".join(["omni", *arguments]), "output": printed.getvalue().splitlines()}
    return finding | {"error": f"It ended with status {status}."} if status else finding


class _Reports:
    """A pytest plugin that keeps each failure, and the figures that tests record."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.counts = {"passed": 0, "failed": 0, "skipped": 0}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call" and report.passed:
            return
        self.counts[report.outcome] += 1
        figures = dict(report.user_properties)
        if report.failed:
            figures["error"] = report.longreprtext[-_ERROR_CHARACTERS:]
        if figures:
            self.findings.append({"name": report.head_line, **figures})


def tests(*files: str) -> Findings:
    reports = _Reports()
    options = ["--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *(f"tests/gpu/{name}" for name in files)], [reports])
    yield from reports.findings
    summary = {"name": "tests", **reports.counts}
    yield summary | {"error": f"pytest ended with status {int(status)}."} if status else summary
