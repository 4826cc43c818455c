"""Turns each form of prompt into a `PromptLayout`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from omni_models.vision.spec import VisionSpec
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import require_within
from omni_pipelines.text.inputs import InputProcessor
from omni_pipelines.text.layout import PromptLayout, expanded, framing
from omni_pipelines.text.messages import Chat, Verbatim, with_results_in_order
from omni_pipelines.text.parts import Media, PartReader, kind_of
from omni_pipelines.text.settings import Settings
from omni_pipelines.text.vision_cache import VisionEncoderCache

Prompt = str | Chat | Sequence[int]
STEP_TOKEN = "<extra_0>"  # ends each step that a process reward model scores


def as_batch(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], Mapping | numbers.Integral)
    return list(prompt) if several else [prompt]


def is_chat(prompt: object) -> TypeGuard[Chat]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def options_to_answer(chat: Chat, given: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The template's options for a chat that the model is to go on with."""
    last = chat[-1]
    is_unfinished = isinstance(last, Mapping) and last.get("role") == "assistant" and not last.get("tool_calls")
    options = dict(given)
    if is_unfinished and "add_generation_prompt" not in given:  # as in transformers' text pipeline
        options.setdefault("continue_final_message", True)
    if settings.is_constrained and options.get("continue_final_message"):
        setting = "tools" if settings.json_schema is None else "json_schema"
        raise ArgumentError("`{}` is for a whole answer, so it cannot continue a message of the assistant.", setting)
    if settings.json_schema is not None:
        options.setdefault("enable_thinking", False)
    return options


def layout_of(
    prompt: Prompt,
    inputs: InputProcessor,
    vision_cache: VisionEncoderCache,
    template_options: Mapping[str, Any],
    max_positions: int,
) -> PromptLayout:
    if isinstance(prompt, str):
        return PromptLayout(inputs.encode(prompt))
    if is_chat(prompt):
        prompt = with_results_in_order(prompt)
        media_count = sum(kind_of(part) is not None for message in prompt for part in _parts_of(message))
        if not media_count:
            return PromptLayout(inputs.encode_chat(prompt, **template_options))
        require_within("chat_media", media_count, "The chat")
        if vision_cache.spec is None:
            raise ValueError("This model has no vision tower, so it cannot read images or videos.")
        return _media_layout(prompt, inputs, PartReader(vision_cache.spec, max_positions), template_options)
    if isinstance(prompt, list | tuple) and all(isinstance(token, numbers.Integral) for token in prompt):
        return PromptLayout(list(map(int, prompt)))
    raise ValueError(f"A prompt should be text, a list of messages or token ids (got {ascii(prompt)[:60]}).")


def with_step_tokens(chat: Chat) -> Chat:
    """The step token is a token in the assistant's messages. In any other it stays text, as control tokens do."""

    def split(message: Any) -> Any:
        if not isinstance(message, Mapping) or message.get("role") != "assistant":
            return message
        content = message.get("content")
        parts = [{"text": content}] if isinstance(content, str) else _parts_of(message)
        if not parts or not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            return message
        steps = "".join(part["text"] for part in parts).split(STEP_TOKEN)
        alternating = [part for step in steps for part in ({"text": step}, Verbatim(STEP_TOKEN))]
        return {**message, "content": alternating[:-1]}

    return [split(message) for message in chat]


def _media_layout(chat: Chat, inputs: InputProcessor, reader: PartReader, options: Mapping[str, Any]) -> PromptLayout:
    if options.get("add_vision_id"):
        raise ArgumentError("`add_vision_id` is not supported. Put a text part such as 'Image 1: ' before each one.")

    spec = reader.spec
    token_texts = _token_texts(spec, inputs)
    all_media: list[Media] = []

    def framed(part: Any) -> Any:
        if kind_of(part) is None:
            return part
        all_media.append(reader.read(part))
        return Verbatim(framing(all_media[-1], spec, token_texts))

    # The template sees only text, so one that was not written for parts serves too.
    as_text = [{**one, "content": list(map(framed, parts))} if (parts := _parts_of(one)) else one for one in chat]
    return expanded(inputs.encode_chat(as_text, **options), all_media, spec)


def _parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else ()


def _token_texts(spec: VisionSpec, inputs: InputProcessor) -> list[str]:
    texts = {token: text for text, token in inputs.control_ids.items()}
    ids = (spec.vision_start_token_id, spec.vision_end_token_id, spec.image_token_id, spec.video_token_id)
    if missing := [token for token in ids if token not in texts]:
        raise ValueError(f"The model's config marks media with the token {missing[0]}, which its tokenizer lacks.")
    return [texts[token] for token in ids]
