"""The text that Cosmos3 was trained to read. The fixed sentences are its input format, to the letter."""

import json
from dataclasses import dataclass
from typing import Any

from omni_pipelines.cosmos3.recipes import Recipe

SYSTEM_PROMPT = "You are a helpful assistant who will generate {medium}s from a give prompt."  # "give" is as trained
RESOLUTION = "This {medium} is {no}of {height}x{width} resolution."
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


@dataclass(frozen=True)
class Shot:
    """What a prompt's metadata says about the output."""

    height: int
    width: int
    states_resolution: bool = True

    @property
    def medium(self) -> str:
        return "image"

    @property
    def aspect_ratio(self) -> str:
        nearest = min(ASPECT_RATIOS, key=lambda ratio: abs(ratio[0] / ratio[1] - self.width / self.height))
        return "{},{}".format(*nearest)

    def sentences(self, *, negated: bool) -> list[str]:
        facts = {"medium": self.medium, "no": "not " * negated, "height": self.height, "width": self.width}
        return [RESOLUTION.format(**facts)] if self.states_resolution else []

    def stamp(self, caption: dict[str, Any]) -> dict[str, Any]:
        """The caption with its metadata fields overwritten, each in the place where it stood."""
        caption = {key: value for key, value in caption.items() if key not in ("duration", "fps")}
        if self.states_resolution:
            caption |= {"resolution": {"H": self.height, "W": self.width}, "aspect_ratio": self.aspect_ratio}
        return caption


def format_prompt(prompt: str, shot: Shot, recipe: Recipe) -> str:
    if recipe.rewrites_json and (caption := _json_object(prompt)) is not None:
        return json.dumps(shot.stamp(caption))
    return _append(prompt, shot.sentences(negated=False), recipe)


def format_negative(prompt: str, shot: Shot, recipe: Recipe) -> str:
    text = _append(prompt, shot.sentences(negated=recipe.negates_metadata), recipe)
    return text.lstrip(".").strip() if recipe.strips_prompt else text


def _append(text: str, sentences: list[str], recipe: Recipe) -> str:
    text = text.strip() if recipe.strips_prompt else text
    for sentence in sentences:
        text = text.rstrip(".")
        text = f"{text}. {sentence}" if text or recipe.strips_prompt else sentence
    return text


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        parsed = json.loads(text)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
