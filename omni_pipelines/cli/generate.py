import json
import sys
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from omni_pipelines.cli.placement import Placement
from omni_pipelines.media.files import numbered, require_suffix
from omni_pipelines.media.text_files import read_text

ABOUT_MINI = """\
mini is a built-in miniature, nowhere near Cosmos3's quality. At 128x128 it draws one or two solids (cube, sphere,
cone, cylinder) in red, green, blue, yellow, purple or orange; left, middle or right; on a white, black or wooden
table. For anything else, use --model nvidia/Cosmos3-Nano."""


@dataclass
class Generate(Placement):
    """Draw a prompt. Settings that you leave out take the recipe's values for the model."""

    prompt: tyro.conf.Positional[str | None] = None
    """What to draw, as text or as a JSON caption."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"])] = Path("output.png")
    """A .png, .jpg or .webp file. An existing file is kept, and the new one gets a number."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m"])] = "mini"
    """A Hub id, a folder, or mini: a miniature that knows only coloured solids on a table."""
    prompt_file: Path | None = None
    """A text or JSON file that holds the prompt."""
    negative_prompt: str | None = None
    negative_prompt_file: Path | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None
    guidance_interval: tuple[float, float] | None = None
    """Guide only between these timesteps, which run from 1000 down to 0."""
    flow_shift: float | Literal["scheduler"] | None = None
    seed: int | None = None
    """Random if left out. With --count, the seeds count up from it."""
    count: int = 1
    recipe: Literal["nvidia", "diffusers"] = "nvidia"
    metadata: bool = True
    """Keep the prompt and settings inside the file."""
    safety_checker: bool = True
    """Use NVIDIA's guardrail if the checkpoint asks for it."""

    def run(self) -> int:
        from omni_pipelines.media.write_image import IMAGE_SUFFIXES

        arguments = self._arguments()
        require_suffix(self.output, IMAGE_SUFFIXES)
        _require_writable(self.output)

        from omni_pipelines import Cosmos3ImagePipeline

        if self.model == "mini":
            print(ABOUT_MINI, file=sys.stderr)
        options = self.load_options() | ({} if self.safety_checker else {"safety_checker": None})
        result = Cosmos3ImagePipeline.from_pretrained(self.model, **options)(
            **arguments, num_images_per_prompt=self.count
        )
        paths = result.save(_unused(self.output, self.count), metadata=self.metadata)
        for path, seed in zip(paths, result.seeds, strict=True):
            print(f"Wrote {path.resolve()} (seed {seed})")
        return 0

    def _arguments(self) -> dict[str, Any]:
        prompt = _text_or_file("a prompt", self.prompt, "--prompt-file", self.prompt_file)
        if prompt is None:
            raise ValueError('Say what to draw, as in: omni generate "a red cube on a white table"')
        negative = _text_or_file(
            "--negative-prompt", self.negative_prompt, "--negative-prompt-file", self.negative_prompt_file
        )
        same_name = ("width", "height", "guidance_interval", "flow_shift", "seed", "recipe")
        renamed = {
            "prompt": prompt,
            "negative_prompt": negative,
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance,
        }
        return renamed | {name: getattr(self, name) for name in same_name}


def _text_or_file(text_name: str, text: str | None, file_name: str, path: Path | None) -> Any:
    if path is None:
        return text
    if text is not None:
        raise ValueError(f"Give {text_name} or {file_name}, not both.")
    if not (content := read_text(path).strip()):
        raise ValueError(f"{path} is empty.")
    if path.suffix.lower() != ".json":
        return content
    try:
        caption = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(caption, dict):
        raise ValueError(f"{path} should hold one caption as a JSON object, not a {type(caption).__name__}.")
    return caption


def _require_writable(path: Path) -> None:
    """Find out now, not after the render."""
    folder = path.expanduser().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write in {folder}: {error.strerror}.") from None


def _unused(path: Path, files: int) -> Path:
    names = (path if attempt == 1 else path.with_stem(f"{path.stem}_{attempt}") for attempt in count(1))
    return next(name for name in names if not any(file.exists() for file in numbered(name, files)))
