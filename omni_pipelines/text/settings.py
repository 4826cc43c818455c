"""One request's settings. They are frozen, so that no request can change another's."""

import json
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from omni_pipelines.kv.config import DEFAULT_PRIORITY, Priority
from omni_pipelines.spec.arguments import Arguments, Count, Index, Real
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json, require_shallow, require_within
from omni_pipelines.text.tools import Json, checked_choice, checked_tools

Share = Annotated[Real, Field(ge=0, le=1)]
Strategy = Literal["autoregressive", "fast_dllm_v2", "multi_bd"]
AGAINST_A_SCHEMA = ("min_new_tokens", "no_repeat_ngram_size")  # Each could forbid the only token that it allows.
_OPTIONS_OF = {
    "autoregressive": {"json_schema", "logprobs", *AGAINST_A_SCHEMA},
    "fast_dllm_v2": {"block_size", "threshold", "sub_block_size", "use_block_cache"},
    "multi_bd": {"block_size", "threshold", "buffer_size", "add_block_threshold", "semi_complete_threshold"},
}


def _several(value: object) -> object:
    return (value,) if isinstance(value, str | int) else value


def _schema_text(schema: object) -> str:
    """From a dict, its JSON text or a pydantic model's class."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        require_within("prompt_characters", len(schema), "It")
        try:
            schema = parse_json(schema)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("should be a JSON schema, as a dict or as text, or a pydantic model's class")
    require_shallow(schema, "It")
    try:
        text = json.dumps(schema, allow_nan=False)
    except TypeError as error:
        raise ValueError(f"should hold only JSON values: {error}") from None
    require_within("prompt_characters", len(text), "It")
    return text


class Settings(Arguments):
    max_new_tokens: Count = 256
    min_new_tokens: Index = 0
    temperature: Annotated[Real, Field(ge=0)] = 0.0
    top_k: Index = 0  # 0 for no limit
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    presence_penalty: Real = 0.0
    frequency_penalty: Real = 0.0
    no_repeat_ngram_size: Index = 0
    seed: Annotated[Index, Field(lt=2**63)] | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_several)] = ()
    stop_token_ids: Annotated[tuple[Index, ...], BeforeValidator(_several)] = ()
    forbidden_token_ids: Annotated[tuple[Index, ...], BeforeValidator(_several)] = ()
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    priority: Priority = DEFAULT_PRIORITY
    json_schema: Annotated[str, BeforeValidator(_schema_text)] | None = None
    logprobs: Annotated[Index, Field(le=20)] | None = None
    tools: Annotated[tuple[Json, ...], BeforeValidator(checked_tools)] = ()
    tool_choice: Annotated[str | dict[str, str], BeforeValidator(checked_choice)] = "auto"
    parallel_tool_calls: bool = True

    decoding_strategy: Strategy = "autoregressive"
    block_size: Count = 32
    threshold: Share = 0.9
    sub_block_size: Count = 8
    use_block_cache: bool = False
    buffer_size: Count = 4
    add_block_threshold: Share = 0.1
    semi_complete_threshold: Share = 0.9

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_p == 0

    @property
    def callable_functions(self) -> list[Json]:
        """The tools that `tool_choice` leaves."""
        functions = [tool["function"] for tool in self.tools]
        if isinstance(self.tool_choice, dict):
            return [function for function in functions if function["name"] == self.tool_choice["name"]]
        return [] if self.tool_choice == "none" else functions

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, dict)

    @property
    def constrains_calls(self) -> bool:
        functions = self.callable_functions
        is_strict = any(function.get("strict") for function in functions)
        return bool(functions) and (self.requires_call or is_strict or self.json_schema is not None)

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.constrains_calls

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.requires_call and not self.callable_functions:
            raise ArgumentError("`tool_choice` asks for a tool that is not in `tools`")
        if self.constrains_calls and self.decoding_strategy != "autoregressive":
            raise ArgumentError("`tool_choice` and strict tools need an autoregressive model, not block diffusion")
        return self

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        for name in AGAINST_A_SCHEMA:
            if self.is_constrained and getattr(self, name):
                raise ArgumentError("`{}` does not go with `{}`", name, "json_schema" if self.json_schema else "tools")
        return self

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        foreign = set().union(*_OPTIONS_OF.values()) - _OPTIONS_OF[self.decoding_strategy]
        given = foreign & self.model_fields_set
        if given & _OPTIONS_OF["autoregressive"]:
            raise ArgumentError("`{}` needs an autoregressive model, not block diffusion", min(given))
        if given:
            raise ArgumentError("`{}` does not apply to the strategy {}", min(given), self.decoding_strategy)
        if self.decoding_strategy == "fast_dllm_v2" and self.block_size % self.sub_block_size:
            raise ArgumentError(
                "`sub_block_size` {} should divide `block_size` {}", self.sub_block_size, self.block_size
            )
        return self
