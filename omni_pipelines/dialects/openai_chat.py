"""Builds a chat anew from a request's messages, so that the pipeline gets only files that the operator allows."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_pipelines.dialects.http_dialect import Dialect
from omni_pipelines.dialects.http_fields import Fields, PathOf
from omni_pipelines.dialects.http_values import json_object
from omni_pipelines.dialects.openai_fields import FUNCTION, MEDIA_PART, MESSAGE, TEXT_PART, TOOL_CALL
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_shallow, require_within
from omni_pipelines.text.part_options import FRAME_COUNTS, IMAGE_OPTIONS, SIZES, VIDEO_OPTIONS
from omni_pipelines.text.parts import frame_urls, kind_of
from omni_pipelines.text.tools import Json

_OPTIONS = {"image": IMAGE_OPTIONS, "video": VIDEO_OPTIONS}
_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")
_TEXT_TYPES = ("text", "input_text", "output_text")


class ChatReader:
    def __init__(self, fields: Fields, path_of: PathOf, processor_options: Json, io_options: Json) -> None:
        """The options are vLLM's `mm_processor_kwargs` and `media_io_kwargs`. They apply to every part."""
        self._fields = fields
        self._path_of = path_of
        self._media_count = 0
        self._shared = fields.nested("mm_processor_kwargs", processor_options, VIDEO_OPTIONS)
        video = fields.nested("media_io_kwargs", io_options, ("video",)).get("video", {})
        for name, value in fields.nested("media_io_kwargs", video, VIDEO_OPTIONS).items():
            if (name, value) != ("num_frames", -1):  # With this, vLLM leaves the sampling to the processor.
                self._shared.add(name, value, name)

    def read(self, messages: Sequence[Json]) -> list[Json]:
        """It may block."""
        return [self._message(message) for message in messages]

    def _message(self, given: Json) -> Json:
        message = self._fields.nested("messages", given, _MESSAGE_KEYS, MESSAGE)
        calls = self._calls(message.pop("tool_calls", []))
        content = message.pop("content", "" if calls else None)
        has_texts = "role" in message and all(isinstance(value, str) for value in message.values())
        if not has_texts or not isinstance(content, str | list):
            raise ArgumentError(
                "Each of `messages` should have a role and a content, which is text or a list of parts."
            )
        if message["role"] == "developer":
            message["role"] = "system"
        if calls:
            message["tool_calls"] = calls
        return {**message, "content": content if isinstance(content, str) else list(map(self._part, content))}

    def _calls(self, given: Any) -> list[Json]:
        if not isinstance(given, list):
            raise ArgumentError("`tool_calls` should be a list.")
        return [self._call(call) for call in given]

    def _call(self, given: Any) -> Json:
        """OpenAI has a call's arguments as JSON text, and chat templates expect an object."""
        call = self._fields.nested("tool_calls", given, ("id", "function"), TOOL_CALL)
        function = self._fields.nested("tool_calls", call.get("function", {}), ("name", "arguments"), FUNCTION)
        if not isinstance(function.get("name"), str) or not isinstance(call.get("id", ""), str):
            raise ArgumentError("Each of `tool_calls` should have an id and a function with a name, both as text.")
        arguments = json_object(function.get("arguments", {}), "arguments")
        require_shallow(arguments, Message("`arguments`"))
        return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def _part(self, given: Any) -> Json:
        if kind := kind_of(given):
            return self._media_part(kind, given)
        is_text = isinstance(given, dict) and given.get("type", "text") in _TEXT_TYPES
        if not is_text or not isinstance(given.get("text"), str):
            raise ArgumentError("A part of `messages` should be of the type text, image_url or video_url.")
        return {**self._fields.nested("messages", given, ("type", "text"), TEXT_PART), "type": "text"}

    def _media_part(self, kind: str, given: Json) -> Json:
        self._media_count += 1
        require_within("chat_media", self._media_count, "The chat")
        field = f"{kind}_url"
        known = {"url", *_OPTIONS[kind]}
        dialect = MEDIA_PART | Dialect(aliases={kind: "url", field: "url"})
        own = self._fields.nested("messages", given, known, dialect)
        if isinstance(own.get("url"), Mapping):  # OpenAI's form, in which the options may lie beside the URL
            for name, value in self._fields.nested(field, own.pop("url"), known, dialect).items():
                own.add(name, value, name)

        url = own.pop("url", None)
        source: Any
        if kind == "video" and (frames := frame_urls(url)):
            source = [self._path_of(field, frame) for frame in frames]
        else:
            source = self._path_of(field, url)
        return {"type": kind, kind: source, **self._shared_options(kind, own), **own}

    def _shared_options(self, kind: str, own: Json) -> Json:
        """A part that chooses its size or its frames in one way does not take the other ways from the request."""
        overridden: set[str] = set().union(*SIZES) if own.get("detail") == "low" else set()
        for ways in (SIZES, FRAME_COUNTS):
            if any(way & own.keys() for way in ways):
                overridden.update(*(way for way in ways if not way & own.keys()))
        return {name: value for name, value in self._shared.items() if name in _OPTIONS[kind] - overridden}
