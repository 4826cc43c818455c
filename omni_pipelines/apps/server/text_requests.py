"""The bodies of the text routes, and how they become prompts and settings of a `TextPipeline`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.spec.arguments import Arguments, Count, Index
from omni_pipelines.spec.limits import require_within
from omni_pipelines.text.parts import kind_of
from omni_pipelines.text.settings import Settings

_Stop = Annotated[str, Field(max_length=256)]
_NOT_SUPPORTED = (  # Each would change the answer, unless it is empty.
    *("tools", "functions", "logit_bias", "suffix", "audio", "min_p", "min_tokens", "use_beam_search"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "chat_template", "lora"),
    *("regex", "ebnf", "bad_words", "allowed_token_ids", "continue_final_message", "include_stop_str_in_output"),
    *("prompt_logprobs", "truncate_prompt_tokens"),
)
_PASSED_ON = Settings.model_fields.keys() - {"max_new_tokens", "logprobs", "json_schema", "priority", "stop", "seed"}
_CLIP_OPTIONS = ("fps", "min_pixels", "max_pixels")
_CHARACTERS_PER_TOKEN = 32  # A text that is longer than this allows is refused without being tokenized.


class Body(Arguments):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class Writing(Body):
    """Any setting of a `TextPipeline`, such as `temperature` or `top_k`, may be a field too."""

    max_tokens: Count | None = None
    max_new_tokens: Count | None = None
    n: Count = 1
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    response_format: dict[str, Any] = {}
    json_schema: dict[str, Any] | str | None = None

    def settings(self) -> dict[str, Any]:
        others = self.model_extra or {}
        for name in _NOT_SUPPORTED:
            if others.get(name) and not (name == "tools" and others.get("tool_choice") == "none"):
                raise ValueError(f"`{name}` is not supported by this server.")
        if others.get("best_of", self.n) != self.n:
            raise ValueError("`best_of` is not supported by this server.")
        if others.get("add_generation_prompt") is False:
            raise ValueError("`add_generation_prompt` can only be true here.")
        settings = {name: value for name, value in others.items() if name in _PASSED_ON}
        if settings.get("top_k") == -1:  # vLLM's way to say that there is no limit
            settings["top_k"] = 0
        if self.seed is not None:
            settings["seed"] = self.seed % 2**62
        return settings | {"stop": self.stop or None, "json_schema": self._schema()}

    def _schema(self) -> Any:
        kind, described = self.response_format.get("type", "text"), self.response_format.get("json_schema")
        if kind == "text":
            return self.json_schema
        if self.json_schema is not None:
            raise ValueError("Give `response_format` or a schema of your own, not both.")
        if kind == "json_object":
            return {"type": "object"}
        if kind != "json_schema" or not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
            raise ValueError("`response_format` should be of the type text, json_object, or json_schema with a schema.")
        return described["schema"]


class ChatBody(Writing):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Index | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[Literal["video"], dict[str, Any]] = {}

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs`.")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return super().settings() | {"logprobs": logprobs, "chat_template_kwargs": self.chat_template_kwargs}

    def chat(self, files: RequestFiles) -> list[dict[str, Any]]:
        """The messages, built anew so that the pipeline gets only files that the operator allows. It may block."""
        chat = []
        for message in self.messages:
            role, content = message.get("role"), message.get("content")
            if message.get("tool_calls") or not isinstance(role, str) or not isinstance(content, str | list):
                raise ValueError("Each of `messages` should have a role and a content, and no tool calls.")
            if isinstance(content, list):
                content = [self._part(part, files) for part in content]
            chat.append({"role": "system" if role == "developer" else role, "content": content})
        return chat

    def _part(self, part: Any, files: RequestFiles) -> dict[str, Any]:
        if (kind := kind_of(part)) is None:
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise ValueError("A part of `messages` should be of the type text, image_url or video_url.")
            return {"type": "text", "text": part["text"]}
        require_within("chat_media", len(files.shown) + 1, "The chat")
        reference = part.get(f"{kind}_url") or part.get(kind)
        given = reference if isinstance(reference, dict) else {"url": reference}
        options = {name: value for name, value in self._media_options().items() if kind == "video" or name != "fps"}
        path = files.path_of(f"{kind}_url", given.get("url"))
        return {"type": kind, kind: path, "detail": given.get("detail"), **options}

    def _media_options(self) -> dict[str, Any]:
        options = self.mm_processor_kwargs | self.media_io_kwargs.get("video", {})
        if options.get("do_sample_frames") is True:
            options = {name: value for name, value in options.items() if name != "do_sample_frames"}
        if unknown := options.keys() - set(_CLIP_OPTIONS):
            raise ValueError(
                f"`{min(unknown)[:40]}` is not supported by this server. It takes {', '.join(_CLIP_OPTIONS)}."
            )
        return options


class CompletionBody(Writing):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Index | None = None
    echo: bool = False

    def settings(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise ValueError("`echo` does not go with `logprobs`, which this server has only for new tokens.")
        return super().settings() | {"logprobs": self.logprobs}


class EmbeddingBody(Body):
    input: str | list[int] | list[str] | list[list[int]]
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


def require_short(prompt: Any, positions: int) -> None:
    """`prompt` is text, token ids or a chat."""
    if len(str(prompt)) > _CHARACTERS_PER_TOKEN * positions:
        raise ValueError(f"The prompt is too long for the model's {positions:,} positions.")
