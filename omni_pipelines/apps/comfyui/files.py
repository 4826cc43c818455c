"""The checkpoints, step caches and LoRAs that the nodes offer."""

from collections.abc import Iterator
from pathlib import Path

import folder_paths

FOLDER = "cosmos3"
PUBLISHED = [f"nvidia/Cosmos3-{name}" for name in ("Edge", "Nano", "Super", "Super-Text2Image", "Super-Image2Video")]

folder_paths.add_model_folder_path(FOLDER, str(Path(folder_paths.models_dir, FOLDER)))


def checkpoints() -> dict[str, str]:
    """What `from_pretrained` takes for each choice. A folder comes before a built-in or Hub model of its name."""
    local: dict[str, str] = {}
    for root, config in _found("*/transformer/config.json", "*/*/transformer/config.json"):
        folder = config.parents[1]
        local.setdefault(folder.relative_to(root).as_posix(), str(folder))
    return {name: name for name in ("mini", *PUBLISHED)} | local


def step_caches() -> dict[str, str]:
    """What a call's `step_cache` takes for each choice."""
    choices = {"seacache": "seacache"}
    for _, file in _found("*.json"):
        choices.setdefault(file.name, str(file))
    return choices


def loras() -> list[str]:
    return [name for name in folder_paths.get_filename_list("loras") if name.endswith(".safetensors")]


def lora_path(name: str) -> str:
    return folder_paths.get_full_path_or_raise("loras", name)


def chosen(choices: dict[str, str], name: str) -> str:
    """ComfyUI checks a choice that was made in the widget, but not one that comes from another node."""
    if name not in choices:
        raise ValueError(f"{name!r} is not one of {', '.join(choices)}.")
    return choices[name]


def _found(*patterns: str) -> Iterator[tuple[Path, Path]]:
    for root in map(Path, folder_paths.get_folder_paths(FOLDER)):
        for pattern in patterns:
            for path in sorted(root.glob(pattern)):
                yield root, path
