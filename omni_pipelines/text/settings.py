"""One request's settings. They are frozen, so that no request can change another's."""

import json
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from omni_pipelines.kv.config import DEFAULT_PRIORITY, Priority
from omni_pipelines.spec.arguments import Arguments, Count, Index, Real
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json, require_shallow, require_within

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

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        for name in AGAINST_A_SCHEMA:
            if self.json_schema is not None and getattr(self, name):
                raise ArgumentError("`{}` does not go with `json_schema`", name)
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
