"""Formats prompts as Cosmos3 saw them in training. The fixed sentences must match that format exactly."""

import json
import warnings
from dataclasses import dataclass
from typing import Any

from omni_pipelines.spec.limits import parse_json
from omni_pipelines.spec.recipes import Recipe

SYSTEM_PROMPT = "You are a helpful assistant who will generate {medium}s from a give prompt."  # "give" is as trained
TRANSFER_SYSTEM_PROMPT = (
    "You are a helpful assistant that generates images or videos following the user's instructions and control "
    "signals (edge maps, blur, depth, or segmentation)."
)
EDIT_SYSTEM_PROMPT = "You are a helpful assistant who will edit images based on the user's instructions."
DURATION = "The video is {no}{seconds:.1f} seconds long and is {no}of {fps:.0f} FPS."
RESOLUTION = "This {medium} is {no}of {height}x{width} resolution."
FOLLOW_CONTROLS = (
    "Follow the {names} control video precisely: shape, contour, silhouette, position, and motion of every visible "
    "structure must align with the {names} signal at every frame."
)
FRAMINGS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
    "top_down_2d_view": "This video is captured from a top-down view of a flat 2D scene.",
    "video_game_view": "This video is captured from an in-game camera perspective in a virtual environment.",
}
FRAMINGS["three_camera_view"] = (
    f"{FRAMINGS['concat_view']} The top row is from the wrist-mounted camera. The bottom row contains two horizontally "
    "concatenated third-person perspective views of the scene from opposite sides, with the robot visible."
)
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


@dataclass(frozen=True)
class PromptMetadata:
    """What a prompt's metadata says about the output."""

    height: int
    width: int
    num_frames: int = 1
    fps: float = 24.0
    states_resolution: bool = True
    states_duration: bool = True
    is_transfer: bool = False
    named_controls: tuple[str, ...] = ()  # those that the prompt's last sentence tells the model to follow
    is_edit: bool = False

    @property
    def medium(self) -> str:
        return "image" if self.num_frames == 1 else "video"

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps

    @property
    def system_prompt(self) -> str:
        if self.is_edit:
            return EDIT_SYSTEM_PROMPT
        return TRANSFER_SYSTEM_PROMPT if self.is_transfer else SYSTEM_PROMPT.format(medium=self.medium)

    def sentences(self, *, negated: bool) -> list[str]:
        no = "not " if negated else ""
        duration = DURATION.format(no=no, seconds=self.seconds, fps=self.fps)
        resolution = RESOLUTION.format(no=no, medium=self.medium, height=self.height, width=self.width)
        sentences = []
        if self.states_duration and self.num_frames > 1:
            sentences.append(duration)
        if self.states_resolution:
            sentences.append(resolution)
        return sentences

    def stamp(self, caption: dict[str, Any]) -> dict[str, Any]:
        """The caption with its metadata fields overwritten. Existing keys keep their order."""
        if self.num_frames == 1:
            caption = {key: value for key, value in caption.items() if key not in ("duration", "fps")}
        elif self.states_duration:
            caption = caption | {"duration": f"{int(self.seconds)}s", "fps": float(self.fps)}
        if self.states_resolution:
            aspect = self.width / self.height
            across, down = min(ASPECT_RATIOS, key=lambda ratio: abs(ratio[0] / ratio[1] - aspect))
            caption = caption | {"resolution": {"H": self.height, "W": self.width}, "aspect_ratio": f"{across},{down}"}
        return caption


def format_prompt(prompt: str, metadata: PromptMetadata, recipe: Recipe) -> str:
    caption = json_object(prompt) if recipe.rewrites_json else None
    if caption is None:
        text = _append(prompt, metadata.sentences(negated=False), recipe)
    else:
        text = json.dumps(metadata.stamp(caption))
    if metadata.named_controls:
        return f"{text} {FOLLOW_CONTROLS.format(names=', '.join(metadata.named_controls))}"
    return text


def action_caption(instruction: str, metadata: PromptMetadata, view_point: str, recipe: Recipe) -> str:
    """The instruction inside the JSON caption that the model was trained on, unless it is such a caption already."""
    instruction = instruction.strip()
    if recipe.rewrites_json and not instruction:
        return ""
    caption = json_object(instruction)
    if caption is not None and not recipe.rewrites_json:
        warnings.warn("As in diffusers, a JSON caption is taken for an instruction and wrapped again.", stacklevel=2)
    if caption is None or not recipe.rewrites_json:
        caption = _caption_around(instruction, metadata.seconds, view_point)
    caption = metadata.stamp(caption)
    if recipe.has_two_by_three and 3 * metadata.width == 2 * metadata.height:
        caption["aspect_ratio"] = "2,3"
    return json.dumps(caption)


def _caption_around(instruction: str, duration: float, view_point: str) -> dict[str, Any]:
    if instruction and instruction[-1] not in ".!?":
        instruction += "."
    minutes, seconds = divmod(round(duration), 60)
    action = {"time": f"0:00-{minutes}:{seconds:02d}", "description": instruction}
    return {"cinematography": {"framing": FRAMINGS[view_point]}, "actions": [action]}


def format_negative(prompt: str, metadata: PromptMetadata, recipe: Recipe) -> str:
    text = _append(prompt, metadata.sentences(negated=recipe.negates_metadata), recipe)
    return text.lstrip(".").strip() if recipe.strips_prompt else text


def _append(text: str, sentences: list[str], recipe: Recipe) -> str:
    if recipe.strips_prompt:
        text = text.strip()
    for sentence in sentences:
        text = text.rstrip(".")
        text = f"{text}. {sentence}" if text or recipe.strips_prompt else sentence
    return text


def json_object(text: str) -> dict[str, Any] | None:
    try:
        parsed = parse_json(text)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
