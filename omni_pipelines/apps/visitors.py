"""What the demo and the server show of a model to people who did not load it."""

from pathlib import Path
from typing import Any

from omni_models.loading.adapters import adapter_names, fused_weights
from omni_models.runtime.memory import is_offloaded


def public_name(pipeline: Any) -> str:
    """The model's name, without the path to its folder."""
    name = pipeline.name_or_path or "Cosmos3"
    is_folder = name != "mini" and Path(name).expanduser().is_dir()
    return f"./{Path(name).resolve().name}" if is_folder else name


def choosable_adapters(transformer: Any) -> dict[str, str]:
    """A label for each adapter's name. One that was given no name is called after its file."""
    if fused_weights(transformer) or is_offloaded(transformer):
        return {}

    def label(name: str) -> str:
        source = transformer.adapter_origins.get(name, {}).get("source")
        return Path(source).name.removesuffix(".safetensors") if source and name.startswith("default") else name

    return {name: label(name) for name in adapter_names(transformer)}
