"""The settings that a saved file carries. docs/media.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av
from PIL import ExifTags, Image

from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.limits import parse_json, require_within

METADATA_VERSION = 1


def metadata_json(
    pipeline: str | None,
    model: str | None,
    settings: Mapping[str, Any],
    cache: Mapping[str, Any] | None,
    approximate_attention: str | None = None,
) -> str:
    """ASCII, so that every container can hold it."""
    record = {"omni_pipelines": METADATA_VERSION, "pipeline": pipeline, "model": model, "settings": settings}
    approximations = {"cache": cache, "attention_backend": approximate_attention}
    return json.dumps(record | {name: value for name, value in approximations.items() if value})


def parameters_text(metadata: str) -> str:
    """The same in the form that image viewers and galleries know from Stable Diffusion web UI."""
    record = json.loads(metadata)
    settings = record["settings"]
    facts = {
        "Steps": settings.get("num_inference_steps"),
        "CFG scale": settings.get("guidance_scale"),
        "Seed": settings.get("seed"),
        "Size": f"{settings.get('width')}x{settings.get('height')}",
        "Model": record["model"],
    }
    pairs = (f"{name}: {_quoted(str(value))}" for name, value in facts.items() if value is not None)
    negative = [f"Negative prompt: {settings['negative_prompt']}"] if settings.get("negative_prompt") else []
    return "\n".join([settings.get("prompt", ""), *negative, ", ".join(pairs)]).replace("\0", "")


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if set(value) & set(",:\n") else value


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `pipeline`, `model`, `settings` and perhaps `cache` and `attention_backend` that made a picture or clip."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    try:
        text = _stored_text(file)
    except (OSError, ValueError, SyntaxError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is damaged, or is no PNG, JPEG, WebP, GIF or MP4 ({error}).") from None
    try:
        record = parse_json(text)
        version = record["omni_pipelines"]
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{file} holds no settings. It was saved without metadata, or by another program.") from None
    if version != METADATA_VERSION:
        raise ValueError(f"{file} has settings of version {version!r}. Upgrade omni-pipelines to read them.")
    kinds: dict[str, Any] = {"pipeline": str, "settings": dict, "model": str | None, "cache": dict | None}
    kinds["attention_backend"] = str | None
    if wrong := [name for name, kind in kinds.items() if not isinstance(record.get(name), kind)]:
        raise ValueError(f"The settings in {file} are damaged: see their `{wrong[0]}`.")
    return record


def _stored_text(file: Path) -> Any:
    try:
        with Image.open(file, formats=["PNG", "JPEG", "WEBP", "GIF"]) as image:
            if image.format == "PNG" and "omni" not in image.info:
                require_within("input_pixels", image.width * image.height, "it")
                image.load()  # an editor may have moved the text behind the pixels
            info = image.info
            return info.get("omni") or image.getexif().get(ExifTags.Base.ImageDescription) or info.get("comment")
    except Image.UnidentifiedImageError:
        with av.open(file.resolve(), format="mp4", metadata_errors="replace") as clip:
            return clip.metadata.get("comment")
