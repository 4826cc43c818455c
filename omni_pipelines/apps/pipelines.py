"""What the apps say about the models, and how they find a mode's pipeline."""

from pathlib import Path
from typing import Any

import omni_pipelines
from omni_pipelines.spec.modes import request_class

ABOUT_MINI = """\
mini is a built-in miniature, nowhere near Cosmos3's quality. At 128x128 it draws one or two solids (cube, sphere,
cone, cylinder) in red, green, blue, yellow, purple or orange; left, middle or right; on a white, black or wooden
table. In a video, one solid moves left or right."""


def pipeline_class(mode: str) -> Any:
    return getattr(omni_pipelines, f"Cosmos3{request_class(mode).kind.title()}Pipeline")


def public_name(pipeline: "omni_pipelines.Cosmos3Pipeline | omni_pipelines.TextPipeline") -> str:
    """The model's name, without the path to its folder."""
    name = pipeline.name_or_path or "Cosmos3"
    is_folder = name != "mini" and Path(name).expanduser().is_dir()
    return f"./{Path(name).resolve().name}" if is_folder else name
