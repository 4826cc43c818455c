"""Checks a chat's messages, and brings them into the form that chat templates read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from uuid import uuid4

from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.errors import ArgumentError

Chat = Sequence[Mapping[str, Any]]
_TOOL_ROLES = ("tool", "ipython", "function")


@dataclass(frozen=True)
class Verbatim:
    """A part of a message that we wrote ourselves, so its control tokens are tokens."""

    text: str


def is_tool_result(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") in _TOOL_ROLES


def with_text_content(message: object, verbatim: dict[str, str]) -> Mapping[str, Any]:
    """Joins a message's parts. A `Verbatim` becomes a placeholder, under which `verbatim` gets its text.

    A tool's result that is data, such as a dict, stays as it is.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ArgumentError("A message should be a dict with a `role` and a `content` (got {}).", ascii(message)[:60])
    content = message.get("content")
    if isinstance(content, str) or (is_tool_result(message) and _is_data(content)):
        return message
    if content is None and "tool_calls" in message:
        return {**message, "content": ""}  # Qwen3-VL's template fails on None.
    if isinstance(content, list) and all(map(_is_text, content)):
        return {**message, "content": "".join(_text_of(part, verbatim) for part in content)}
    fault = next(part for part in content if not _is_text(part)) if isinstance(content, list) else content
    raise ArgumentError(
        "A message's `content` should be text, or a list of text, image and video parts (got {}).", shown(fault)
    )


def with_data_as_json(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(message["content"], str):
        return message
    try:
        return {**message, "content": json.dumps(message["content"], ensure_ascii=False)}
    except TypeError as error:
        raise ArgumentError("A tool's `content` should be text or JSON values: {}.", error) from None


def with_results_in_order(chat: Chat) -> Chat:
    """Chat templates leave out the ids, so the model can match a result to its call only by their order."""
    ordered: list[Mapping[str, Any]] = []
    for are_results, group in groupby(chat, is_tool_result):
        messages = list(group)
        if are_results and ordered:
            messages = _sorted_by_call(messages, _call_ids(ordered[-1]))
        ordered += messages
    return ordered


def _call_ids(message: object) -> list[str]:
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    return [str(call["id"]) for call in calls or () if isinstance(call, Mapping) and "id" in call]


def _sorted_by_call(results: list[Mapping[str, Any]], call_ids: list[str]) -> list[Mapping[str, Any]]:
    result_ids = [str(result.get("tool_call_id")) for result in results]
    has_ids = call_ids and any(result.get("tool_call_id") for result in results)
    if not has_ids or result_ids == call_ids:
        return results
    by_id = dict(zip(result_ids, results, strict=True))
    if len(by_id) < len(results) or sorted(by_id) != sorted(call_ids):
        raise ArgumentError("Each call of the assistant's message needs one result, with its id as `tool_call_id`.")
    return [by_id[call_id] for call_id in call_ids]


def _is_data(content: object) -> bool:
    """Records such as {"text": ..., "score": ...} are no text parts, since joining those would lose the scores."""
    if isinstance(content, list):
        return not content or not all(map(_is_only_text, content))
    return isinstance(content, Mapping | int | float)


def _is_only_text(part: Any) -> bool:
    return isinstance(part, Verbatim) or (_is_text(part) and (len(part) == 1 or part.get("type") == "text"))


def _is_text(part: object) -> bool:
    return isinstance(part, Verbatim) or (isinstance(part, Mapping) and isinstance(part.get("text"), str))


def _text_of(part: Verbatim | Mapping[str, str], verbatim: dict[str, str]) -> str:
    if not isinstance(part, Verbatim):
        return part["text"]
    placeholder = uuid4().hex
    verbatim[placeholder] = part.text
    return placeholder
