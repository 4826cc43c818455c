"""`omni batch`: renders job files to a folder."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, pick_device
from omni_pipelines.apps.cli.sampling import SamplingFlags, checked_cache
from omni_pipelines.apps.cli.setting_flags import SETTING_GROUPS, flag_names
from omni_pipelines.apps.pipelines import is_world_model
from omni_pipelines.judging.loading import REASONER, load_judge

_SHOWN_FAILURES = 20

# The flags that `load_jobs` and `render_batch` take under their own names.
_JOB_FLAGS = "each prompt_template name_template allow_urls"
_CURATION_FLAGS = "judge ask min_score attempts judge_device"
_RUN_FLAGS = "batch_size overwrite prune shard workers ray_address"


@dataclass(kw_only=True)
class Batch(SamplingFlags):
    """Render a file of jobs to a folder.

    Run the same command again to render only what is missing or has changed. The flags for settings, from Size
    downwards, are defaults for the columns that a job leaves out.
    """

    GROUPS = {
        "Jobs and output": f"files output {_JOB_FLAGS} dry_run metadata",
        "Curation": _CURATION_FLAGS,
        "Running": _RUN_FLAGS,
        **LOADING_GROUPS,
        **SETTING_GROUPS,
    }
    EXAMPLES = (
        "omni batch jobs.csv -o renders",
        "omni batch jobs.csv -o renders --judge mini-judge --min-score 0.8 --attempts 4",
        'omni batch --each "photos/*.png" --strength 0.6 -o redrawn',
    )

    files: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="JOBS ...")] = ()
    """Job files or globs: .txt with a prompt on each line, .csv, .tsv, .json, .jsonl, .yaml or .parquet."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The folder for the results, manifest.jsonl, metadata.jsonl and index.html. Required, except in a dry run."""
    dry_run: bool = False
    """Check the jobs and print them as JSON lines, without loading a model."""
    each: Annotated[str | None, tyro.conf.arg(metavar="GLOB")] = None
    """Run every job once for each file of this quoted glob or folder, with that file as its input."""
    prompt_template: str | None = None
    """Build each prompt from the job's columns, as in "a {colour} {shape}"."""
    name_template: str | None = None
    """Build each file's name and folders from the job's columns, as in "{shape}/{colour}-{seed}"."""
    allow_urls: bool = False
    """Download the inputs that jobs name by an http or https URL."""

    min_score: float | None = None
    """Move samples that score below this to rejected/, and leave them out of metadata.jsonl."""
    attempts: int = 1
    """Render a job up to this many times, each with a new seed, until a sample reaches --min-score."""
    judge_device: str | None = None
    """Run the judge on this device, such as cuda:1. Default: the model's device."""

    batch_size: int | None = None
    """The most jobs in one call. Default: 16 images, or one video."""
    overwrite: bool = False
    """Render every job again, and replace files of the same names even if no batch wrote them."""
    prune: bool = False
    """Once every job is done, delete the results of jobs that are no longer listed. Files that you edited stay."""
    shard: Annotated[str | None, tyro.conf.arg(metavar="I/N")] = None
    """Render only part I of N, counted from 1. Shards may write to one folder at the same time."""
    workers: int | None = None
    """Run this many replicas of the model, on a local Ray cluster unless --ray-address is given."""
    ray_address: str | None = None
    """Join this Ray cluster. Without --workers, each of its GPUs gets a replica."""

    def run(self) -> int:
        from omni_pipelines.apps.batch.options import check_options
        from omni_pipelines.apps.batch.shards import Shard

        if not self.files and self.each is None:
            raise ValueError("Name a job file or give --each, as in: omni batch jobs.csv -o renders")
        if self.output is None and not self.dry_run:
            raise ValueError("Name a folder for the results, as in: omni batch jobs.csv -o renders")
        step_cache = checked_cache(self.cache)
        curation = self._values(_CURATION_FLAGS) | {"ask": self.ask or None}
        check_options(batch_size=self.batch_size, workers=self.workers, **curation)  # in a dry run too
        shard = None if self.shard is None else Shard.parse(self.shard)

        jobs = self._load_jobs()
        if self.output is None or self.dry_run:
            sys.stdout.writelines(json.dumps(job.as_row()) + "\n" for job in (shard.select(jobs) if shard else jobs))
            return 0
        model = self.model_name()
        curation = self._loaded_judge(curation)
        options = self._load_options(model, jobs, self.output.expanduser()) | curation | self._values(_RUN_FLAGS)
        report = omni_pipelines.render_batch(
            jobs, self.output, model, step_cache=step_cache, metadata=self.metadata, **options
        )
        for name, reason in list(report.failed.items())[:_SHOWN_FAILURES]:
            print(f"omni: {name} failed. {reason}", file=sys.stderr)
        print(report)
        return 1 if report.failed else 0

    def _values(self, names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names.split()}

    def _load_jobs(self) -> "list[omni_pipelines.Job]":
        defaults: dict[str, Any] = self.arguments() | {"count": self.count}
        if is_world_model(self.model, self.revision):
            defaults["pipeline"] = "world"
        try:
            jobs = omni_pipelines.load_jobs(self.files or None, **self._values(_JOB_FLAGS), **defaults)
        except omni_pipelines.JobFileError as error:
            raise ValueError(error.render(self._names_in_jobs())) from error
        if labels := dict.fromkeys(name for job in jobs for name in job.labels):
            print(f"omni: these columns are labels, which change no render: {', '.join(labels)}", file=sys.stderr)
        return jobs

    def _names_in_jobs(self) -> dict[str, str]:
        """A job's fault names its column. Where a flag gives that column's default, either may be the cause."""
        flags = flag_names(Batch)
        either = {name: f"`{name}` (or {flags[name]})" for name in self.arguments() if name in flags}
        return either | {name: flags[name] for name in ("allow_urls", "each")}

    def _loaded_judge(self, curation: dict[str, Any]) -> dict[str, Any]:
        """The judge loads first, so that the model is fitted to what is left. Ray's workers load their own."""
        name = self.judge
        if name in (None, REASONER) or self.workers or self.ray_address:
            return curation
        device = pick_device(self.judge_device, "--judge-device") if self.judge_device else pick_device(self.device)
        judge = load_judge(str(name), ask=self.ask, device=device)
        return curation | {"judge": judge, "ask": None, "judge_device": None}

    def _load_options(self, model: str, jobs: "list[omni_pipelines.Job]", folder: Path) -> dict[str, Any]:
        from omni_pipelines.apps.batch.store.log import recorded_dtypes

        if self.ray_address:  # The workers' devices are not known here.
            return self.auto_options(self.device)
        judging = {"judge": REASONER} if self.judge == REASONER else {}  # It needs the text tower in memory.
        calls = ((job.pipeline, job.arguments | judging) for job in jobs)
        starts_anew = self.dtype or self.overwrite
        resumed: Any = None if starts_anew else recorded_dtypes(folder, (job.name for job in jobs))
        if resumed is None:
            return self.fitted_options(model, calls)
        # The plan may not choose another dtype. `render_batch` then sets the recorded one of each component.
        options = replace(self, dtype=resumed["transformer"]).fitted_options(model, calls)
        del options["torch_dtype"]
        return options
