"""`omni generate`: makes an image or a clip from flags."""

import os
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.sampling import Sampling, text_or_file
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.media.files import numbered
from omni_pipelines.spec.files import ACTIONS_SUFFIX, require_suffix, require_writable
from omni_pipelines.spec.modes import mode_for, parameters_of, request_class, suffixes_of
from omni_pipelines.spec.resolve import resolve


@dataclass
class Generate(Sampling):
    """Make an image or a clip. Settings that you leave out take the recipe's values for the model.

    --control selects transfer and --domain selects actions. Otherwise it is a clip if the output is .mp4 or .gif,
    or if you give --image, --video, --frames, --fps or --sound.
    """

    prompt: tyro.conf.Positional[str | None] = None
    """What to show, as text or as a JSON caption."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """.png, .jpg, .webp, .mp4 or .gif. An existing file is kept, and the new one gets a number."""
    prompt_file: Path | None = None
    """A text or JSON file that holds the prompt."""
    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """A picture or clip from omni: make it again. Other flags win over its settings."""

    guidance_ranks: int | None = None
    """Under torchrun: the groups of processes that share the guidance branches. The rest split the tokens."""
    shard_weights: bool = False
    """Under torchrun: each process holds only its share of the weights."""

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
            return pipeline_class(mode).from_pretrained(model, **options)
        parallel = omni_pipelines.Parallelism(self.guidance_ranks, self.shard_weights)
        return pipeline_class(mode).from_pretrained(model, parallel=parallel, **self.given_options())

    def _generate(self, elsewhere: Path | None = None) -> int:
        with self.naming_flags():
            saved = self._saved()
            typed = self._arguments()
            suffix = self.output.suffix if self.output else ""
            mode = saved.get("pipeline") or mode_for(typed, suffix)
            arguments = saved.get("settings", {}) | typed
            output = self.output or Path("output").with_suffix(suffixes_of(mode)[0])
            self._check(mode, arguments, output)
            count_name = "num_images_per_prompt" if mode == "image" else "num_videos_per_prompt"
            arguments[count_name] = self.count
            resolve(request_class(mode), arguments)
            step_cache = saved.get("cache") if self.cache is None else self.step_cache()
            if step_cache:
                arguments["step_cache"] = step_cache
            self.attention_backend = self.attention_backend or saved.get("attention_backend")

            model = self.model_name(saved.get("model"))
            pipeline = self._load(model, mode, arguments)
            if elsewhere:
                output = elsewhere / output.name
            if mode == "image":
                result = pipeline(**arguments)
                paths = result.save(_unused(output, self.count), metadata=self.metadata)
            else:
                result = pipeline(**arguments, save_to=_unused(output, self.count), save_metadata=self.metadata)
                paths = result.frames
        for caption in result.captions or ():
            print(f"Caption: {caption}")
        for path, seed in zip(paths, result.seeds, strict=True):
            actions = ""
            if result.get("actions") is not None:
                actions = f" and {path.with_suffix(ACTIONS_SUFFIX).name}"
            print(f"Wrote {path.resolve()}{actions} (seed {seed})")
        return 0

    def _saved(self) -> dict[str, Any]:
        if self.source is None:
            return {}
        saved = omni_pipelines.read_metadata(self.source)
        # The file is untrusted, so it may set only what we save ourselves: the settings that determine the picture.
        allowed = {name for name, setting in request_class(saved["pipeline"]).settings().items() if setting.saved}
        if foreign := saved["settings"].keys() - allowed:
            raise ValueError(f"{self.source} has the setting {min(foreign)!r}, which this version does not save.")
        if saved["settings"].get("seed") is None and self.seed is None:
            raise ValueError(f"{self.source} was made from a generator or latents, so it has no seed. Give `seed`.")
        return saved

    def _arguments(self) -> dict[str, Any]:
        prompt = text_or_file("a prompt", self.prompt, "--prompt-file", self.prompt_file)
        arguments = self.arguments()
        if prompt is not None:
            arguments["prompt"] = prompt
        return arguments

    def _check(self, mode: str, arguments: dict[str, Any], output: Path) -> None:
        if "prompt" not in arguments:
            raise ValueError('Say what to draw, as in: omni generate "a red cube on a white table"')
        if mode == "action" and "domain_name" not in arguments:
            raise ValueError("Actions need a --domain, such as umi or av.")
        controls = arguments.get("controls")
        files = [(name, arguments.get(name)) for name in ("image", "video", "actions")]
        if isinstance(controls, dict):
            files += [("controls", path) for path in controls.values()]
        for name, path in files:
            if path is not None and not Path(str(path)).expanduser().is_file():
                raise ValueError(f"`{name}`: there is no file {path}.")
        require_suffix(output, suffixes_of(mode))
        require_writable(output)
        if unfit := arguments.keys() - parameters_of(mode):
            raise ValueError(f"`{min(unfit)}` does not apply to {mode} generation.")


def _unused(path: Path, files: int) -> Path:
    """`path`, or else the first of `stem_2`, `stem_3`, ... under which none of the output files exists."""

    def taken(file: Path) -> bool:
        return file.exists() or file.with_suffix(ACTIONS_SUFFIX).exists()

    candidate = path
    attempt = 1
    while any(taken(file) for file in numbered(candidate, files)):
        attempt += 1
        candidate = path.with_stem(f"{path.stem}_{attempt}")
    return candidate
