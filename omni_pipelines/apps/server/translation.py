"""Translates the fields that clients send into a pipeline's arguments. `resolve` has the defaults and the checks."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from omni_pipelines.apps.server import dialects
from omni_pipelines.apps.server.bodies import Pair, is_json, json_object, json_value
from omni_pipelines.apps.server.errors import in_clients_words
from omni_pipelines.apps.server.fields import Fields, plain, take_salt
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.dialects import cells
from omni_pipelines.dialects.columns import COLUMNS
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import SETTINGS, parameters_of
from omni_pipelines.spec.requests import Shape
from omni_pipelines.spec.tiers import tier_size
from omni_pipelines.spec.video_requests import CONTROLS

FIELDS = {
    *SETTINGS,
    *("model", "count", "size", "guardrails", "step_cache", "cache_salt", "negative_metadata_mode"),
    *("output_format", "output_compression", "response_format"),
    *("input_reference", "seconds", "sound_duration", "domain_id"),
    *(*CONTROLS, "control_reference", "control_type", "control_path", "control_hint"),
}
_INLINE_JSON = ("actions", "action_statistics")  # These may be their file's content.
_RATIO_TOLERANCE = 0.07  # The trained sizes are this far from their ratios: 320x192 is 16:9.


class Translation:
    """Each step takes its fields away. One that is left at the end is for another kind of request, and is refused."""

    def __init__(self, service: Service, given: Iterable[Pair], caller: str) -> None:
        self.service = service
        self.files = RequestFiles(service)
        self.fields = Fields(given, FIELDS, dialects.MEDIA)
        self.arguments: dict[str, Any] = {"cache_salt": take_salt(self.fields, caller)}
        count_name = self.fields.client_names.get("count", "n")
        self.fields.client_names |= dict.fromkeys(
            ("count", "num_images_per_prompt", "num_videos_per_prompt"), count_name
        )

    def in_clients_words(self) -> AbstractContextManager[None]:
        return in_clients_words(self.fields.client_names, self.files.shown)

    def take_common_fields(self) -> None:
        fields = self.fields
        self.service.require_model(fields.pop("model", None))
        self._take_guardrail()
        self._take_prompts()
        self._take_size()
        self._take_adapters()
        if (seed := fields.take("seed", cells.whole, -1)) != -1:
            self.arguments["seed"] = seed % 2**63
        self.arguments["upsample"] = fields.take("upsample", cells.truth)  # A client never names a model to load.
        self.arguments["step_cache"] = fields.take("step_cache", _switched_off)

        for name in [name for name in fields if name in SETTINGS]:
            self.arguments[name] = self._take_setting(name)

    def finish(self, mode: str) -> dict[str, Any]:
        """The arguments for this mode's pipeline."""
        count = self.fields.take("count", cells.whole, 1)
        self.service.limits.require("max_samples", count, "`count`")
        for name, value in self.fields.items():
            if plain(value) not in (False, []):
                raise ArgumentError("`{}` does not apply to {} generation.", name, mode)

        arguments = {name: value for name, value in self.arguments.items() if value is not None}
        if "prompt" not in arguments:
            raise ArgumentError("`prompt` is required.")
        for name in sorted(arguments.keys() - parameters_of(mode)):
            is_off = arguments.pop(name) is False
            is_always_on = mode == "action" and name.startswith("add_")  # An action's caption states its size.
            if not is_off or is_always_on:
                raise ArgumentError("`{}` does not apply to {} generation.", name, mode)
        return arguments | {"num_images_per_prompt" if mode == "image" else "num_videos_per_prompt": count}

    def _take_setting(self, name: str) -> Any:
        if name in _INLINE_JSON and is_json(self.fields[name]):
            return json_value(self.fields.pop(name), f"`{name}`")
        if SETTINGS[name].form is Path:
            return self.files.path_of(name, self.fields.pop(name))
        if name == "controls":
            sources = self.fields.take(name, cells.pairs)
            return {kind: self.files.path_of(name, source) if source else None for kind, source in sources.items()}
        return self.fields.take(name, COLUMNS[name])

    def _take_guardrail(self) -> None:
        wanted = self.fields.take("guardrails", cells.truth)
        if wanted and not self.service.has_guardrail:
            raise ArgumentError(
                "`guardrails` asks for a guardrail, and this server has none. Leave it out, or send false."
            )
        if wanted is False and self.service.has_guardrail:
            self.fields.warnings.append("A request cannot turn the guardrail off.")

    def _take_prompts(self) -> None:
        for name in ("prompt", "negative_prompt"):
            self.arguments[name] = self.fields.take(name, _prompt)
        if (metadata := self.fields.take("negative_metadata_mode", cells.choice)) is None:
            return
        if metadata not in ("same", "none"):
            raise ArgumentError("`negative_metadata_mode` can only be same or none here.")
        self.fields.add("add_negative_template", metadata == "same", "negative_metadata_mode")

    def _take_size(self) -> None:
        """Clients state a size in several ways at once, which have to agree."""
        fields = self.fields
        if (size := fields.take("size", _size)) is None:
            return
        width, height = size
        fields.add("width", width, "size")
        fields.add("height", height, "size")
        shape = Shape.check({name: fields.take(name, COLUMNS[name]) for name in Shape.model_fields})
        if shape.resolution is not None:
            is_of_tier = tier_size(shape.resolution, height, width) == (height, width)
            if not is_of_tier and min(size) != shape.resolution:
                raise ArgumentError("`resolution` and `size` disagree. Give one of them.")
        if shape.aspect_ratio is not None:
            across, down = shape.aspect_ratio
            if not math.isclose(width * down, height * across, rel_tol=_RATIO_TOLERANCE):
                raise ArgumentError("`aspect_ratio` and `size` disagree. Give one of them.")

    def _take_adapters(self) -> None:
        """A name, vLLM-Omni's `{name, path, scale}`, or a weight for each name. No file is ever loaded."""
        if (given := self.fields.pop("lora", None)) is None:
            return
        loaded = self.service.adapters
        is_name = isinstance(given, str) and not is_json(given)
        weights = {given: 1} if is_name else json_object(given, "`lora`")
        if weights.keys() & {"name", "lora_name"} and not weights.keys() <= loaded.keys():
            adapter = self.fields.nested("lora", weights, ("name", "path", "scale"), dialects.LORA)
            name = str(adapter["name"]) if "name" in adapter else ""
            if name not in str(adapter.get("path", name)):
                raise ArgumentError("`lora` has a path that is not the named adapter's, and this server loads no file.")
            weights = {name: adapter.get("scale", 1)}
        if not weights.keys() <= loaded.keys():
            raise ArgumentError(
                "`lora` should name adapters that are loaded: {}.", ", ".join(loaded) or "there are none"
            )
        try:
            self.arguments["lora"] = {loaded[name]: cells.real(weight) for name, weight in weights.items()}
        except ValueError:
            raise ArgumentError("`lora` should have a number for each weight.") from None


def _prompt(value: Any) -> Any:
    if not isinstance(value, str | dict):
        raise ValueError("should be text, or a caption as a JSON object")
    return value


def _switched_off(value: Any) -> bool:
    if plain(value) is not False:
        raise ValueError("can only be false here, which turns the server's own off")
    return False


def _size(value: Any) -> tuple[int, int] | None:
    if value == "auto":
        return None
    width, height = cells.size(value)
    if not width or not height:
        raise ValueError("should have a width and a height above 0")
    return width, height
