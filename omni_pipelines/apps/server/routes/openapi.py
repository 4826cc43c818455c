"""Describes request bodies for the OpenAPI page. The routes read them by hand, since they come in three encodings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from omni_pipelines.dialects.vllm_omni_fields import MEDIA
from omni_pipelines.spec.modes import MODES

_TYPES: dict[Any, dict[str, str]] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    Path: {"type": "string", "format": "binary"},
}
_EXAMPLE = {"prompt": "A red cube on a white table", "seed": 0}


def settings_body(modes: Sequence[str], media_type: str) -> dict[str, Any]:
    """A field for each setting that the modes declare."""
    properties = {
        "size": {"type": "string", "description": "WIDTHxHEIGHT"},
        "n": {"type": "integer", "description": "How many samples."},
    }
    for mode in modes:
        for name, setting in MODES[mode].settings().items():
            description = setting.help.replace("--", "")
            if aliases := [alias for alias, meant in MEDIA.aliases.items() if meant == name]:
                description = f"{description} Also called {' or '.join(aliases)}.".strip()
            properties[name] = _TYPES.get(setting.form, {"type": "string"}) | {"description": description}
    for field in properties.values():
        field["example"] = ""  # Or the page would send its own made-up values.
    return _body(media_type, {"type": "object", "properties": properties, "required": ["prompt"]}, _EXAMPLE)


def model_body(model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    return _body("application/json", model.model_json_schema(), example)


def _body(media_type: str, schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema, "example": example}}}}
