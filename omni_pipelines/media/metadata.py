"""The settings that a saved file carries. docs/reference/media.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av
from PIL import ExifTags, Image

from omni_pipelines.media.public_names import public_adapter, public_settings, source_name
from omni_pipelines.spec.errors import ArgumentError, Detail
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.limits import parse_json, require_within

METADATA_VERSION = 2


def metadata_json(
    pipeline: str | None,
    model: str | None,
    settings: Mapping[str, Any],
    **others: Any,
) -> str:
    """The settings as JSON, without folders or empty `others`. It is ASCII, so every container format can hold it."""
    record = {
        "omni_pipelines": METADATA_VERSION,
        "pipeline": pipeline,
        "model": model and source_name(model),
        "settings": public_settings(settings),
    }
    others["adapters"] = [public_adapter(adapter) for adapter in others.get("adapters", ())]
    return json.dumps(record | {key: value for key, value in others.items() if value})


def parameters_text(metadata: str) -> str:
    """The metadata in Stable Diffusion web UI's format, which image viewers and galleries can show."""
    record = json.loads(metadata)
    settings = record["settings"]
    facts = {
        "Steps": settings.get("num_inference_steps"),
        "CFG scale": settings.get("guidance_scale"),
        "Seed": settings.get("seed"),
        "Size": f"{settings['width']}x{settings['height']}" if "width" in settings else None,
        "Model": record["model"],
    }
    pairs = (f"{name}: {_quoted(str(value))}" for name, value in facts.items() if value is not None)
    lines = [settings.get("prompt", "")]
    if settings.get("negative_prompt"):
        lines.append(f"Negative prompt: {settings['negative_prompt']}")
    lines.append(", ".join(pairs))
    return "\n".join(lines).replace("\0", "")


def _quoted(value: str) -> str:
    has_separator = any(character in value for character in ",:\n")
    return json.dumps(value, ensure_ascii=False) if has_separator else value


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The `pipeline`, `model` and `settings` that made an image or a video, and whatever else shaped it."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    try:
        text = _stored_text(file)
    except (OSError, ValueError, SyntaxError, av.FFmpegError, Image.DecompressionBombError) as error:
        cause = Detail(f" ({error})")
        raise ArgumentError("{} is damaged, or is no PNG, JPEG, WebP, GIF or MP4{}.", file, cause) from None
    try:
        record = parse_json(text)
        version = record["omni_pipelines"]
    except (ValueError, TypeError, KeyError):
        raise ArgumentError(
            "{} holds no settings. It was saved without metadata, or by another program.", file
        ) from None
    if version not in range(1, METADATA_VERSION + 1):
        raise ArgumentError("{} has settings of version {!r}. Upgrade omni-pipelines to read them.", file, version)
    kinds: dict[str, Any] = {
        "pipeline": str,
        "settings": dict,
        "model": str | None,
        "cache": dict | None,
        **dict.fromkeys(("attention_backend", "quantize", "dtype", "revision", "model_digest"), str | None),
        **dict.fromkeys(("scheduler", "input_digests"), dict | None),
        **dict.fromkeys(("adapters", "not_recorded"), list | None),
        "stopped_after": int | None,
    }
    for name, kind in kinds.items():
        if not isinstance(record.get(name), kind):
            raise ArgumentError("The settings in {} are damaged: see their `{}`.", file, name)
    if not all(isinstance(adapter, dict) for adapter in record.get("adapters") or ()):
        raise ArgumentError("The settings in {} are damaged: see their `adapters`.", file)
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
        with av.open(file.resolve(), format="mp4", metadata_errors="replace") as video:
            return video.metadata.get("comment")
