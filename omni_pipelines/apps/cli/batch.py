"""`omni batch`: renders job files to a folder."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.sampling import SamplingFlags
from omni_pipelines.apps.cli.setting_flags import naming_flags
from omni_pipelines.apps.pipelines import is_world_model

_SHOWN_FAILURES = 20
_TEMPLATES = ("prompt_template", "name_template")
_RUN_OPTIONS = ("batch_size", "overwrite", "workers", "ray_address", "shard", "prune")


@dataclass
class Batch(SamplingFlags):
    """Render a file of jobs to a folder. Run it again to do only what is missing or has changed.

    The sampling flags are defaults for what a job leaves out.
    """

    jobs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files or globs: .txt with a prompt on each line, .csv, .tsv, .json, .jsonl, .yaml or .parquet."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The folder for the results, manifest.jsonl, metadata.jsonl and index.html."""
    dry_run: bool = False
    """Check the jobs and print them as JSON lines, without loading a model."""
    each: str | None = None
    """A glob in quotes, or a folder: makes every job once for each of its files, which becomes the job's input."""
    prompt_template: str | None = None
    """Makes each prompt from the job's columns, as in "a {colour} {shape}"."""
    name_template: str | None = None
    """Makes each file's name, and its class folders, as in "{shape}/{colour}-{seed}"."""
    shard: str | None = None
    """I/N: render only part I of N, counted from 1. Shards may write to one folder at once."""
    prune: bool = False
    """Once every job is done, remove the files that a batch wrote for jobs that are gone. Edited files stay."""
    allow_urls: bool = False
    """Download the inputs that jobs name by an http or https URL."""
    batch_size: int | None = None
    """The most jobs in one call. If left out, 16 images or one video."""
    overwrite: bool = False
    """Render every job again, and replace files of the same names whoever wrote them."""
    workers: int | None = None
    """Replicas of the model, on a local Ray cluster unless --ray-address is given."""
    ray_address: str | None = None
    """A Ray cluster to join. Without --workers, each of its GPUs gets a replica."""

    def run(self) -> int:
        from omni_pipelines.apps.batch.shards import Shard

        if not self.jobs and self.each is None:
            raise ValueError("Name a job file or give --each, as in: omni batch jobs.csv -o renders")
        if self.output is None and not self.dry_run:
            raise ValueError("Name a folder for the results, as in: omni batch jobs.csv -o renders")
        if any(value is not None and value < 1 for value in (self.batch_size, self.workers)):  # in a dry run too
            raise ValueError("--batch-size and --workers should be at least 1.")
        step_cache = self.step_cache()
        with self.naming_flags():
            shard = None if self.shard is None else Shard.parse(self.shard)
        defaults = self.arguments() | {name: getattr(self, name) for name in ("count", *_TEMPLATES)}
        if is_world_model(self.model, self.revision):
            defaults["pipeline"] = "world"
        with naming_flags({"allow_urls": "allow_urls", "each": "each"}):  # Other names are those of columns.
            jobs = omni_pipelines.load_jobs(self.jobs or None, each=self.each, allow_urls=self.allow_urls, **defaults)
        if labels := dict.fromkeys(name for job in jobs for name in job.labels):
            print(f"omni: these columns are labels, which change no render: {', '.join(labels)}", file=sys.stderr)
        if self.output is None or self.dry_run:
            sys.stdout.writelines(json.dumps(job.as_row()) + "\n" for job in (shard.select(jobs) if shard else jobs))
            return 0
        model = self.model_name()
        options = self._load_options(model, jobs, self.output.expanduser())
        options |= {name: getattr(self, name) for name in _RUN_OPTIONS}
        with self.naming_flags():
            report = omni_pipelines.render_batch(
                jobs, self.output, model, step_cache=step_cache, metadata=self.metadata, **options
            )
        for name, reason in list(report.failed.items())[:_SHOWN_FAILURES]:
            print(f"omni: {name} failed. {reason}", file=sys.stderr)
        print(report)
        return 1 if report.failed else 0

    def _load_options(self, model: str, jobs: "list[omni_pipelines.Job]", folder: Path) -> dict[str, Any]:
        from omni_pipelines.apps.batch.store.log import recorded_dtypes

        if self.ray_address:  # The workers' devices are not known here.
            return self.given_options()
        calls = ((job.pipeline, job.arguments) for job in jobs)
        resumed: Any = None if self.dtype or self.overwrite else recorded_dtypes(folder, (job.name for job in jobs))
        if resumed is None:
            return self.fitted_options(model, calls)
        # The plan may not choose another dtype. `render_batch` then sets the recorded one of each component.
        options = replace(self, dtype=resumed["transformer"]).fitted_options(model, calls)
        del options["torch_dtype"]
        return options
