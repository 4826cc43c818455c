"""What a request's settings mean for its reply: the tools that the model sees, its grammar, and how it is read."""

import json
from collections.abc import Mapping
from typing import Any

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.text import call_formats, thinking
from omni_pipelines.text.call_formats import CallFormat
from omni_pipelines.text.call_grammar import call_grammar
from omni_pipelines.text.inputs import InputProcessor
from omni_pipelines.text.replies import CallSyntax, ReplyReader
from omni_pipelines.text.schema import Grammar
from omni_pipelines.text.settings import Settings
from omni_pipelines.text.tools import Json, with_plain_types


class ReplyPlan:
    def __init__(self, settings: Settings, inputs: InputProcessor, template_options: Mapping[str, Any]) -> None:
        self._settings = settings
        self._tokenizer = inputs.raw.tokenizer
        self._own_fields = inputs.response_fields
        self._enable_thinking = template_options.get("enable_thinking")
        self._format: CallFormat | None = None
        if settings.tools:
            self._format = inputs.call_format(template_options.get("chat_template"))

    def with_tools(self, template_options: dict[str, Any]) -> dict[str, Any]:
        """The model sees them under "none" too, so that its prompt stays the same, unless it could never call them."""
        if template_options.get("tools"):
            raise ArgumentError("`tools` is in `chat_template_kwargs` too. Give it once.")
        if self._format is not None or self._own_call_field:
            return template_options | {"tools": list(self._settings.tools)}
        if self._settings.callable_functions:
            raise ArgumentError(
                "`tools` needs a model that calls them. This one's chat template writes no call between {} tags, "
                "and its tokenizer has no response template for another form.",
                call_formats.OPEN,
            )
        return template_options

    @property
    def sampling_settings(self) -> Settings:
        """Under "none", the token that opens a call is forbidden."""
        settings, tag_id = self._settings, self._tokenizer.token_to_id(call_formats.OPEN)
        if settings.tool_choice != "none" or tag_id is None:
            return settings
        return settings.model_copy(update={"forbidden_token_ids": (*settings.forbidden_token_ids, tag_id)})

    @property
    def may_open_thought(self) -> bool:
        """Before a constrained reply. A model that calls tools thinks first unless it is told not to."""
        if self._enable_thinking is None and self._settings.constrains_calls:
            return all(self._tokenizer.token_to_id(tag) is not None for tag in (thinking.OPEN, thinking.CLOSE))
        return bool(self._enable_thinking)

    def grammar(self) -> Grammar | None:
        settings = self._settings
        if not settings.constrains_calls:
            return None if settings.json_schema is None else Grammar.of_schema(settings.json_schema)
        if self._format is None:
            raise ArgumentError("`tool_choice` and strict tools cannot be enforced in this model's form of calls.")
        schemas = [settings.callable_functions, json.loads(settings.json_schema or "{}")]
        return Grammar.checked("tools", call_grammar(settings, self._format, self._tokenizer), schemas)

    def reader(self, *, starts_in_thought: bool) -> ReplyReader:
        thought = self._own_fields.get("reasoning_content") or self._own_fields.get("thinking")
        return ReplyReader(starts_in_thought=starts_in_thought, thought=thought, calls=self._call_syntax())

    @property
    def _own_call_field(self) -> Json | None:
        field = self._own_fields.get("tool_calls", {})
        return field if "open" in field or "open_pattern" in field else None

    def _call_syntax(self) -> CallSyntax | None:
        functions = self._settings.callable_functions
        if not functions:
            return None
        # Our fields come first, since they also make sure that a call is whole.
        field = self._own_call_field if self._format is None else call_formats.FIELDS[self._format]
        assert field is not None
        tags = field if self._format is None else call_formats.TAGS
        has_types = field.get("content") == "json"
        tools = [{"name": one["name"]} if has_types else with_plain_types(one) for one in functions]
        return CallSyntax(tags, field, tools, self._tokenizer, ends_reply=not self._settings.allows_several_calls)
