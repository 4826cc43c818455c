"""Text from a language model: `TextPipeline.from_pretrained(name)("Once upon a time").texts[0]`."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from threading import Event
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omni_models.llm.causal import CausalLM
from omni_models.llm.models import Cosmos3Reasoner
from omni_models.loading.files import HUB_OPTIONS, chosen_dtype
from omni_models.loading.quantization import WEIGHT_ONLY, require_known, require_matmul
from omni_models.runtime.compiling import CompiledLayers
from omni_models.runtime.rollback import dtype_among, moved_wholly
from omni_models.vision.source import VisionSource
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.text.decoding import Autoregressive, Decoding, Head
from omni_pipelines.text.diffusion import FastDLLM, MultiBlock
from omni_pipelines.text.engine import TextEngine
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.folder import GENERATION_CONFIG, read_generation_config, read_text_folder
from omni_pipelines.text.generation_config import checkpoint_settings
from omni_pipelines.text.graph_runner import DecodeGraphRunner
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.layout import PromptLayout
from omni_pipelines.text.outputs import TextOutput, TextUpdate, Updates, output_of
from omni_pipelines.text.pooling import Pooling
from omni_pipelines.text.prompts import (
    STEP_TOKEN,
    Chat,
    Prompt,
    as_batch,
    is_chat,
    layout_of,
    options_to_answer,
    with_step_tokens,
)
from omni_pipelines.text.request import EngineRequest, TextRequest
from omni_pipelines.text.sampling import Sampler
from omni_pipelines.text.schema import Constraint, ConstraintAfterThought, Schemas
from omni_pipelines.text.settings import AGAINST_A_SCHEMA, Settings
from omni_pipelines.text.token_cache import TokenizationStats
from omni_pipelines.text.vision_cache import VisionEncoderCache

_DIFFUSION = {"fast_dllm_v2": FastDLLM, "multi_bd": MultiBlock}


class TextPipeline:
    """One engine serves every thread, and batches their requests together.

    Args:
        kv_cache_config: The K/V cache's version, size and tiers.
        enable_tokenization_cache: True, or a `TokenizationCacheConfig` to set its sizes.
        max_batch_size: Requests in one forward pass.
        max_batch_tokens: Tokens in one forward pass. A longer prompt is prefilled in chunks.
        cuda_graphs: Call `enable_cuda_graphs()`.
        generation_config: In place of the checkpoint's `generation_config.json`.
        vision: Where the model's vision tower is. `from_pretrained` and `from_pipe` give it.
        defaults: Settings for the calls that leave them out, such as `decoding_strategy`.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: PreTrainedTokenizerFast,
        *,
        kv_cache_config: KVCacheConfig | None = None,
        enable_tokenization_cache: CacheSwitch = False,
        input_processor: type[InputProcessor] = InputProcessor,
        max_batch_size: int = 64,
        max_batch_tokens: int = 2048,
        generation_config: Mapping[str, Any] | None = None,
        upsampling: Mapping[str, Any] | None = None,
        cuda_graphs: bool = False,
        vision: VisionSource | None = None,
        **defaults: Any,
    ) -> None:
        if not isinstance(kv_cache_config, KVCacheConfig | None):
            raise TypeError(f"`kv_cache_config` should be a KVCacheConfig (got {type(kv_cache_config).__name__}).")
        if min(max_batch_size, max_batch_tokens) < 1:
            raise ArgumentError("`max_batch_size` and `max_batch_tokens` should be at least 1.")
        self.model = model
        self.name_or_path: str | None = None
        self.tokenizer = tokenizer
        self.upsampling = dict(upsampling or {})
        self._inputs = input_processor(tokenizer, enable_tokenization_cache)
        self._vision_cache = VisionEncoderCache(vision)
        self._schemas = Schemas(model.spec.vocab_size)
        self._engine = TextEngine(
            model,
            self._vision_cache,
            kv_cache_config or KVCacheConfig(),
            max_batch_size,
            max_batch_tokens,
            shares_device=isinstance(model, Cosmos3Reasoner),
        )

        generation = generation_config or {}
        eos_ids = generation.get("eos_token_id", model.spec.eos_token_id)
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self._eos_ids = {*eos_ids, tokenizer.eos_token_id} - {None}

        self._template_options = dict(defaults.pop("chat_template_kwargs", None) or {})
        self.defaults = defaults
        if model.mask_token_id is None:
            self._model_defaults = checkpoint_settings(generation) if model.writes_text else {}
        else:
            # Fast-dLLM's file has Qwen's sampling settings. Its own decoder ignores them, and they inflate confidences.
            self._model_defaults = {"decoding_strategy": "fast_dllm_v2", "block_size": model.spec.bd_size or 32}
        self._settings({})  # Check the defaults now, before the first call.
        if cuda_graphs:
            self.enable_cuda_graphs()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        torch_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        device_map: str | torch.device | None = None,
        quantize: Quantize | None = None,
        **options: Any,
    ) -> Self:
        """Load a Hub id, a folder or "mini-text".

        Args:
            quantize: Store the layers' weights in 8 bits. The dynamic kinds multiply in 8 bits too.
            options: The constructor's and the Hub's.
        """
        require_known(quantize)
        require_matmul(quantize, None if device_map is None else torch.device(device_map))
        if quantize in WEIGHT_ONLY:
            require("torchao", "quantize")
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        dtype = chosen_dtype(torch_dtype, dtype)
        parts = read_text_folder(pretrained_model_name_or_path, dtype, hub_options, quantize)
        pipeline = cls(**parts | options)
        pipeline.name_or_path = str(pretrained_model_name_or_path)
        return pipeline if device_map is None else pipeline.to(device_map)

    @classmethod
    def from_pipe(cls, pipeline: Any, **options: Any) -> Self:
        """The reasoner of a loaded Cosmos3, on the same weights."""
        source = getattr(pipeline, "_vision", None)
        options.setdefault("vision", source)
        if source is not None and "generation_config" not in options:
            options["generation_config"] = read_generation_config(source.fetch(optional=[GENERATION_CONFIG]))
        return cls(Cosmos3Reasoner.sharing(pipeline.transformer), pipeline.text_tokenizer, **options)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the model once the running calls have ended. If that fails, it stays as it was."""
        dtype = dtype_among(*args, *kwargs.values())
        if self.model.quantization == "fp8" and dtype not in (None, self.model.dtype):  # torchao would ignore it.
            raise ValueError("Weights that `quantize` made cannot change their dtype. Give `torch_dtype` on loading.")
        with self.model.weights_lock.changing(), self._engine.paused(), moved_wholly(self.model, dtype=dtype):
            self._vision_cache.unload()
            self.model.to(*args, **kwargs)
        return self

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> Self:
        """Run decode and refine steps from fixed buffers: as CUDA graphs on a GPU, with `torch.compile` on a CPU.

        Args:
            cuda_graphs: False keeps the shapes, and launches each kernel from the host.
            options: For `torch.compile`.
        """
        return self._use_graph_runner(cuda_graphs=cuda_graphs, compiled=CompiledLayers(**options))

    def enable_cuda_graphs(self) -> Self:
        """On a GPU, replay decode and refine steps as CUDA graphs. This needs no compiling."""
        graph_runner = self._engine.graph_runner
        return self._use_graph_runner(cuda_graphs=True, compiled=graph_runner.compiled if graph_runner else None)

    def _use_graph_runner(self, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> Self:
        with self._engine.paused():
            self._engine.graph_runner = DecodeGraphRunner(self.model, cuda_graphs=cuda_graphs, compiled=compiled)
        return self

    @property
    def max_positions(self) -> int:
        return self.model.spec.max_position_embeddings

    @property
    def max_sequence_tokens(self) -> int:
        """The most that a prompt and its answer may have together: the model's positions, or the whole K/V cache."""
        return min(self.max_positions, self._engine.cache_tokens)

    @property
    def has_vision(self) -> bool:
        """Whether its messages may hold images and videos."""
        return self._vision_cache.spec is not None

    @property
    def kv_cache_stats(self) -> KVCacheStats:
        return self._engine.stats

    @property
    def tokenization_stats(self) -> TokenizationStats | None:
        return self._inputs.stats

    def clear_cache(self) -> None:
        """Free the K/V cache. Running requests compute theirs again."""
        with self._engine.paused():
            pass

    def encode(
        self,
        text: str | Chat,
        *,
        add_special_tokens: bool | None = None,
        max_length: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        json_schema: Any = None,
        cache_salt: str | None = None,
    ) -> list[int]:
        """A string's ids as the tokenizer gives them, or a chat's ids as a call with these settings would read them."""
        inputs = self._current_inputs(cache_salt)
        if isinstance(text, str):
            if chat_template_kwargs:
                raise ArgumentError("`chat_template_kwargs` is for chats. A string has no template.")
            return inputs.encode(text, add_special_tokens=add_special_tokens is not False, max_length=max_length)
        if add_special_tokens or max_length is not None:
            raise ArgumentError("`add_special_tokens` and `max_length` are for strings. A chat follows its template.")
        has_schema = self._settings({"json_schema": json_schema}).json_schema is not None
        options = self._options_to_answer(text, chat_template_kwargs, has_schema=has_schema)
        return layout_of(text, inputs, self._vision_cache, options, self.max_positions).ids

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be only a part of a character."""
        tokenizer = self._inputs.raw.tokenizer
        text = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        return self._schemas.vocabulary(tokenizer, self._eos_ids).decode_bytes([token_id])

    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        seed: int | Sequence[int] | None = None,
        each: Sequence[Mapping[str, Any]] | None = None,
        cancel: Event | None = None,
        on_update: Callable[[TextUpdate], None] | None = None,
        **settings: Any,
    ) -> TextOutput:
        """Continue a text, a chat or token ids, or each of a list of those. docs/text.md lists the settings.

        Args:
            seed: One for each prompt, or a first seed to count up from. Random if left out.
            each: For each prompt, settings of its own.
            cancel: Once another thread sets it, the call raises `InterruptedError` after its next forward pass.
            on_update: Gets each prompt's new text and log probabilities as they are written, on this thread.
        """
        started = time.perf_counter()
        requests = self._requests(as_batch(prompt), seed, each, settings)
        if on_update is None:
            self._complete(requests, cancel)
        else:
            with closing(self._updates(requests, cancel)) as updates:
                for update in updates:
                    on_update(update)
        return output_of(requests, time.perf_counter() - started)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        cancel: Event | None = None,
        cache_salt: str | None = None,
    ) -> Tensor:
        """Each text's last hidden state, scaled to length one: float32 [texts, width] on the CPU.

        Args:
            dimensions: Keep only this many of the first values, as models such as Qwen3-Embedding allow.
        """
        width = self.model.spec.hidden_size
        if dimensions is not None and (not isinstance(dimensions, int) or not 1 <= dimensions <= width):
            raise ArgumentError("`dimensions` should be a whole number from 1 to {} (got {!r}).", width, dimensions)
        if self.model.mask_token_id is not None:
            raise ValueError("`embed` needs an autoregressive model, and this one writes by block diffusion.")
        pooling = self.model.config.get("pooling")
        if pooling not in (None, "lasttoken"):
            raise ValueError(f"This checkpoint's embedding is made by {pooling}. Only the last token is supported.")
        layouts = [self._layout(text, self._template_options, cache_salt) for text in _possibly_empty_batch(texts)]
        rows = self._pooled(layouts, "embeddings", [[len(layout.ids) - 1] for layout in layouts], cancel, cache_salt)
        return F.normalize(torch.tensor(rows).view(-1, width)[:, :dimensions])

    def score(
        self, chats: Prompt | Sequence[Prompt], *, cancel: Event | None = None, cache_salt: str | None = None
    ) -> list[list[float]]:
        """For each chat, a reward model's one score, or a process reward model's probability for each step.

        A step ends with `<extra_0>` in a message of the assistant.
        """
        scored = self.model.scored_tokens
        if scored is None:
            raise ValueError(f"`score` needs a reward model, and this is a {type(self.model).__name__}.")
        options = self._template_options | {"add_generation_prompt": False}
        layouts = []
        for chat in _possibly_empty_batch(chats):
            if scored == "steps" and is_chat(chat):
                chat = with_step_tokens(chat)
            layouts.append(self._layout(chat, options, cache_salt))
        wanted = [self._step_ends(layout) if scored == "steps" else [len(layout.ids) - 1] for layout in layouts]
        return [[score for (score,) in rows] for rows in self._pooled(layouts, "scores", wanted, cancel, cache_salt)]

    def _step_ends(self, layout: PromptLayout) -> list[int]:
        step_id = self._inputs.control_ids.get(STEP_TOKEN)
        ends = [at for at, token in enumerate(layout.ids) if token == step_id]
        if not ends:
            raise ValueError(f"There is no step to score. End each step of the assistant's message with {STEP_TOKEN}.")
        return ends

    def _pooled(
        self,
        layouts: list[PromptLayout],
        head: Head,
        wanted: list[list[int]],
        cancel: Event | None,
        cache_salt: str | None,
    ) -> list[list[Sequence[float]]]:
        settings = self._settings({"cache_salt": cache_salt})
        poolings = []
        for layout, own in zip(layouts, wanted, strict=True):
            if (tokens := len(layout.ids)) > self.max_positions:
                raise ContextLengthError(
                    "The text's {:,} tokens are more than the model's {:,} positions.", tokens, self.max_positions
                )
            poolings.append(Pooling(layout.keys, settings, head, own, self._engine.max_batch_tokens))
        self._complete([EngineRequest(*pair) for pair in zip(layouts, poolings, strict=True)], cancel)
        return [pooling.rows for pooling in poolings]

    def _complete(self, requests: Sequence[EngineRequest], cancel: Event | None) -> None:
        with self.model.weights_lock.using(), self._running(requests):
            for request in requests:
                if self._wait(request, lambda: cancel is not None and cancel.is_set()):
                    raise InterruptedError("The call was cancelled.")

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """The text in pieces, as it is written. Closing the generator cancels the request."""
        return self._stream(self._single(prompt, settings))

    def drafts(self, prompt: Prompt, *, blank: str = "░", **settings: Any) -> Generator[str, None, None]:
        """The whole text after each forward pass, with `blank` for every position that is still open."""
        return self._drafts(self._single(prompt, settings), blank)

    def _updates(
        self, requests: Sequence[TextRequest], cancel: Event | None = None
    ) -> Generator[TextUpdate, None, None]:
        updates, cancel = Updates(requests), cancel or Event()
        with self._running(requests):
            for request in requests:
                is_running = True
                while is_running:
                    is_running = self._wait(request, lambda: cancel.is_set() or updates.are_due())
                    if cancel.is_set():
                        raise InterruptedError("The call was cancelled.")
                    yield from updates.take()

    def _stream(self, request: TextRequest) -> Generator[str, None, None]:
        with closing(self._updates([request])) as updates:
            yield from (update.text for update in updates if update.text)

    def _drafts(self, request: TextRequest, blank: str) -> Generator[str, None, None]:
        drafts = request.drafts = deque()
        with self._running([request]):
            while self._wait(request, lambda: bool(drafts)) or len(drafts) > 1:
                yield _draft_text(request, drafts.popleft(), blank)
            yield request.text

    def _wait(self, request: EngineRequest, ready: Callable[[], bool]) -> bool:
        """Wait until `ready()` or until the request ends. True if it is still running."""
        with self.model.weights_lock.using():
            self._engine.wait(lambda: request.finished or ready())
        if request.error is not None:
            raise request.error
        return not request.finished

    @contextmanager
    def _running(self, requests: Sequence[EngineRequest]) -> Iterator[None]:
        try:
            with self.model.weights_lock.using():
                if any(request.layout.spans for request in requests):
                    # Load it here, so that a failure ends only this call.
                    self._vision_cache.tower(self.model.device, self.model.dtype)
                self._engine.submit(requests)
            yield
        finally:
            self._engine.cancel(requests)

    def _requests(
        self,
        prompts: Sequence[Prompt],
        seed: int | Sequence[int] | None,
        each: Sequence[Mapping[str, Any]] | None,
        settings: Mapping[str, Any],
    ) -> list[TextRequest]:
        first = self._seed(seed)
        seeds = list(first) if isinstance(first, Sequence) else [first + index for index in range(len(prompts))]
        if each is None:
            each = [{}] * len(prompts)
        for name, values in (("seed", seeds), ("each", each)):
            if len(values) != len(prompts):
                raise ArgumentError(
                    "`{}` should have an entry for each of {} prompts (got {}).", name, len(prompts), len(values)
                )
        requests = []
        for prompt, own_seed, own_settings in zip(prompts, seeds, each, strict=True):
            requests.append(self._request(prompt, {"seed": own_seed, **settings, **own_settings}))
        return requests

    def _single(self, prompt: Prompt, settings: dict[str, Any]) -> TextRequest:
        if settings.get("logprobs") is not None:
            raise ArgumentError("A stream gives only text. For `logprobs`, call the pipeline with `on_update`.")
        prompts = as_batch(prompt)
        if len(prompts) > 1:
            raise ValueError("A stream takes one prompt. Several streams at once are batched together.")
        return self._request(prompts[0], settings | {"seed": self._seed(settings.get("seed"))})

    def _seed(self, given: int | Sequence[int] | None) -> int | Sequence[int]:
        seed = self.defaults.get("seed") if given is None else given
        return int(torch.randint(2**31, ())) if seed is None else seed

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        chosen = self.defaults | {name: value for name, value in given.items() if value is not None}
        overruled = () if chosen.get("json_schema") is None else AGAINST_A_SCHEMA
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
        page = self._engine.config.tokens_per_block
        if is_diffusion and page % settings.block_size:
            raise ArgumentError(
                "`block_size` {} should divide the K/V cache's `tokens_per_block` {}.", settings.block_size, page
            )
        banned = set(settings.forbidden_token_ids)
        if max(banned, default=0) >= self.model.spec.vocab_size or len(banned) >= self.model.spec.vocab_size:
            raise ArgumentError(
                "`forbidden_token_ids` should be some of the {} ids, not all.", self.model.spec.vocab_size
            )
        return settings

    def _request(self, prompt: Prompt, given: dict[str, Any]) -> TextRequest:
        if not self.model.writes_text:
            method = "embed" if self.model.scored_tokens is None else "score"
            raise ValueError(f"A {type(self.model).__name__} writes no text. Call its `{method}`.")
        template_options = given.pop("chat_template_kwargs", None)
        settings = self._settings(given)
        options = self._options_to_answer(prompt, template_options, has_schema=settings.json_schema is not None)
        layout = self._layout(prompt, options, settings.cache_salt)
        if len(layout.ids) + settings.max_new_tokens > self.max_positions:
            advice = Message(" A part's `max_pixels` gives it fewer tokens.") if layout.spans else ""
            raise ContextLengthError(
                "The prompt's {:,} tokens and `max_new_tokens` {:,} are more than the model's {:,} positions.{}",
                len(layout.ids),
                settings.max_new_tokens,
                self.max_positions,
                advice,
            )
        stop_ids = frozenset(settings.stop_token_ids)
        if not settings.ignore_eos or settings.json_schema is not None:  # Nothing may follow the JSON.
            stop_ids = stop_ids.union(self._eos_ids)
        in_thought = self._inputs.ends_in_thought(layout.ids)
        constraint = self._constraint(settings, in_thought=in_thought, may_think=bool(options.get("enable_thinking")))
        decoding = self._new_decoding(layout, settings, stop_ids, constraint)
        return TextRequest(layout, decoding, stop_ids, self._inputs.raw.tokenizer, starts_in_thought=in_thought)

    def _new_decoding(
        self, layout: PromptLayout, settings: Settings, stop_ids: frozenset[int], constraint: Constraint | None
    ) -> Decoding:
        mask_id, ids = self.model.mask_token_id, layout.ids
        if mask_id is None:
            return Autoregressive(layout.keys, Sampler(settings, ids, stop_ids=stop_ids), constraint)
        padding_ids = range(self._inputs.vocabulary_size, self.model.spec.vocab_size)  # unknown to the tokenizer
        sampler = Sampler(settings, ids, banned=[mask_id, *padding_ids])
        strategy = _DIFFUSION[settings.decoding_strategy]
        return strategy(ids, sampler, mask_id, stop_ids)

    def _constraint(self, settings: Settings, *, in_thought: bool, may_think: bool) -> Constraint | None:
        if settings.json_schema is None:
            return None
        tokenizer = self._inputs.raw.tokenizer
        matcher = self._schemas.matcher(settings.json_schema, tokenizer, self._eos_ids)
        if in_thought or may_think:
            return ConstraintAfterThought(matcher, tokenizer, self._eos_ids, is_thinking=in_thought)
        return Constraint(matcher)

    def _options_to_answer(
        self, prompt: Prompt, given: Mapping[str, Any] | None, *, has_schema: bool
    ) -> dict[str, Any]:
        if is_chat(prompt):
            return options_to_answer(prompt, {**self._template_options, **(given or {})}, has_schema=has_schema)
        if given:
            raise ArgumentError("`chat_template_kwargs` goes with a chat.")
        return {}

    def _current_inputs(self, cache_salt: str | None) -> InputProcessor:
        self._inputs = self._inputs.current(self.tokenizer)
        return self._inputs.salted(cache_salt)

    def _layout(self, prompt: Prompt, template_options: Mapping[str, Any], cache_salt: str | None) -> PromptLayout:
        inputs = self._current_inputs(cache_salt)
        layout = layout_of(prompt, inputs, self._vision_cache, template_options, self.max_positions)
        if not layout.ids or min(layout.ids) < 0 or max(layout.ids) >= self.model.spec.vocab_size:
            raise ValueError(f"A prompt should have one or more tokens, from 0 to {self.model.spec.vocab_size - 1}.")
        return layout


def _possibly_empty_batch(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    return [] if isinstance(prompts, list | tuple) and not prompts else as_batch(prompts)


def _draft_text(request: TextRequest, draft: Sequence[int | None], blank: str) -> str:
    """Decode each run of written tokens, and put `blank` at each open position."""
    parts = []
    for is_open, group in groupby(draft, lambda token: token is None):
        tokens = list(group)
        if is_open:
            parts.append(blank * len(tokens))
        else:
            parts.append(request.tokenizer.decode(cast(list[int], tokens)))
    return "".join(parts)
