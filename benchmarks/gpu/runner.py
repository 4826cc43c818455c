"""Runs each stage in a process of its own, and keeps all results in one JSON file. It never touches the GPU itself."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import tyro

FORMAT_VERSION = 1
# The seconds after which a stage is stopped. Without a checkpoint, five runs of nine minutes always cover them.
LIMITS = {
    "machine": 60,
    "kernel-checks": 180,
    "kernel-timings": 120,
    "mini": 90,
    "images": 240,
    "pipeline-checks": 180,
    "text-checks": 100,
    "training-checks": 60,
    "clips": 240,
    "eight-bit": 150,
    "long-video": 150,
    "text": 100,
    "compile": 180,
    "loading": 60,
    "small-cards": 500,
    "step-plan": 300,  # only with a checkpoint
}
_DRY_LIMIT = 1800  # Triton's interpreter is slow.


def run(
    stages: tyro.conf.Positional[tuple[str, ...]] = (),
    output: Path | None = None,
    minutes: float = 9,
    dry: bool = False,
    checkpoint: str = "",
) -> int:
    """Check the GPU path, and time it beside diffusers. Run it again to go on with the stages that remain.

    Args:
        stages: Run these, even if they have passed. Without names, all that have not passed are run.
        output: The result file, outputs/gpu.json if left out, or outputs/gpu-dry.json for a dry run.
        minutes: No stage is started that could end later than this.
        dry: Run at a tiny size on pretend CUDA, from the start and without a time budget. The times mean nothing.
        checkpoint: Real weights, in a folder or already downloaded. With them, a step plan is fitted too.
    """
    if unknown := set(stages) - LIMITS.keys():
        sys.exit(f"There is no stage {min(unknown)}. The stages are {', '.join(LIMITS)}.")
    if "step-plan" in stages and not checkpoint:
        sys.exit("The stage step-plan needs a --checkpoint.")
    output = output or Path("outputs/gpu-dry.json" if dry else "outputs/gpu.json")
    results = _read(output, dry=dry) if output.exists() else {}
    possible = [name for name in LIMITS if name != "step-plan" or checkpoint or name in results]
    wanted = stages or [name for name in _unfinished(results) if name != "step-plan" or checkpoint]
    deadline = time.monotonic() + 60 * minutes

    postponed = []
    for name in wanted:
        if not dry and time.monotonic() + LIMITS[name] > deadline:
            postponed.append(name)
            continue
        print(f"== {name}", flush=True)
        results[name] = _run_stage(name, checkpoint, dry=dry)
        _write(output, results, dry=dry)
        if name == "machine" and not results[name]["passed"]:
            sys.exit(f"This machine cannot run the stages. See above, or {output}.")

    failed = [name for name, result in results.items() if not result["passed"]]
    print(f"{len(results) - len(failed)} of {len(possible)} stages have passed. The results are in {output}.")
    if failed:
        print(f"These failed: {', '.join(failed)}.")
    if postponed:
        print(f"These did not fit in {minutes:g} minutes: {', '.join(postponed)}. Run the same command again.")
    return 1 if failed else 0


def _unfinished(results: dict[str, Any]) -> list[str]:
    """Stages that failed come last, so that they do not use up the time of those that have never run."""
    unfinished = [name for name in LIMITS if name not in results or not results[name]["passed"]]
    return sorted(unfinished, key=lambda name: name in results and name != "machine")


def _run_stage(name: str, checkpoint: str, *, dry: bool) -> dict[str, Any]:
    """The stage writes a line of JSON for each finding, so one that crashes or is stopped loses none."""
    started, limit = time.monotonic(), _DRY_LIMIT if dry else LIMITS[name]
    with NamedTemporaryFile("r") as log:
        ending = _run_process([*_stage_command(name, dry=dry), checkpoint, log.name], limit)
        findings = [json.loads(line) for line in log if line.endswith("\n")]
    if ending is not None:
        print(ending)
        findings.append({"name": "the stage's process", "error": ending})
    passed = not any("error" in finding for finding in findings)
    return {"passed": passed, "seconds": round(time.monotonic() - started, 1), "findings": findings}


def _stage_command(name: str, *, dry: bool) -> list[str]:
    if dry:
        return [sys.executable, "-m", "tests.pretend_cuda", "benchmarks.gpu.stages", "tiny", name]
    return [sys.executable, "-m", "benchmarks.gpu.stages", "full", name]


def _run_process(command: list[str], limit: float) -> str | None:
    """What went wrong, if anything did."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"It was stopped after {limit} seconds."
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # The group includes the compiler's workers.
    return f"It ended with status {status}." if status else None


def _read(path: Path, *, dry: bool) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["omni_gpu"] == FORMAT_VERSION and saved["dry"] == dry:
            return {} if dry else saved["stages"]
    except (ValueError, KeyError, TypeError):
        pass
    sys.exit(f"{path} is not the result of an earlier run of this kind. Move it, or give another --output.")


def _write(path: Path, results: dict[str, Any], *, dry: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps({"omni_gpu": FORMAT_VERSION, "dry": dry, "stages": results}, indent=1) + "\n")
    draft.replace(path)
