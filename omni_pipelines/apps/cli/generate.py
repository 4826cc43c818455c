"""`omni generate`: makes an image or a video from flags."""

import os
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.output_names import move_to_unused_names
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, pick_device
from omni_pipelines.apps.cli.sampling import SamplingFlags, checked_cache, text_or_file
from omni_pipelines.apps.cli.setting_flags import SETTING_GROUPS
from omni_pipelines.apps.pipelines import TAKES_NO_STEP_CACHE, is_world_model, pipeline_class
from omni_pipelines.judging.loading import REASONER, load_judge
from omni_pipelines.media.files import require_writable
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import ACTIONS_SUFFIX, require_suffix
from omni_pipelines.spec.judges import JudgeFunction
from omni_pipelines.spec.modes import input_paths, mode_for, parameters_of, request_class, suffixes_of
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.video_requests import CONTROLS

if TYPE_CHECKING:
    from omni_pipelines.apps.cli.replay import Replay


@dataclass
class Generate(SamplingFlags):
    """Generate an image or a video.

    Settings that you leave out take the recipe's values for the model. You get a video if the output is .mp4 or .gif,
    or if you give --video, --frames, --fps or a flag for audio. --image is a video's first frame, unless --strength,
    --mask or a .png or .jpg output makes it the image to edit.

    --control selects transfer, and --domain or --state selects actions. A world model, such as mini-world, makes a
    rollout from --actions or --control.
    """

    GROUPS = {
        "Prompt and output": "prompt prompt_file output metadata source allow_differences",
        **LOADING_GROUPS,
        **SETTING_GROUPS,
        "Judging": "judge ask best_of",
        "Several GPUs, under torchrun": "guidance_ranks shard_weights",
    }
    EXAMPLES = (
        'omni generate "a red cube on a white table" --seed 1 -o cube.png',
        'omni generate "a green cube" --image cube.png --strength 0.5 -o green.png',
        'omni generate "a rainy street" -m nvidia/Cosmos3-Nano -o street.mp4',
    )

    prompt: tyro.conf.Positional[str | None] = None
    """What to generate, as text or as a JSON caption."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The file to write: .png, .jpg, .webp, .mp4, .gif, or .json for actions alone. If it exists, the new file gets a
    number. Default: output.png or output.mp4."""
    prompt_file: Path | None = None
    """Read the prompt from this text or JSON file."""
    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Generate this image or video again, from the settings stored in it. Other flags override them."""
    allow_differences: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --from, continue even if the file was made in a way that cannot be repeated exactly."""
    best_of: int | None = None
    """Generate this many samples, and keep the --count that --judge scores highest."""
    guidance_ranks: int | None = None
    """The number of process groups that divide the guidance branches. Within a group, processes divide the tokens."""
    shard_weights: bool = False
    """Keep only a share of the weights in each process."""

    def run(self) -> int:
        if not self._is_distributed or int(os.environ["RANK"]) == 0:
            return self._generate()
        # Every rank gets the result, but only rank 0 keeps its files and prints.
        with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            return self._generate(Path(folder))

    @property
    def _is_distributed(self) -> bool:
        return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1

    def _load(self, model: str, mode: str, arguments: dict[str, Any]) -> Any:
        if not (self._is_distributed or self.shard_weights or self.guidance_ranks is not None):
            options = self.fitted_options(model, [(mode, arguments)], strict=True)
            if self.source and "torch_dtype" in options and self.dtype is None:
                raise ValueError(
                    f"{self.source} was made in the checkpoint's own dtype, which does not fit in memory here. "
                    "Pass --dtype bfloat16 for a result that differs a little."
                )
            return pipeline_class(mode).from_pretrained(model, **options)
        if self.memory is not None:
            raise ValueError("--memory does not go with torchrun. There, --low-memory and --shard-weights save memory.")
        parallel = omni_pipelines.Parallelism(self.guidance_ranks, self.shard_weights)
        return pipeline_class(mode).from_pretrained(model, parallel=parallel, **self.given_options())

    def _generate(self, elsewhere: Path | None = None) -> int:
        replay = self._replay()
        arguments = typed = self._arguments()
        mode = replay.mode if replay else self._mode_for(typed)
        if replay:
            arguments = self._with_saved(replay, typed)
        output = (self.output or Path("output").with_suffix(suffixes_of(mode)[0])).expanduser()
        self._check(mode, arguments, output)
        count_name = "num_images_per_prompt" if mode == "image" else "num_videos_per_prompt"
        arguments |= {count_name: self.count, **self._judging(output)}
        if mode != "action" or "domain_name" in arguments:  # A policy checkpoint has a domain of its own.
            is_video_file = mode != "image" and not _is_json(output)
            resolve(request_class(mode), arguments | {"save_to": output} if is_video_file else arguments)
        if step_cache := checked_cache(self.cache):
            arguments["step_cache"] = step_cache
        if step_cache and mode == "world":
            raise ArgumentError(TAKES_NO_STEP_CACHE)

        if self.judge not in (None, REASONER):  # It loads first, so that the model is fitted to what is left.
            arguments["judge"] = self._load_judge()
        pipeline = self._load(self.model_name(), mode, arguments)
        if self.judge == REASONER:
            arguments["judge"] = self._load_judge(pipeline)
        if replay:
            replay.check_weights(pipeline)
            replay.restore_scheduler(pipeline)
        if replay and not self.lora:
            replay.restore_adapters(pipeline)
        result, paths = self._render(pipeline, mode, arguments, elsewhere / output.name if elsewhere else output)
        for caption in result.captions or ():
            print(f"Caption: {caption}")
        for index, (path, seed) in enumerate(zip(paths, result.seeds, strict=True)):
            actions = ""
            if result.get("actions") is not None and not _is_json(path):
                actions = f" and {path.with_suffix(ACTIONS_SUFFIX).name}"
            score = f", score {result.scores[index]:.4g}" if result.scores else ""
            print(f"Wrote {path.resolve()}{actions} (seed {seed}{score})")
        return 0

    def _judging(self, output: Path) -> dict[str, Any]:
        """The arguments for judging, with the judge's name until it is loaded."""
        if self.ask and self.judge is None:
            raise ArgumentError("`ask` needs a `judge`.")
        if self.judge is not None and _is_json(output):
            raise ArgumentError("A `judge` needs a video, and a .json `output` has only the actions.")
        return {"judge": self.judge, "best_of": self.best_of}

    def _load_judge(self, pipeline: Any = None) -> JudgeFunction:
        device = pick_device(self.device)
        if device == "cuda" and self._is_distributed:
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        return load_judge(str(self.judge), ask=self.ask, pipeline=pipeline, device=device)

    def _mode_for(self, arguments: dict[str, Any]) -> str:
        if is_world_model(self.model, self.revision):
            return "world"
        return mode_for(arguments, self.output.suffix if self.output else "")

    def _render(self, pipeline: Any, mode: str, arguments: dict[str, Any], output: Path) -> tuple[Any, list[Path]]:
        """The files get their names only once they are whole."""
        with TemporaryDirectory(prefix=".", dir=output.parent) as folder:
            staged = Path(folder, output.name)
            if mode == "image":
                result = pipeline(**arguments)
                files = result.save(staged, metadata=self.metadata)
            elif _is_json(output):
                result = pipeline(**arguments, output_type="actions")
                files = result.save(staged)
            else:
                result = pipeline(**arguments, save_to=staged, save_metadata=self.metadata)
                files = result.frames
            return result, move_to_unused_names(files, output)

    def _replay(self) -> "Replay | None":
        if self.source is None:
            if self.allow_differences:
                raise ValueError("--allow-differences goes with --from.")
            return None
        from omni_pipelines.apps.cli.replay import Replay

        return Replay(self.source.expanduser(), allow_differences=self.allow_differences)

    def _with_saved(self, replay: "Replay", typed: dict[str, Any]) -> dict[str, Any]:
        """The file's settings under the typed ones. It also fills in the flags for loading that were left out."""
        arguments = replay.arguments(typed)
        for name, value in replay.loading_flags(self).items():
            setattr(self, name, value)
        replay.require_complete()
        if self.cache is None and replay.record.get("cache"):
            arguments["step_cache"] = replay.step_cache()
        return arguments if "num_inference_steps" in typed else arguments | replay.early_stop()

    def _arguments(self) -> dict[str, Any]:
        prompt = text_or_file("a prompt", self.prompt, "--prompt-file", self.prompt_file)
        arguments = self.arguments()
        if prompt is not None:
            arguments["prompt"] = prompt
        return arguments

    def _check(self, mode: str, arguments: dict[str, Any], output: Path) -> None:
        if "prompt" not in arguments:
            raise ValueError('Say what to draw, as in: omni generate "a red cube on a white table"')
        if mode == "action" and "domain_name" not in arguments and self.model in (None, "mini"):
            raise ValueError("Actions need a --domain, such as umi or av, or a world model such as -m mini-world.")
        for name, path in input_paths(arguments).items():
            if not Path(path).expanduser().is_file():
                raise ArgumentError("`{}`: there is no file {}.", "controls" if name in CONTROLS else name, path)
        require_suffix(output, (*suffixes_of(mode), ".json") if mode == "action" else suffixes_of(mode))
        require_writable(output)
        if unfit := arguments.keys() - parameters_of(mode):
            raise ArgumentError("`{}` does not apply to {} generation.", min(unfit), mode)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"
