"""Checks a call's prompts and settings, and turns them into the engine's requests."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.text.decoding import Autoregressive, Decoding, Head
from omni_pipelines.text.diffusion import FastDLLM, MultiBlock
from omni_pipelines.text.engine import TextEngine
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.generation_config import checkpoint_settings
from omni_pipelines.text.inputs import InputProcessor
from omni_pipelines.text.layout import PromptLayout
from omni_pipelines.text.pooling import NextToken, Pooling
from omni_pipelines.text.prompts import STEP_TOKEN, Prompt, is_chat, layout_of, options_to_answer, with_step_tokens
from omni_pipelines.text.reply_plan import ReplyPlan
from omni_pipelines.text.request import EngineRequest, TextRequest
from omni_pipelines.text.sampling import Sampler
from omni_pipelines.text.schema import Constraint, ConstraintAfterThought, Schemas
from omni_pipelines.text.settings import AGAINST_A_SCHEMA, Settings

_DIFFUSION = {"fast_dllm_v2": FastDLLM, "multi_bd": MultiBlock}


class RequestBuilder:
    """A call's own settings come first, then the pipeline's `defaults`, and then the checkpoint's."""

    def __init__(
        self, engine: TextEngine, inputs: InputProcessor, generation_config: Mapping[str, Any], defaults: dict[str, Any]
    ) -> None:
        self.engine = engine
        self.model = model = engine.model
        self.inputs = inputs
        self.tokenizer = inputs.tokenizer
        self.schemas = Schemas(model.spec.vocab_size)

        eos_ids = generation_config.get("eos_token_id", model.spec.eos_token_id)
        self._checkpoint_eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]

        self._template_options = dict(defaults.pop("chat_template_kwargs", None) or {})
        self._defaults = defaults
        if model.mask_token_id is None:
            self._model_defaults = checkpoint_settings(generation_config) if model.writes_text else {}
        else:
            # Fast-dLLM's file has Qwen's sampling settings. Its own decoder ignores them, and they inflate confidences.
            self._model_defaults = {"decoding_strategy": "fast_dllm_v2", "block_size": model.spec.bd_size or 32}
        self.settings({})  # Check the defaults now, before the first call.

    @property
    def eos_ids(self) -> set[int]:
        return {*self._checkpoint_eos_ids, self.tokenizer.eos_token_id} - {None}

    def texts(
        self,
        prompts: Sequence[Prompt],
        settings: Mapping[str, Any],
        seed: int | Sequence[int] | None,
        each: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[TextRequest]:
        if seed is None:
            seed = self._defaults.get("seed")
        if seed is None:
            seed = int(torch.randint(2**31, ()))
        seeds = list(seed) if isinstance(seed, Sequence) else [seed + index for index in range(len(prompts))]
        if each is None:
            each = [{}] * len(prompts)
        for name, values in (("seed", seeds), ("each", each)):
            if len(values) != len(prompts):
                raise ArgumentError(
                    "`{}` should have an entry for each of {} prompts (got {}).", name, len(prompts), len(values)
                )
        requests = []
        for prompt, own_seed, own in zip(prompts, seeds, each, strict=True):
            given = {**settings, **own}
            if given.get("seed") is None:
                given["seed"] = own_seed
            requests.append(self._text(prompt, given))
        return requests

    def pooling(self, prompt: Prompt, head: Head, cache_salt: str | None) -> EngineRequest:
        """A request that reads this head at the prompt's last token, or at the end of each step that is scored."""
        settings = self.settings({"cache_salt": cache_salt})
        options = dict(self._template_options)
        if head == "scores":
            options["add_generation_prompt"] = False
        by_step = head == "scores" and self.model.scored_tokens == "steps"
        if by_step and is_chat(prompt):
            prompt = with_step_tokens(prompt)
        layout = self._layout_to_read(prompt, options, cache_salt)
        wanted = self._step_ends(layout) if by_step else [len(layout.ids) - 1]
        return EngineRequest(layout, Pooling(layout.keys, settings, head, wanted, self.engine.max_batch_tokens))

    def next_token(
        self, prompt: Prompt, token_ids: Sequence[int], template_options: Mapping[str, Any] | None, salt: str | None
    ) -> EngineRequest:
        """A request that reads these tokens' log probabilities after the prompt."""
        settings = self.settings({"cache_salt": salt})
        layout = self._layout_to_read(prompt, self.template_options(prompt, template_options, settings), salt)
        return EngineRequest(layout, NextToken(layout.keys, settings, token_ids))

    def settings(self, given: Mapping[str, Any]) -> Settings:
        chosen = self._defaults | {name: value for name, value in given.items() if value is not None}
        overruled = () if chosen.get("json_schema") is None and not chosen.get("tools") else AGAINST_A_SCHEMA
        merged = {name: value for name, value in self._model_defaults.items() if name not in overruled} | chosen
        is_diffusion = self.model.mask_token_id is not None
        strategy = merged.get("decoding_strategy")
        unsupported = ["autoregressive"] if is_diffusion else list(_DIFFUSION)
        if strategy in unsupported:
            trained = "by diffusion" if is_diffusion else "autoregressively"
            raise ArgumentError(
                "This checkpoint writes {}, and was not trained for `decoding_strategy` {}.", trained, strategy
            )
        settings = Settings.check(merged)
        # A token's K/V depends on the rest of its block, so a block must not straddle two pages.
        page = self.engine.config.tokens_per_block
        if is_diffusion and page % settings.block_size:
            raise ArgumentError(
                "`block_size` {} should divide the K/V cache's `tokens_per_block` {}.", settings.block_size, page
            )
        banned, vocabulary = set(settings.forbidden_token_ids), self.model.spec.vocab_size
        if max(banned, default=0) >= vocabulary or len(banned) >= vocabulary:
            raise ArgumentError("`forbidden_token_ids` should be some of the {} ids, not all.", vocabulary)
        return settings

    def template_options(self, prompt: Prompt, given: Mapping[str, Any] | None, settings: Settings) -> dict[str, Any]:
        if is_chat(prompt):
            options = {**self._template_options, **(given or {})}
            if settings.tools:
                options = ReplyPlan(settings, self.current_inputs(None), options).with_tools(options)
            return options_to_answer(prompt, options, settings)
        if settings.callable_functions:
            raise ArgumentError("`tools` goes with a chat.")
        if given:
            raise ArgumentError("`chat_template_kwargs` goes with a chat.")
        return {}

    def current_inputs(self, cache_salt: str | None) -> InputProcessor:
        self.inputs = self.inputs.current(self.tokenizer)
        return self.inputs.salted(cache_salt)

    def layout(self, prompt: Prompt, template_options: Mapping[str, Any], cache_salt: str | None) -> PromptLayout:
        spec, inputs = self.model.spec, self.current_inputs(cache_salt)
        layout = layout_of(prompt, inputs, self.engine.vision_cache, template_options, spec.max_position_embeddings)
        if not layout.ids or min(layout.ids) < 0 or max(layout.ids) >= spec.vocab_size:
            raise ValueError(f"A prompt should have one or more tokens, from 0 to {spec.vocab_size - 1}.")
        layout.last_turn_start = inputs.last_turn_start(layout.ids)
        return layout

    def _layout_to_read(self, prompt: Prompt, options: Mapping[str, Any], cache_salt: str | None) -> PromptLayout:
        layout = self.layout(prompt, options, cache_salt)
        tokens, positions = len(layout.ids), self.model.spec.max_position_embeddings
        if tokens > positions:
            raise ContextLengthError(
                "The text's {:,} tokens are more than the model's {:,} positions.", tokens, positions
            )
        return layout

    def _text(self, prompt: Prompt, given: dict[str, Any]) -> TextRequest:
        if not self.model.writes_text:
            method = "embed" if self.model.scored_tokens is None else "score"
            raise ValueError(f"A {type(self.model).__name__} writes no text. Call its `{method}`.")
        given_options = given.pop("chat_template_kwargs", None)
        settings = self.settings(given)
        options = self.template_options(prompt, given_options, settings)
        layout = self.layout(prompt, options, settings.cache_salt)
        positions = self.model.spec.max_position_embeddings
        if len(layout.ids) + settings.max_new_tokens > positions:
            advice = Message(" A part's `max_pixels` gives it fewer tokens.") if layout.spans else ""
            raise ContextLengthError(
                "The prompt's {:,} tokens and `max_new_tokens` {:,} are more than the model's {:,} positions.{}",
                len(layout.ids),
                settings.max_new_tokens,
                positions,
                advice,
            )
        stop_ids = frozenset(settings.stop_token_ids)
        if not settings.ignore_eos or settings.is_constrained:  # Nothing may follow the JSON or the calls.
            stop_ids = stop_ids.union(self.eos_ids)
        in_thought = self.inputs.ends_in_thought(layout.ids)
        plan = ReplyPlan(settings, self.inputs, options)
        constraint = self._constraint(plan, in_thought=in_thought)
        decoding = self._decoding(layout, plan.sampling_settings, stop_ids, constraint)
        reader = plan.reader(starts_in_thought=in_thought)
        return TextRequest(layout, decoding, stop_ids, self.inputs.raw.tokenizer, reader)

    def _decoding(
        self, layout: PromptLayout, settings: Settings, stop_ids: frozenset[int], constraint: Constraint | None
    ) -> Decoding:
        mask_id, ids = self.model.mask_token_id, layout.ids
        if mask_id is None:
            return Autoregressive(layout.keys, Sampler(settings, ids, stop_ids=stop_ids), constraint)
        padding_ids = range(self.inputs.vocabulary_size, self.model.spec.vocab_size)  # unknown to the tokenizer
        sampler = Sampler(settings, ids, banned=[mask_id, *padding_ids])
        return _DIFFUSION[settings.decoding_strategy](ids, sampler, mask_id, stop_ids)

    def _constraint(self, plan: ReplyPlan, *, in_thought: bool) -> Constraint | None:
        grammar = plan.grammar()
        if grammar is None:
            return None
        tokenizer = self.inputs.raw.tokenizer
        matcher = self.schemas.matcher(grammar, tokenizer, self.eos_ids)
        if in_thought or plan.may_open_thought:
            return ConstraintAfterThought(matcher, grammar.setting, tokenizer, self.eos_ids, is_thinking=in_thought)
        return Constraint(matcher, grammar.setting)

    def _step_ends(self, layout: PromptLayout) -> list[int]:
        step_id = self.inputs.control_ids.get(STEP_TOKEN)
        ends = [at for at, token in enumerate(layout.ids) if token == step_id]
        if not ends:
            raise ValueError(f"There is no step to score. End each step of the assistant's message with {STEP_TOKEN}.")
        return ends
