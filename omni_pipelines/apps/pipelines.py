"""What the apps say about the models, and how they find a mode's pipeline."""

from pathlib import Path
from typing import Any

from PIL import Image

import omni_pipelines
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.modes import request_class
from omni_pipelines.spec.tiers import untrained_aspects

ABOUT_MINI = """\
mini is a built-in miniature, nowhere near Cosmos3's quality. At 128x128 it draws one or two solids (cube, sphere,
cone, cylinder) in red, green, blue, yellow, purple or orange; left, middle or right; on a white, black or wooden
table. In a video, one solid moves left or right."""
ABOUT_MINI_WORLD = """\
mini-world is a built-in miniature of a world model, nowhere near Cosmos3's quality. At 128x128 it moves one of mini's
solids as it is told. An action is two numbers a frame, right and up, from -1 to 1."""
TAKES_NO_STEP_CACHE = "A world model takes no step cache, since it has no steps to spare."
ABOUT = {"mini": ABOUT_MINI, "mini-world": ABOUT_MINI_WORLD}


def pipeline_class(mode: str) -> Any:
    return getattr(omni_pipelines, f"Cosmos3{request_class(mode).kind.title()}Pipeline")


def is_world_model(name: PathLike | None, revision: str | None = None) -> bool:
    """By its configs. A checkpoint that cannot be read is none, and loading it will say what is wrong."""
    if name is None or name == "mini":  # This spares the default model the import of torch.
        return False
    try:
        return omni_pipelines.Estimator.of(name, revision).checkpoint.supports("world")
    except (OSError, ValueError):
        return False


def rollout_to_estimate(checkpoint: Checkpoint, **given: int) -> dict[str, Any]:
    """The arguments of a world model's rollout with this `width`, `height` or `num_frames`, for a memory estimate."""
    assert checkpoint.world is not None
    arguments: dict[str, Any] = {**given, "save_to": "rollout.mp4"}  # An MP4 is not held in memory.
    if checkpoint.world.takes_actions:
        return arguments
    frames = arguments.pop("num_frames", 1) if checkpoint.world.window_frames is None else 1
    blank = Image.new("RGB", (given.get("width", 832), given.get("height", 480)))
    return arguments | {"controls": {checkpoint.world.conditioning.hints[0]: [blank] * frames}, "num_frames": frames}


def cautions(plan: "omni_pipelines.Plan[Any]") -> list[str]:
    """A sentence for each way in which a call goes past what the model was trained for."""
    request, workload = plan.request, plan.workload
    size = (workload.height, workload.width, workload.frames)
    has_image = getattr(request, "image", None) is not None
    aspects = untrained_aspects(request.kind, plan.checkpoint, *size, has_image=has_image)
    return [f"This model is not made for {aspect}. Expect a poor result." for aspect in aspects]


def public_name(pipeline: "omni_pipelines.Cosmos3Pipeline | omni_pipelines.TextPipeline") -> str:
    """The model's name, without the path to its folder."""
    name = pipeline.name_or_path or "Cosmos3"
    is_folder = name not in ABOUT and Path(name).expanduser().is_dir()
    return f"./{Path(name).resolve().name}" if is_folder else name
