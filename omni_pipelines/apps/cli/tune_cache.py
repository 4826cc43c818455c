"""`omni tune-cache`: searches for a step cache's settings, or fits a step plan, on the user's prompts."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, MemoryFlags
from omni_pipelines.apps.cli.setting_flags import SETTING_GROUPS, SettingFlags, given_settings
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.files import file_digest, require_writable
from omni_pipelines.media.public_names import source_name
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.modes import input_paths, mode_for

Method = Literal["plan", "seacache", "cache-dit", "steps"]
_USUAL_PSNR = 30.0


@dataclass(kw_only=True)
class TuneCache(SettingFlags, MemoryFlags):
    """Find the fastest step plan or step cache that keeps the quality of your prompts.

    It compares a step plan, SeaCache, cache-dit and simply fewer steps by their forward passes. Half of the prompts fit
    and rank the candidates, and the other half check the winner. The flags for settings describe the calls to tune for,
    as in `omni generate`. If it is stopped, the same command resumes. It needs the extra `tune`.
    """

    GROUPS = {
        "Prompts and output": "prompts prompt_files output",
        "Goal": "method min_psnr min_ssim passes",
        **LOADING_GROUPS,
        **SETTING_GROUPS,
    }
    EXAMPLES = (
        'omni tune-cache "a red cube" "a blue cone" "a green sphere" "a yellow cone"',
        "omni tune-cache --prompt-files captions/*.json --method plan --passes 20",
    )

    prompts: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="PROMPTS ...")] = ()
    """Two or more prompts like those that you will render. A step plan needs about 24 for images, or 6 for videos."""
    prompt_files: tuple[Path, ...] = ()
    """Read more prompts from these text or JSON files, one from each."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"])] = Path("tuned")
    """The folder for cache.json, plot.png and sheet.png."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m"])] = "mini"
    """The model to tune for, as a Hub id or a folder."""
    method: Method | None = None
    """Try only this method. Default: all of them."""
    min_psnr: float | None = None
    """The PSNR in dB that the worst prompt has to reach against the exact result. Default: 30."""
    min_ssim: float = 0.0
    """The SSIM that the worst prompt has to reach too."""
    passes: int | None = None
    """In place of --min-psnr, find the best quality within this many forward passes. A guided step takes two."""
    negative_prompt: str | None = None
    """What guidance steers away from, in place of the recipe's or the checkpoint's own negative prompt."""

    def run(self) -> int:
        prompts = [*self.prompts, *map(read_prompt_file, self.prompt_files)]
        self._check(prompts)
        search = require("omni_pipelines.apps.tuner.search", "tune")
        report = require("omni_pipelines.apps.tuner.report", "tune")
        stores = require("omni_pipelines.apps.tuner.store", "tune")
        runs = self.output / stores.FOLDER
        for name in (report.SETTINGS, report.PLOT, report.SHEET):
            require_writable(self.output / name)
            is_from_missed_goal = name == report.PLOT and runs.is_dir()
            if (self.output / name).exists() and not is_from_missed_goal:
                raise FileExistsError(f"{self.output / name} exists. Choose another folder with -o.")

        usual_psnr = _USUAL_PSNR if self.passes is None else 0.0
        goal = search.Goal(usual_psnr if self.min_psnr is None else self.min_psnr, self.min_ssim, self.passes)
        pipeline, arguments = self._load(prompts)
        plan = pipeline.plan(prompts[0], **arguments)
        store = stores.Store(self.output, _work(pipeline, prompts, arguments))
        methods = self._methods(plan.request.num_inference_steps, search.candidates.has_cache_dit())
        tuning = search.tune(pipeline, prompts, arguments, goal, methods, store, print)

        size = f"{plan.workload.width}×{plan.workload.height}" + f"×{plan.total_frames}" * (plan.total_frames > 1)
        title = f"{source_name(self.model)}, {size}, {plan.steps // plan.chunks} steps"
        for path in report.write_report(self.output, tuning, goal, title):
            print(f"Wrote {path.resolve()}")
        if tuning.winner is None:
            print("Nothing faster meets the goal. Render without a step cache, or ask for less.")
            print(f"The same command with a lower goal reuses the runs in {runs}. Otherwise, delete that folder.")
            return 1
        shutil.rmtree(runs)
        print(f"Use it with --cache {self.output / report.SETTINGS}, or pass that path to pipe.enable_cache.")
        return 0

    def _check(self, prompts: list[Any]) -> None:
        if len(prompts) < 2:
            raise ValueError("Give at least two prompts: one to choose a setting on, and one to check it.")
        if not (0 <= (self.min_psnr or 0) < 100 and 0 <= self.min_ssim <= 1):
            raise ValueError("--min-psnr should be from 0 to below 100, and --min-ssim from 0 to 1.")
        if self.passes is not None and (self.passes < 1 or self.min_psnr is not None):
            raise ValueError("--passes should be at least 1, and goes in place of --min-psnr.")

    def _methods(self, steps: int, has_cache_dit: bool) -> set[str]:
        if self.method is not None:
            return {self.method}
        methods = set(get_args(Method))
        if not has_cache_dit:
            print('cache-dit is not tried, since it is not installed: pip install "omni-pipelines[cache-dit]"')
            methods.remove("cache-dit")
        if steps > limit("plan_steps"):
            print(f"Step plans are not tried, since they are fitted on at most {limit('plan_steps')} steps.")
            methods.remove("plan")
        return methods

    def _load(self, prompts: list[Any]) -> tuple[Any, dict[str, Any]]:
        arguments = given_settings(self)
        if arguments.get("num_frames") == 1:  # That is an image.
            del arguments["num_frames"]
        if self.negative_prompt is not None:
            arguments["negative_prompt"] = self.negative_prompt
        mode = mode_for(arguments)
        if mode != "action":  # A policy checkpoint has a domain of its own.
            pipeline_class(mode).check_arguments(prompt=prompts, **arguments)
        options = self.fitted_options(self.model, [(mode, arguments)])
        pipeline = pipeline_class(mode).from_pretrained(self.model, **options)
        if pipeline.checkpoint.distilled_steps:
            raise ValueError("A distilled checkpoint takes a few fixed steps, which leaves nothing to tune.")
        pipeline.set_progress_bar_config(desc="step plan", leave=False, disable=None)
        pipeline.sessions.limit(max_bytes=0)  # With a prefix cache, only the first run would pay for the prefill.
        return pipeline, arguments


def _work(pipeline: Any, prompts: list[Any], arguments: dict[str, Any]) -> list[Any]:
    """All that the tuner's runs depend on."""
    inputs = {name: file_digest(path) for name, path in input_paths(arguments).items() if Path(path).is_file()}
    return [omni_pipelines.identify_model(pipeline).weights, prompts, repr(sorted(arguments.items())), inputs]
