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
    """The most tokens to generate. The checkpoint's `max_length` is not read."""
    min_new_tokens: Index = 0
    """Stop tokens are suppressed until this many tokens have been generated."""
    temperature: Annotated[Real, Field(ge=0)] = 0.0
    """The sampling temperature. 0 is greedy decoding."""
    top_k: Index = 0
    """Sample from this many of the likeliest tokens. 0 is no limit."""
    top_p: Share = 1.0
    """Sample from the likeliest tokens whose probabilities add up to this. 0 is greedy decoding."""
    min_p: Share = 0.0
    """Leave out tokens that are less likely than this fraction of the likeliest one."""
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    """Penalizes tokens that have occurred before. As in transformers, the prompt counts too."""
    presence_penalty: Real = 0.0
    """Subtracted from the logit of each token that has been generated before."""
    frequency_penalty: Real = 0.0
    """Subtracted from a token's logit once for each time that it has been generated."""
    no_repeat_ngram_size: Index = 0
    """No run of this many tokens is repeated, from the prompt or from the reply. 0 turns it off."""
    seed: Annotated[Index, Field(lt=2**63)] | None = None
    """Random if left out. Each request has its own generator, so its draws do not depend on the rest of the batch."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_several)] = ()
    """Strings that end the reply. They are cut from its text."""
    stop_token_ids: Annotated[tuple[Index, ...], BeforeValidator(_several)] = ()
    """Tokens that end the reply, in addition to the model's own end tokens."""
    forbidden_token_ids: Annotated[tuple[Index, ...], BeforeValidator(_several)] = ()
    """Tokens that are never generated."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    """Only requests with equal salts share cached K/V, image features and tokenization."""
    priority: Priority = DEFAULT_PRIORITY
    """From 0 to 100. Cached K/V of a lower priority is evicted first."""
    json_schema: Annotated[str, BeforeValidator(_schema_text)] | None = None
    """Constrains the answer to a schema, given as a dict, as JSON text or as a pydantic model's class. It does not go
    with `min_new_tokens`, `no_repeat_ngram_size` or a continued message."""
    logprobs: Annotated[Index, Field(le=20)] | None = None
    """Return each new token's log probability, with this many alternatives (0 to 20). They are the model's own, before
    any other setting applies."""
    tools: Annotated[tuple[Json, ...], BeforeValidator(checked_tools)] = ()
    """Functions that the model may call: JSON schemas in OpenAI's form, or Python functions with type hints and a
    docstring."""
    tool_choice: Annotated[str | dict[str, str], BeforeValidator(checked_choice)] = "auto"
    """`"auto"` allows text, calls or both, `"required"` forces one or more calls, and `{"name": ...}` forces one call
    of that tool. With `"none"` the model sees the tools but cannot call them."""
    parallel_tool_calls: bool = True
    """If false, the reply ends with its first call."""

    decoding_strategy: Strategy = "autoregressive"
    """A block diffusion checkpoint takes `fast_dllm_v2`, its default, or `multi_bd`, which works on several blocks in
    one forward pass. Any other checkpoint is `autoregressive`."""
    block_size: Count = 32
    """The attention block in block diffusion. It has to divide the K/V cache's `tokens_per_block`. Any size but the
    checkpoint's own costs quality."""
    threshold: Share = 0.9
    """Block diffusion accepts a token whose probability is above this, and always the most confident one. So 1 accepts
    one token in each forward pass."""
    sub_block_size: Count = 8
    """`fast_dllm_v2` fills a block in runs of this many tokens, from left to right."""
    use_block_cache: bool = False
    """The dual cache of `fast_dllm_v2`, which runs only the current sub-block once its first token is known. The rest
    of the block then has stale K/V, so the text can differ."""
    buffer_size: Count = 4
    """The most blocks that `multi_bd` runs in one forward pass."""
    add_block_threshold: Share = 0.1
    """`multi_bd` starts a new block once this fraction of the newest one is filled."""
    semi_complete_threshold: Share = 0.9
    """`multi_bd` accepts a token below `threshold` only once this fraction of the previous block is filled."""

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
