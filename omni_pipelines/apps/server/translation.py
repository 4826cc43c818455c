"""Translates the fields that clients send into a pipeline's arguments. `resolve` has the defaults and the checks."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from omni_pipelines.apps.batch import cells
from omni_pipelines.apps.batch.columns import COLUMNS
from omni_pipelines.apps.server.errors import LOG, in_clients_words
from omni_pipelines.apps.server.fields import json_object, json_value
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.modes import SETTINGS, parameters_of

WARNING_HEADER = "X-Omni-Warning"
ALIASES = {  # Every setting may also go by its own name.
    "n": "count",
    "num_outputs_per_prompt": "count",
    "num_images_per_prompt": "count",
    "num_videos_per_prompt": "count",
    "generate_sound": "enable_sound",
    "use_resolution_template": "add_resolution_template",
    "use_duration_template": "add_duration_template",
    "use_guardrails": "guardrails",
    "condition_frame_indexes": "condition_frame_indexes_vision",
    "action": "actions",
    "action_mode": "mode",
    "action_chunk_size": "chunk_size",
    "action_view_point": "view_point",
    "image_size": "resolution_tier",
}
_FIXED = {  # Fields that would change the result, each with the values that say what we do anyway.
    "system_prompt": (),
    "style": (),
    "background": ("auto", "opaque"),
    "stream": ("false",),
    "enable_frame_interpolation": ("false",),
    "share_vision_temporal_positions": ("true",),
    "show_control_condition": ("false",),
    "show_input": ("false",),
}
_HARMLESS = ("user", "quality", "moderation", "true_cfg_scale", "vae_use_slicing", "vae_use_tiling", "generator_device")
_INLINE_JSON = ("actions", "action_statistics")  # These may be their file's content.
_MOST_NAMED = 8


class Translation:
    """Each step takes its fields away. What is left at the end is ignored, and named in a warning."""

    def __init__(self, service: Service, fields: dict[str, Any]) -> None:
        self.service = service
        self.files = RequestFiles(service)
        self.arguments: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.fields: dict[str, Any] = {}
        self.client_names = {"count": "n", "num_images_per_prompt": "n", "num_videos_per_prompt": "n"}
        for given, value in fields.items():
            name = ALIASES.get(given, given)
            if name in self.fields:
                raise ValueError(f"`{given}` is given twice, under two names.")
            if value != "" or name in ("prompt", "negative_prompt"):
                self.fields[name], self.client_names[name] = value, given

    def in_clients_words(self) -> AbstractContextManager[None]:
        return in_clients_words(self.client_names, self.files.shown)

    @property
    def headers(self) -> dict[str, str]:
        return {WARNING_HEADER: " ".join(self.warnings)} if self.warnings else {}

    def take(self, name: str, read: Callable[[Any], Any], default: Any = None) -> Any:
        if name not in self.fields:
            return default
        value = self.fields.pop(name)
        try:
            return read(value)
        except ValueError as error:
            raise ValueError(f"`{name}` {str(error).rstrip('.')} (got {shown(value)}).") from None

    def set_file(self, name: str, field: str, source: Any) -> None:
        if name in self.arguments or name in self.fields:
            raise ValueError(f"`{field}` and another field both give the {name}.")
        self.arguments[name] = self.files.path_of(field, source)
        self.client_names[name] = field

    def take_common_fields(self) -> None:
        self.service.require_model(self.fields.pop("model", None))
        for name, allowed in _FIXED.items():
            if name in self.fields and str(self.fields.pop(name)).lower() not in allowed:
                raise ValueError(f"`{name}` can only be {' or '.join(allowed) or 'left out'} here.")
        self._take_prompts()
        self._take_size()
        self._take_adapters()
        self._take_guardrail()
        if (seed := self.take("seed", cells.whole)) is not None and seed != -1:
            self.arguments["seed"] = seed % 2**63
        self.arguments["upsample"] = self.take("upsample", cells.truth)  # A client never names a model to load.
        self.arguments["step_cache"] = self.take("step_cache", _switched_off)

        for name in [name for name in self.fields if name in SETTINGS]:
            if name in _INLINE_JSON and _is_inline(self.fields[name]):
                self.arguments[name] = json_value(self.fields.pop(name), f"`{name}`")
            elif SETTINGS[name].form is Path:
                self.set_file(name, self.client_names[name], self.fields.pop(name))
            elif name == "controls":
                sources = self.take(name, cells.pairs).items()
                self.arguments[name] = {kind: self.files.path_of(name, x) if x else None for kind, x in sources}
            else:
                self.arguments[name] = self.take(name, COLUMNS[name])

    def finish(self, mode: str) -> dict[str, Any]:
        """The arguments for this mode's pipeline."""
        count = self.take("count", cells.whole, 1)
        self.service.limits.require("max_samples", count, "`count`")
        arguments = {name: value for name, value in self.arguments.items() if value is not None}
        for name in arguments.keys() - parameters_of(mode):
            is_off = arguments.pop(name) is False
            is_always_on = mode == "action" and name.startswith("add_")  # An action's caption states its size.
            if not is_off or is_always_on:
                raise ValueError(f"`{name}` does not apply to {mode} generation.")
        if ignored := [quote(name[:40]) for name in self.fields if name not in _HARMLESS][:_MOST_NAMED]:
            self.warnings.append(f"These fields were ignored: {', '.join(ignored)}.")
        self.fields.clear()  # They may be uploads, which a finished job would keep in memory.
        return arguments | {"num_images_per_prompt" if mode == "image" else "num_videos_per_prompt": count}

    def _take_prompts(self) -> None:
        for name in ("prompt", "negative_prompt"):
            self.arguments[name] = self.take(name, _prompt)
        if (metadata := self.take("negative_metadata_mode", cells.choice)) not in (None, "same", "none"):
            raise ValueError("`negative_metadata_mode` can only be same or none here.")
        self.arguments["add_negative_template"] = metadata and metadata == "same"

    def _take_size(self) -> None:
        """`size` wins over every other way to state one."""
        if size := self.take("size", _size):
            for name in ("width", "height", "resolution", "aspect_ratio"):
                self.fields.pop(name, None)
            self.arguments["width"], self.arguments["height"] = size
            self.client_names |= {"width": "size", "height": "size"}

    def _take_adapters(self) -> None:
        """A name, vLLM-Omni's `{name, scale}`, or a weight for each name. No file is ever loaded."""
        if (given := self.fields.pop("lora", None)) is None:
            return
        loaded = self.service.adapters
        is_name = isinstance(given, str) and not _is_inline(given)
        weights = {given: 1} if is_name else json_object(given, "`lora`")
        if weights.keys() & {"name", "path"} and not weights.keys() <= loaded.keys():
            weights = {str(weights.get("name")): weights.get("scale", 1)}
        if not weights.keys() <= loaded.keys():
            raise ValueError(f"`lora` should name adapters that are loaded: {', '.join(loaded) or 'there are none'}.")
        try:
            self.arguments["lora"] = {loaded[name]: cells.real(weight) for name, weight in weights.items()}
        except ValueError:
            raise ValueError("`lora` should have a number for each weight.") from None

    def _take_guardrail(self) -> None:
        wanted = self.take("guardrails", cells.truth)
        if wanted and not self.service.has_guardrail:
            self.warnings.append("A guardrail was asked for, but none is loaded, so nothing was checked.")
            LOG.warning(self.warnings[-1])
        elif wanted is False and self.service.has_guardrail:
            self.warnings.append("A request cannot turn the guardrail off.")


def _prompt(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("should be text, or a caption as a JSON object")
    return value


def _switched_off(value: Any) -> bool:
    if str(value).lower() != "false":
        raise ValueError("can only be false here, which turns the server's own off")
    return False


def _size(value: Any) -> tuple[int, int] | None:
    if value == "auto":
        return None
    if not (match := re.fullmatch(r"(\d{1,9})\s*[xX*×]\s*(\d{1,9})", str(value).strip())):
        raise ValueError("should be WIDTHxHEIGHT, such as 1280x720")
    return int(match[1]), int(match[2])


def _is_inline(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{")))
