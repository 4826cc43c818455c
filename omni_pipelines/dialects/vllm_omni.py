"""From the fields of a request for images or a video to a pipeline's arguments. `resolve` has the defaults and checks.

Each step takes its fields away. One that is left at the end is for another kind of request, and is refused.
"""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PlainValidator, TypeAdapter

from omni_pipelines.dialects.common import adds_negative_template
from omni_pipelines.dialects.http_fields import Fields, Pair, PathOf
from omni_pipelines.dialects.http_values import (
    KIND_OF_FORM,
    WEIGHTS,
    WHOLE,
    WORD,
    coerced,
    is_json,
    json_object,
    json_value,
    one_of,
    plain,
)
from omni_pipelines.dialects.vllm_omni_fields import FIELDS, LORA, MEDIA
from omni_pipelines.media.mask import read_mask
from omni_pipelines.spec.arguments import parsed
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import SETTINGS, parameters_of
from omni_pipelines.spec.requests import Shape
from omni_pipelines.spec.tiers import tier_size
from omni_pipelines.spec.video_requests import control_sources

Adapters = Mapping[str, str]  # the pipeline's name of each, by the name that clients use
_INLINE_JSON = ("actions", "action_statistics")  # These may be their file's content.
_RATIO_TOLERANCE = 0.07  # The trained sizes are this far from their ratios: 320x192 is 16:9.


def _width_and_height(size: Any) -> tuple[int, int] | None:
    if size == "auto":
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,8})\s*[xX×*]\s*([1-9]\d{0,8})\s*", size) if isinstance(size, str) else None
    if match is None:
        raise ValueError("should be WIDTHxHEIGHT, such as 1280x720")
    return int(match[1]), int(match[2])


_SIZE: TypeAdapter[Any] = TypeAdapter(Annotated[Any, PlainValidator(_width_and_height)])
PERCENT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, le=100)])
_IMAGE_FORMAT = one_of("png", "jpeg", "jpg", "webp")
_RESPONSE_FORMAT = one_of("b64_json", "file")


class ImageEncoding(NamedTuple):
    format: str
    quality: int
    as_file: bool


def media_fields(given: Iterable[Pair]) -> Fields:
    fields = Fields(given, FIELDS, MEDIA)
    count_name = fields.client_names.get("count", "n")
    fields.client_names |= dict.fromkeys(("count", "num_images_per_prompt", "num_videos_per_prompt"), count_name)
    return fields


def take_image_encoding(fields: Fields) -> ImageEncoding:
    return ImageEncoding(
        format=fields.take("output_format", _IMAGE_FORMAT, "png").replace("jpg", "jpeg"),
        quality=fields.take("output_compression", PERCENT, 95),
        as_file=fields.take("response_format", _RESPONSE_FORMAT) == "file",
    )


def image_arguments(fields: Fields, path_of: PathOf, adapters: Adapters) -> dict[str, Any]:
    arguments = for_mode("image", take_settings(fields, path_of, adapters), fields)
    if "mask_image" in arguments:
        # OpenAI's API says what transparency means, so white paint on it is not ambiguous here.
        arguments["mask_image"] = read_mask(arguments["mask_image"], refuse_white_paint=False)
    return arguments


def take_settings(fields: Fields, path_of: PathOf, adapters: Adapters) -> dict[str, Any]:
    """The fields that are settings of any mode."""
    _spell_out_size(fields)
    if (mode := fields.take("negative_metadata_mode", WORD)) is not None:
        fields.add("add_negative_template", adds_negative_template(str(mode)), "negative_metadata_mode")

    arguments: dict[str, Any] = {}
    if "lora" in fields:
        arguments["lora"] = _take_lora(fields, adapters)
    if (seed := fields.take("seed", WHOLE, -1)) != -1:
        arguments["seed"] = seed % 2**63
    if "step_cache" in fields:
        if plain(fields.pop("step_cache")) is not False:
            raise ArgumentError("`step_cache` can only be false here, which turns the server's own off.")
        arguments["step_cache"] = False
    for name in [name for name in fields if name in SETTINGS]:
        arguments[name] = _take_setting(fields, name, path_of)
    return arguments


def for_mode(mode: str, arguments: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """The arguments of this mode's pipeline. What does not apply to it may only be switched off."""
    count = fields.take("count", WHOLE, 1)
    unfit = [name for name, value in fields.items() if plain(value) not in (False, [])]
    for name in sorted(arguments.keys() - parameters_of(mode)):
        is_always_on = mode == "action" and name.startswith("add_")  # An action's caption states its size.
        if arguments[name] is not False or is_always_on:
            unfit.append(name)
    if unfit:
        raise ArgumentError("`{}` does not apply to {} generation.", unfit[0], mode)
    if "prompt" not in arguments:
        raise ArgumentError("`prompt` is required.")

    own = {name: value for name, value in arguments.items() if name in parameters_of(mode)}
    return own | {"num_images_per_prompt" if mode == "image" else "num_videos_per_prompt": count}


def _take_setting(fields: Fields, name: str, path_of: PathOf) -> Any:
    form = SETTINGS[name].form
    if name in _INLINE_JSON and is_json(fields[name]):
        return json_value(fields.pop(name), name)
    if form is Path:
        return path_of(name, fields.pop(name))
    if name == "controls":
        sources = parsed(name, control_sources, plain(fields.pop(name)))
        return {kind: path_of(name, source) if source else None for kind, source in sources.items()}
    return fields.take(name, KIND_OF_FORM.get(form, WORD))


def _spell_out_size(fields: Fields) -> None:
    """Turns `size` into `width` and `height`. Clients state a size in several ways at once, which have to agree."""
    if (size := fields.take("size", _SIZE)) is None:
        return
    width, height = size
    fields.add("width", width, "size")
    fields.add("height", height, "size")
    shape = Shape.check({name: fields.take(name, WORD) for name in Shape.model_fields})
    if shape.resolution is not None:
        is_of_tier = tier_size(shape.resolution, height, width) == (height, width)
        if not is_of_tier and min(size) != shape.resolution:
            raise ArgumentError("`resolution` and `size` disagree. Give one of them.")
    if shape.aspect_ratio is not None:
        across, down = shape.aspect_ratio
        if not math.isclose(width * down, height * across, rel_tol=_RATIO_TOLERANCE):
            raise ArgumentError("`aspect_ratio` and `size` disagree. Give one of them.")


def _take_lora(fields: Fields, adapters: Adapters) -> dict[str, float]:
    """A name, vLLM-Omni's `{name, path, scale}`, or a weight for each name. No file is ever loaded."""
    given = fields.pop("lora")
    is_name = isinstance(given, str) and not is_json(given)
    weights = {given: 1} if is_name else json_object(given, "lora")
    if weights.keys() & {"name", "lora_name"} and not weights.keys() <= adapters.keys():
        adapter = fields.nested("lora", weights, ("name", "path", "scale"), LORA)
        name = str(adapter.get("name", ""))
        if name not in str(adapter.get("path", name)):
            raise ArgumentError("`lora` has a path that is not the named adapter's, and this server loads no file.")
        weights = {name: adapter.get("scale", 1)}
    if not weights.keys() <= adapters.keys():
        raise ArgumentError("`lora` should name adapters that are loaded: {}.", ", ".join(adapters) or "there are none")
    return {adapters[name]: weight for name, weight in coerced("lora", WEIGHTS, weights).items()}
