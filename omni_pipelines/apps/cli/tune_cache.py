"""`omni tune-cache`: searches for a step cache's settings on the user's prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import Placement
from omni_pipelines.media.files import require_writable
from omni_pipelines.media.public_names import source_name
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.extras import require


@dataclass
class TuneCache(Placement):
    """Find the fastest of SeaCache, cache-dit and fewer steps that stays above a quality floor on your prompts.

    Half of the prompts rank about 17 settings, and the other half check the best. Use an otherwise idle machine.
    """

    prompts: tyro.conf.Positional[tuple[str, ...]] = ()
    """Two or more, like the ones that you will render."""
    prompt_files: tuple[Path, ...] = ()
    """More prompts: a text or JSON file for each."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"])] = Path("tuned")
    """A folder for cache.json, plot.png and sheet.png."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m"])] = "mini"
    min_psnr: float = 30.0
    """In dB, for the worst prompt, against the run without a cache."""
    min_ssim: float = 0.0
    frames: int = 1
    """More than 1 tunes for videos."""
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    recipe: Literal["nvidia", "diffusers"] = "nvidia"

    def run(self) -> int:
        prompts = [*self.prompts, *map(read_prompt_file, self.prompt_files)]
        if len(prompts) < 2:
            raise ValueError("Give at least two prompts: one to choose a setting on, and one to check it.")
        if not (0 <= self.min_psnr < 100 and 0 <= self.min_ssim <= 1):
            raise ValueError("--min-psnr should be from 0 to below 100, and --min-ssim from 0 to 1.")
        tuner = require("omni_pipelines.apps.tuner.search", "tune")
        tuner_report = require("omni_pipelines.apps.tuner.report", "tune")
        for name in (tuner_report.SETTINGS, tuner_report.PLOT, tuner_report.SHEET):
            require_writable(self.output / name)
            if (self.output / name).exists():
                raise FileExistsError(f"{self.output / name} exists. Choose another folder with -o.")

        pipeline, arguments = self._load(prompts)
        if not tuner.has_cache_dit():
            print('cache-dit is not tried, since it is not installed: pip install "omni-pipelines[cache-dit]"')
        floor = tuner.Floor(self.min_psnr, self.min_ssim)
        tuning = tuner.tune(pipeline, prompts, arguments, floor, print)
        _, height, width, _ = tuning.held_out.videos[0].shape
        unit = "frames" if self.frames > 1 else "frame"
        title = f"{source_name(self.model)}, {width}×{height}, {self.frames} {unit}, {tuning.steps} steps"
        for path in tuner_report.write_report(self.output, tuning, floor, title):
            print(f"Wrote {path.resolve()}")
        if tuning.winner is None:
            print("Nothing faster stays above the floor. Render without a step cache, or lower the floor.")
            return 1
        print(f"Use it with --cache {self.output / tuner_report.SETTINGS}, or pass that path to pipe.enable_cache.")
        return 0

    def _load(self, prompts: list[Any]) -> tuple[Any, dict[str, Any]]:
        kind = omni_pipelines.Cosmos3ImagePipeline if self.frames == 1 else omni_pipelines.Cosmos3VideoPipeline
        arguments = {name: getattr(self, name) for name in ("width", "height", "negative_prompt", "recipe")}
        arguments |= {"num_inference_steps": self.steps, "guidance_scale": self.guidance}
        if self.frames != 1:
            arguments["num_frames"] = self.frames
        kind.check_arguments(prompt=prompts, **arguments)
        pipeline = kind.from_pretrained(self.model, **self.load_options())
        if pipeline.checkpoint.distilled_steps:
            raise ValueError("A distilled checkpoint takes a few fixed steps, which leaves nothing to tune.")
        pipeline.set_progress_bar_config(disable=True)
        pipeline.sessions.limit(max_bytes=0)  # With a prefix cache, only the first run would pay for the prefill.
        return pipeline, arguments
