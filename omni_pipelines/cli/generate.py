import inspect
import re
import sys
from dataclasses import dataclass, fields
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import omni_pipelines
from omni_pipelines.cli.placement import Placement
from omni_pipelines.media.files import (
    ACTIONS_SUFFIX,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    numbered,
    require_suffix,
    require_writable,
)
from omni_pipelines.media.text_files import read_json_file, read_text

ABOUT_MINI = """\
mini is a built-in miniature, nowhere near Cosmos3's quality. At 128x128 it draws one or two solids (cube, sphere,
cone, cylinder) in red, green, blue, yellow, purple or orange; left, middle or right; on a white, black or wooden
table. In a clip, one solid moves left or right. For anything else, use --model nvidia/Cosmos3-Nano."""

Strength = Literal["very_low", "low", "medium", "high", "very_high"]
# A flag has the name of the pipeline's argument, but for these.
ARGUMENT_OF = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "frames": "num_frames",
    "sound": "enable_sound",
    "keep": "condition_video_keep",
    "keep_frames": "condition_frame_indexes_vision",
    "control": "controls",
    "control_weight": "control_weights",
    "chunk_frames": "num_video_frames_per_chunk",
    "overlap": "num_conditional_frames",
    "start_frames": "num_first_chunk_conditional_frames",
    "domain": "domain_name",
    "action_mode": "mode",
}
NOT_ARGUMENTS = {
    "device",
    "dtype",
    "output",
    "model",
    "prompt_file",
    "negative_prompt_file",
    "count",
    "metadata",
    "safety_checker",
}


@dataclass
class Generate(Placement):
    """Make an image or a clip. Settings that you leave out take the recipe's values for the model.

    --control selects transfer and --domain selects actions. Otherwise it is a clip if the output is .mp4 or .gif,
    or if you give --image, --video, --frames, --fps or --sound.
    """

    prompt: tyro.conf.Positional[str | None] = None
    """What to show, as text or as a JSON caption."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """.png, .jpg, .webp, .mp4 or .gif. An existing file is kept, and the new one gets a number."""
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

    frames: int | None = None
    fps: float | None = None
    sound: bool = False
    image: Path | None = None
    """The clip's first frame."""
    video: Path | None = None
    """A clip to continue, to derive controls from, or to read actions from."""
    keep: Literal["first", "last"] | None = None
    """Which end of --video to continue."""
    keep_frames: tuple[int, ...] | None = None
    """The latent frames to keep from --video."""

    control: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Transfer: NAME=CLIP for edge, blur, depth, seg or wsm; or just edge or blur, to derive it from --video."""
    control_weight: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Transfer: NAME=WEIGHT, for each control."""
    control_guidance: float | None = None
    control_guidance_interval: tuple[float, float] | None = None
    edge_threshold: Strength | None = None
    blur_strength: Strength | None = None
    chunk_frames: int | None = None
    """Transfer: a longer clip is made in chunks of this many frames."""
    overlap: int | None = None
    """Transfer: the frames that two chunks share."""
    start_frames: int | None = None
    """Transfer: the frames of --video that the clip starts with."""

    domain: str | None = None
    """Actions: the embodiment, such as umi, av or droid_lerobot. Predictions go to NAME.actions.json."""
    actions: Path | None = None
    """Actions: a JSON file of rows to play out from --image."""
    action_mode: Literal["forward_dynamics", "inverse_dynamics", "policy"] | None = None
    """Actions: if left out, the one that fits --actions, --video or --image."""
    chunk_size: int | None = None
    resolution_tier: Literal[256, 480, 704, 720] | None = None
    view_point: Literal["ego_view", "third_person_view", "wrist_view", "concat_view"] | None = None

    def run(self) -> int:
        mode, arguments = self._mode(), self._arguments()
        output = self.output or Path("output.png" if mode == "Image" else "output.mp4")
        require_suffix(output, IMAGE_SUFFIXES if mode == "Image" else VIDEO_SUFFIXES)
        require_writable(output)
        kind = getattr(omni_pipelines, f"Cosmos3{mode}Pipeline")
        if unfit := sorted(arguments.keys() - inspect.signature(kind.__call__).parameters.keys()):
            raise ValueError(f"{_as_flags(f'`{unfit[0]}`')} does not apply to {mode.lower()} generation.")

        arguments["num_images_per_prompt" if mode == "Image" else "num_videos_per_prompt"] = self.count
        try:
            kind.check_arguments(**arguments)
            result, paths = self._render(kind, arguments, output, streamed=mode != "Image")
        except ValueError as error:
            raise ValueError(_as_flags(str(error))) from error
        for path, seed in zip(paths, result.seeds, strict=True):
            actions = f" and {path.with_suffix(ACTIONS_SUFFIX).name}" if result.get("actions") is not None else ""
            print(f"Wrote {path.resolve()}{actions} (seed {seed})")
        return 0

    def _render(self, kind: Any, arguments: dict[str, Any], output: Path, *, streamed: bool) -> tuple[Any, list[Path]]:
        if self.model == "mini":
            print(ABOUT_MINI, file=sys.stderr)
        unguarded = {} if self.safety_checker else {"safety_checker": None}
        pipeline = kind.from_pretrained(self.model, **self.load_options(), **unguarded)
        if streamed:
            result = pipeline(**arguments, save_to=_unused(output, self.count), save_metadata=self.metadata)
            return result, result.frames
        result = pipeline(**arguments)
        return result, result.save(_unused(output, self.count), metadata=self.metadata)

    def _mode(self) -> str:
        if self.control:
            return "Transfer"
        if self.domain is not None:
            return "Action"
        if self.actions or self.action_mode:
            raise ValueError("Actions need a --domain, such as umi or av.")
        moving = self.output is not None and self.output.suffix.lower() in (".mp4", ".gif")
        asked = any(value is not None for value in (self.image, self.video, self.frames, self.fps))
        return "Video" if moving or asked or self.sound else "Image"

    def _arguments(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in NOT_ARGUMENTS}
        values["prompt"] = _text_or_file("a prompt", self.prompt, "--prompt-file", self.prompt_file)
        if values["prompt"] is None:
            raise ValueError('Say what to draw, as in: omni generate "a red cube on a white table"')
        values["negative_prompt"] = _text_or_file(
            "--negative-prompt", self.negative_prompt, "--negative-prompt-file", self.negative_prompt_file
        )
        values["sound"], values["control"] = self.sound or None, _pairs("--control", self.control) or None
        try:
            values["control_weight"] = {
                name: float(text or "") for name, text in _pairs("--control-weight", self.control_weight).items()
            } or None
        except ValueError:
            raise ValueError("--control-weight takes NAME=NUMBER once for each control, as in edge=0.7") from None
        files = [(name, values[name]) for name in ("image", "video", "actions")]
        for name, path in [*files, *(("control", path) for path in (values["control"] or {}).values())]:
            if path is not None and not Path(path).expanduser().is_file():
                raise FileNotFoundError(f"--{name}: there is no file {path}.")
        return {ARGUMENT_OF.get(name, name): value for name, value in values.items() if value is not None}


def _as_flags(message: str) -> str:
    """Errors name the pipeline's arguments, but the user typed flags."""
    flags = {
        ARGUMENT_OF.get(field.name, field.name): field.name for field in fields(Generate) if field.name != "prompt"
    }
    flags |= {"num_images_per_prompt": "count", "num_videos_per_prompt": "count"}
    return re.sub(
        r"`(\w+)`", lambda name: f"--{flags[name[1]].replace('_', '-')}" if name[1] in flags else name[0], message
    )


def _pairs(flag: str, items: tuple[str, ...]) -> dict[str, str | None]:
    pairs = {name: value or None for name, _, value in (item.partition("=") for item in items)}
    if len(pairs) < len(items):
        raise ValueError(f"{flag} names a control twice.")
    return pairs


def _text_or_file(text_name: str, text: str | None, file_name: str, path: Path | None) -> Any:
    if path is None:
        return text
    if text is not None:
        raise ValueError(f"Give {text_name} or {file_name}, not both.")
    content = read_json_file(path) if path.suffix.lower() == ".json" else read_text(path).strip()
    if not content or not isinstance(content, str | dict):
        raise ValueError(f"{path} should hold one prompt: text, or a caption as a JSON object.")
    return content


def _unused(path: Path, files: int) -> Path:
    def taken(file: Path) -> bool:
        return file.exists() or file.with_suffix(ACTIONS_SUFFIX).exists()

    names = (path if attempt == 1 else path.with_stem(f"{path.stem}_{attempt}") for attempt in count(1))
    return next(name for name in names if not any(map(taken, numbered(name, files))))
