"""The bodies of the text routes, and how they become settings of a `TextPipeline`."""

import base64
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field
from torch import Tensor

from omni_pipelines.dialects import openai_fields
from omni_pipelines.dialects.http_dialect import Dialect
from omni_pipelines.dialects.http_fields import Fields, Pair, take_salt
from omni_pipelines.dialects.http_values import BOOL, plain
from omni_pipelines.spec.arguments import Arguments, Count, Index
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.prompts import as_batch
from omni_pipelines.text.settings import Settings

_FIRST_FAULT = Field(fail_fast=True)  # Or a long list would get an error for each of its items.
_Stop = Annotated[str, Field(max_length=256)]
_TokenIds = Annotated[list[int], _FIRST_FAULT]
_Texts = str | _TokenIds | Annotated[list[str], _FIRST_FAULT] | Annotated[list[_TokenIds], _FIRST_FAULT]
_TEXT_FIELDS = ("model", "cache_salt", "prompt", "input", "stop")  # In these, "7" is no number.
_CHARACTERS_PER_TOKEN = 32  # A text that is longer than this allows is refused without being tokenized.


class Body(Arguments):
    dialect: ClassVar[Dialect]

    model: str | None = None
    """One of the served models. It may be left out."""
    cache_salt: str | None = None
    """Divides the caller's cached prefixes further."""

    @classmethod
    def names(cls) -> set[str]:
        return set(cls.model_fields)

    @classmethod
    def read(cls, given: Iterable[Pair], caller: str) -> tuple[Self, Fields]:
        fields = Fields(given, cls.names(), cls.dialect)
        fields["cache_salt"] = take_salt(fields, caller)
        values = {name: value if name in _TEXT_FIELDS else plain(value) for name, value in fields.items()}
        return cls.check(values), fields


class GenerationBody(Body):
    """Any setting of a `TextPipeline`, such as `temperature` or `top_k`, may be a field too."""

    model_config = ConfigDict(extra="allow")

    max_tokens: Count | None = None
    """The most tokens to generate. By default a chat may fill the context, and a completion has 16."""
    n: Count = 1
    """The number of choices for each prompt."""
    best_of: Count | None = None
    """It may only equal `n`."""
    seed: int | None = None
    """Random if it is left out or -1."""
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16), _FIRST_FAULT] | None = None
    """Up to 16 strings that end the reply, of up to 256 characters each."""
    stream: bool = False
    """Send the reply as server-sent events."""
    stream_options: dict[str, Any] = {}
    """`include_usage` adds a last chunk with the token counts."""
    response_format: dict[str, Any] = {}
    """The types `json_object` and `json_schema` constrain the answer."""
    json_schema: dict[str, Any] | str | None = None
    """A schema, in place of `response_format`."""
    tools: list[Any] | None = None
    """The functions that a chat may call."""
    tool_choice: str | dict[str, Any] | None = None
    """`auto`, `none`, `required` or a named function."""
    parallel_tool_calls: bool | None = None
    """If false, the reply ends with its first call."""

    @classmethod
    def names(cls) -> set[str]:
        return {*cls.model_fields, *Settings.model_fields}

    def settings(self, fields: Fields) -> dict[str, Any]:
        if self.best_of not in (None, self.n):
            raise ArgumentError("`best_of` is not supported by this server.")
        settings = dict(self.model_extra or {})
        if settings.get("top_k") == -1:  # vLLM's way to say that there is no limit
            settings["top_k"] = 0
        if self.seed is not None and self.seed != -1:  # As in vLLM and llama.cpp, -1 asks for a random one.
            settings["seed"] = self.seed % 2**62
        return settings | {
            "stop": self.stop or None,
            "json_schema": self._schema(fields),
            "cache_salt": self.cache_salt,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def includes_usage(self, fields: Fields) -> bool:
        options = fields.nested("stream_options", self.stream_options, ("include_usage",), openai_fields.STREAM_OPTIONS)
        return options.take("include_usage", BOOL, False)

    def _schema(self, fields: Fields) -> Any:
        wanted = fields.nested("response_format", self.response_format, ("type", "json_schema"))
        kind = wanted.pop("type", "text")
        if kind == "text" and not wanted:
            return self.json_schema
        if self.json_schema is not None:
            raise ArgumentError("Give `response_format` or a schema of your own, not both.")
        if kind == "json_object" and not wanted:
            return {"type": "object"}
        described = wanted.get("json_schema")
        if kind != "json_schema" or not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
            raise ArgumentError(
                "`response_format` should be of the type text, json_object, or json_schema with a schema."
            )
        return fields.nested("response_format", described, ("schema",), openai_fields.JSON_SCHEMA)["schema"]


class ChatBody(GenerationBody):
    dialect = openai_fields.CHAT

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=4096), _FIRST_FAULT]
    """Up to 4,096 messages. Tool results may come in any order if they have a `tool_call_id`."""
    logprobs: bool = False
    """Return each new token's log probability."""
    top_logprobs: Index | None = None
    """The number of alternatives to return with each."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """`none` turns thinking off. Any other effort turns it on, and the levels do not differ."""
    enable_thinking: bool | None = None
    """Turns thinking on or off."""
    continue_final_message: bool = False
    """Continue a last message of the assistant, which is otherwise followed by a new one."""
    add_generation_prompt: bool | None = None
    """It may only be the opposite of `continue_final_message`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Only `enable_thinking` is accepted here."""
    mm_processor_kwargs: dict[str, Any] = {}
    """Options such as `max_pixels` and `fps`, for every image or video part that has none of its own."""
    media_io_kwargs: dict[str, Any] = {}
    """The same options for videos, under the key `video`, as in vLLM."""

    def settings(self, fields: Fields) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ArgumentError("`top_logprobs` needs `logprobs`.")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        template_options = self._thinking(fields) | self._continuation()
        return super().settings(fields) | {"logprobs": logprobs, "chat_template_kwargs": template_options}

    def _thinking(self, fields: Fields) -> dict[str, bool]:
        """The models that we serve think or do not, so any `reasoning_effort` but none turns that on, as in vLLM."""
        options = fields.nested("chat_template_kwargs", self.chat_template_kwargs, ("enable_thinking",))
        if self.enable_thinking is not None:
            options.add("enable_thinking", self.enable_thinking, "enable_thinking")
        if self.reasoning_effort is not None:
            options.add("enable_thinking", self.reasoning_effort != "none", "reasoning_effort")
        return {name: options.take(name, BOOL) for name in list(options)}

    def _continuation(self) -> dict[str, bool]:
        """As at OpenAI, a last message of the assistant is followed by a new one unless the request says otherwise."""
        if self.add_generation_prompt is self.continue_final_message:
            raise ArgumentError("`add_generation_prompt` is false with `continue_final_message`, and true without it.")
        if self.continue_final_message or self.messages[-1].get("role") == "assistant":
            return {"continue_final_message": self.continue_final_message}
        return {}


class CompletionBody(GenerationBody):
    dialect = openai_fields.COMPLETION

    prompt: _Texts
    """A text or token ids, or a list of either."""
    logprobs: Index | None = None
    """Return each new token's log probability, with this many alternatives."""
    echo: bool = False
    """Start the reply with the prompt. It does not go with `logprobs`."""

    def texts(self) -> list[Any]:
        return as_batch(self.prompt)

    def settings(self, fields: Fields) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise ArgumentError("`echo` does not go with `logprobs`, which this server has only for new tokens.")
        return super().settings(fields) | {"logprobs": self.logprobs}


class EmbeddingBody(Body):
    dialect = openai_fields.EMBEDDING

    input: _Texts
    """A text or token ids, or a list of either."""
    dimensions: Count | None = None
    """Keep only this many of the first values."""
    encoding_format: Literal["float", "base64"] = "float"
    """`float` or `base64`."""

    def texts(self) -> list[Any]:
        return as_batch(self.input)

    def encoded(self, embedding: Tensor) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(embedding.numpy().astype("<f4").tobytes()).decode()
        return embedding.tolist()


def require_short(prompt: Any, positions: int) -> None:
    """`prompt` is text, token ids or a chat."""
    if _characters(prompt) > _CHARACTERS_PER_TOKEN * positions:
        raise ContextLengthError(f"The prompt is too long for the model's {positions:,} positions.")


def _characters(prompt: Any) -> int:
    """Each token id and each file counts as one."""
    if isinstance(prompt, list | dict):
        return sum(map(_characters, prompt.values() if isinstance(prompt, dict) else prompt))
    return len(prompt) if isinstance(prompt, str) else 1
