"""`omni batch`: renders job files to a folder."""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LoadingFlags, pick_device
from omni_pipelines.apps.cli.sampling import CallFlags, SamplingFlags
from omni_pipelines.apps.cli.setting_flags import SETTING_OF, flags_first_used_by, naming_flags
from omni_pipelines.apps.pipelines import is_world_model
from omni_pipelines.judging.loading import REASONER, load_judge

_SHOWN_FAILURES = 20
ImageFlags: Any = flags_first_used_by("image")
VideoFlags: Any = flags_first_used_by("video")
TransferFlags: Any = flags_first_used_by("transfer")
ActionFlags: Any = flags_first_used_by("action")
WorldFlags: Any = flags_first_used_by("world")


@dataclass(kw_only=True)
class JobFlags:
    each: str | None = None
    """A glob in quotes, or a folder: makes every job once for each of its files, which becomes the job's input."""
    prompt_template: str | None = None
    """Makes each prompt from the job's columns, as in "a {colour} {shape}"."""
    name_template: str | None = None
    """Makes each file's name, and its class folders, as in "{shape}/{colour}-{seed}"."""
    allow_urls: bool = False
    """Download the inputs that jobs name by an http or https URL."""


@dataclass(kw_only=True)
class CurationFlags:
    judge: str | None = None
    """Score each sample: a vision LLM, a SigLIP, reasoner (the model's own), motion, mini-judge or module:function."""
    ask: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """For an LLM as --judge: adherence, physics, or a yes-or-no or 1-to-5 question with {prompt} or labels."""
    min_score: float | None = None
    """A sample that scores less moves to rejected/, and is left out of metadata.jsonl."""
    attempts: int = 1
    """The most samples to render for a job, each with a new seed, until one reaches --min-score."""
    judge_device: str | None = None
    """Where the judge runs, such as cuda:1. The model's device if left out."""


@dataclass(kw_only=True)
class RunFlags:
    batch_size: int | None = None
    """The most jobs in one call. If left out, 16 images or one video."""
    overwrite: bool = False
    """Render every job again, and replace files of the same names whoever wrote them."""
    prune: bool = False
    """Once every job is done, remove the files that a batch wrote for jobs that are gone. Edited files stay."""
    shard: str | None = None
    """I/N: render only part I of N, counted from 1. Shards may write to one folder at once."""
    workers: int | None = None
    """Replicas of the model, on a local Ray cluster unless --ray-address is given."""
    ray_address: str | None = None
    """A Ray cluster to join. Without --workers, each of its GPUs gets a replica."""


@dataclass(kw_only=True)
class Batch:
    """Render a file of jobs to a folder. Run it again to do only what is missing or has changed."""

    files: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="[JOBS ...]")] = ()
    """Files or globs: .txt with a prompt on each line, .csv, .tsv, .json, .jsonl, .yaml or .parquet."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The folder for the results, manifest.jsonl, metadata.jsonl and index.html."""
    dry_run: bool = False
    """Check the jobs and print them as JSON lines, without loading a model."""

    # Each of these is a group in the help, and adds no prefix to its flags.
    jobs: tyro.conf.OmitArgPrefixes[JobFlags]
    """Where jobs come from, and their prompts and names."""
    curation: tyro.conf.OmitArgPrefixes[CurationFlags]
    """Score every sample, and render the bad ones again."""
    running: tyro.conf.OmitArgPrefixes[RunFlags]
    """How the work is divided, and what happens to old files."""
    loading: tyro.conf.OmitArgPrefixes[LoadingFlags]
    """Which model runs, and where."""
    call: tyro.conf.OmitArgPrefixes[CallFlags]
    """For every kind of job."""
    sampling: tyro.conf.OmitArgPrefixes[ImageFlags]
    """These and the groups below are defaults for what a job leaves out."""
    video: tyro.conf.OmitArgPrefixes[VideoFlags]
    """For every job that makes a video."""
    transfer: tyro.conf.OmitArgPrefixes[TransferFlags]
    """For videos that follow a control."""
    action: tyro.conf.OmitArgPrefixes[ActionFlags]
    """For robots and vehicles."""
    world: tyro.conf.OmitArgPrefixes[WorldFlags]
    """For the rollouts of a world model."""

    def run(self) -> int:
        from omni_pipelines.apps.batch.options import check_options
        from omni_pipelines.apps.batch.shards import Shard

        if not self.files and self.jobs.each is None:
            raise ValueError("Name a job file or give --each, as in: omni batch jobs.csv -o renders")
        if self.output is None and not self.dry_run:
            raise ValueError("Name a folder for the results, as in: omni batch jobs.csv -o renders")
        groups = (self.loading, self.call, self.sampling, self.video, self.transfer, self.action, self.world)
        flags = SamplingFlags(**{name: value for group in groups for name, value in vars(group).items()})
        step_cache = flags.step_cache()
        curation = asdict(self.curation) | {"ask": self.curation.ask or None}
        flag_of = {name: name for name in (*vars(flags), *curation, *vars(self.running))}
        flag_of |= {name: flag for flag, name in SETTING_OF.items()}
        with naming_flags(flag_of):  # in a dry run too
            check_options(batch_size=self.running.batch_size, workers=self.running.workers, **curation)
            shard = None if self.running.shard is None else Shard.parse(self.running.shard)

        jobs = self._load_jobs(flags)
        if self.output is None or self.dry_run:
            sys.stdout.writelines(json.dumps(job.as_row()) + "\n" for job in (shard.select(jobs) if shard else jobs))
            return 0
        model = flags.model_name()
        with naming_flags(flag_of):
            curation = self._loaded_judge(curation)
            options = self._load_options(flags, model, jobs, self.output.expanduser()) | curation | vars(self.running)
            report = omni_pipelines.render_batch(
                jobs, self.output, model, step_cache=step_cache, metadata=flags.metadata, **options
            )
        for name, reason in list(report.failed.items())[:_SHOWN_FAILURES]:
            print(f"omni: {name} failed. {reason}", file=sys.stderr)
        print(report)
        return 1 if report.failed else 0

    def _load_jobs(self, flags: SamplingFlags) -> "list[omni_pipelines.Job]":
        defaults: dict[str, Any] = flags.arguments() | {"count": flags.count}
        if is_world_model(flags.model, flags.revision):
            defaults["pipeline"] = "world"
        with naming_flags({"allow_urls": "allow_urls", "each": "each"}):  # Other names are those of columns.
            jobs = omni_pipelines.load_jobs(self.files or None, **vars(self.jobs), **defaults)
        if labels := dict.fromkeys(name for job in jobs for name in job.labels):
            print(f"omni: these columns are labels, which change no render: {', '.join(labels)}", file=sys.stderr)
        return jobs

    def _loaded_judge(self, curation: dict[str, Any]) -> dict[str, Any]:
        """The judge loads first, so that the model is fitted to what is left. Ray's workers load their own."""
        name = self.curation.judge
        if name in (None, REASONER) or self.running.workers or self.running.ray_address:
            return curation
        device = self.curation.judge_device or pick_device(self.loading.device)
        judge = load_judge(str(name), ask=self.curation.ask, device=device)
        return curation | {"judge": judge, "ask": None, "judge_device": None}

    def _load_options(
        self, flags: SamplingFlags, model: str, jobs: "list[omni_pipelines.Job]", folder: Path
    ) -> dict[str, Any]:
        from omni_pipelines.apps.batch.store.log import recorded_dtypes

        if self.running.ray_address:  # The workers' devices are not known here.
            return flags.auto_options(flags.device)
        judging = {"judge": REASONER} if self.curation.judge == REASONER else {}  # It needs the text tower in memory.
        calls = ((job.pipeline, job.arguments | judging) for job in jobs)
        starts_anew = flags.dtype or self.running.overwrite
        resumed: Any = None if starts_anew else recorded_dtypes(folder, (job.name for job in jobs))
        if resumed is None:
            return flags.fitted_options(model, calls)
        # The plan may not choose another dtype. `render_batch` then sets the recorded one of each component.
        options = replace(flags, dtype=resumed["transformer"]).fitted_options(model, calls)
        del options["torch_dtype"]
        return options
