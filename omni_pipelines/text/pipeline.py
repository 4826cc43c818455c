"""Text from a language model: `TextPipeline.from_pretrained(name)("Once upon a time").texts[0]`."""

import numbers
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from threading import Event
from typing import Any, Self, cast

import torch
from transformers import PreTrainedTokenizerFast

from omni_models.llm.models import CausalLM, Cosmos3Reasoner
from omni_models.loading.files import HUB_OPTIONS, chosen_dtype
from omni_models.runtime.compiling import CompiledLayers
from omni_models.runtime.rollback import dtype_among, moved_wholly
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.spec.files import PathLike
from omni_pipelines.text.decoding import Autoregressive, Decoding
from omni_pipelines.text.diffusion import FastDLLM, MultiBlock
from omni_pipelines.text.engine import Engine
from omni_pipelines.text.fixed import FixedPasses
from omni_pipelines.text.folder import read_text_folder
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.request import Request
from omni_pipelines.text.sampling import Sampler
from omni_pipelines.text.settings import Settings, checkpoint_settings
from omni_pipelines.text.token_cache import TokenizationStats

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # text, a chat or token ids
_DIFFUSION = {"fast_dllm_v2": FastDLLM, "multi_bd": MultiBlock}


@dataclass(frozen=True)
class TextOutput:
    """An entry for each prompt. `token_ids` has the new tokens only, the one that ended them included."""

    texts: list[str]
    token_ids: list[list[int]]
    finish_reasons: list[str]  # "stop" or "length"
    seeds: list[int]
    passes: list[int]  # of the model; a chunked prefill counts once
    reused_tokens: list[int]  # of the prompt, whose K/V was in the cache
    seconds: float


class TextPipeline:
    """One engine serves every thread, and batches their requests together.

    Args:
        kv_cache_config: The K/V cache's version, size and tiers.
        enable_tokenization_cache: True, or a `TokenizationCacheConfig` to set its sizes.
        max_batch_size: Requests in one pass.
        max_batch_tokens: Tokens in one pass. A longer prompt is prefilled in chunks.
        cuda_graphs: Call `enable_cuda_graphs()`.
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
        **defaults: Any,
    ) -> None:
        if not isinstance(kv_cache_config, KVCacheConfig | None):
            raise TypeError(f"`kv_cache_config` should be a KVCacheConfig (got {type(kv_cache_config).__name__}).")
        if min(max_batch_size, max_batch_tokens) < 1:
            raise ValueError("`max_batch_size` and `max_batch_tokens` should be at least 1.")
        self.model = model
        self.tokenizer = tokenizer
        self.upsampling = dict(upsampling or {})
        self._inputs = input_processor(tokenizer, enable_tokenization_cache)
        self._engine = Engine(
            model,
            kv_cache_config or KVCacheConfig(),
            max_batch_size,
            max_batch_tokens,
            shares_device=isinstance(model, Cosmos3Reasoner),
        )

        generation = generation_config or {}
        eos_ids = generation.get("eos_token_id", model.config.get("eos_token_id"))
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self._eos_ids = {*eos_ids, tokenizer.eos_token_id} - {None}

        self._template_options = defaults.pop("chat_template_kwargs", None)
        self.defaults = defaults
        if model.mask_token_id is None:
            model_defaults = checkpoint_settings(generation)
        else:
            # Fast-dLLM's file has Qwen's sampling settings. Its own decoder ignores them, and they inflate confidences.
            model_defaults = {"decoding_strategy": "fast_dllm_v2", "block_size": model.spec.bd_size or 32}
        self._defaults = model_defaults | defaults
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
        **options: Any,
    ) -> Self:
        """Load a Hub id, a folder or "mini-text". `options` are the constructor's and the Hub's."""
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        parts = read_text_folder(pretrained_model_name_or_path, chosen_dtype(torch_dtype, dtype), hub_options)
        pipeline = cls(**parts | options)
        return pipeline if device_map is None else pipeline.to(device_map)

    @classmethod
    def from_pipe(cls, pipeline: Any, **options: Any) -> Self:
        """The reasoner of a loaded Cosmos3, on the same weights."""
        return cls(Cosmos3Reasoner.sharing(pipeline.transformer), pipeline.text_tokenizer, **options)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the model once the running calls have ended. If that fails, it stays as it was."""
        dtype = dtype_among(*args, *kwargs.values())
        with self.model.weights_lock.changing(), self._engine.paused(), moved_wholly(self.model, dtype=dtype):
            self.model.to(*args, **kwargs)
        return self

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> Self:
        """Run decode and refine passes from fixed buffers: as CUDA graphs on a GPU, with `torch.compile` on a CPU.

        Args:
            cuda_graphs: False keeps the shapes, and launches each kernel from the host.
            options: For `torch.compile`.
        """
        return self._use_fixed_passes(cuda_graphs=cuda_graphs, compiled=CompiledLayers(**options))

    def enable_cuda_graphs(self) -> Self:
        """On a GPU, replay decode and refine passes as CUDA graphs. This needs no compiling."""
        fixed = self._engine.fixed
        return self._use_fixed_passes(cuda_graphs=True, compiled=fixed.compiled if fixed else None)

    def _use_fixed_passes(self, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> Self:
        with self._engine.paused():
            self._engine.fixed = FixedPasses(self.model, cuda_graphs=cuda_graphs, compiled=compiled)
        return self

    @property
    def max_positions(self) -> int:
        return self.model.spec.max_position_embeddings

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
        text: str | Sequence[Mapping[str, Any]],
        *,
        add_special_tokens: bool | None = None,
        max_length: int | None = None,
    ) -> list[int]:
        """A string's ids as the tokenizer gives them, or a chat's ids with the generation prompt."""
        inputs = self._inputs = self._inputs.current(self.tokenizer)
        if isinstance(text, str):
            return inputs.encode(text, add_special_tokens=add_special_tokens is not False, max_length=max_length)
        if add_special_tokens or max_length is not None:
            raise ValueError("`add_special_tokens` and `max_length` are for strings. A chat follows its template.")
        return inputs.encode_chat(text, **self._template_options or {})

    def __call__(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        seed: int | Sequence[int] | None = None,
        each: Sequence[Mapping[str, Any]] | None = None,
        cancel: Event | None = None,
        **settings: Any,
    ) -> TextOutput:
        """Continue a text, a chat or token ids, or each of a list of those. docs/text.md lists the settings.

        Args:
            seed: One for each prompt, or a first seed to count up from. Random if left out.
            each: For each prompt, settings of its own.
            cancel: Once another thread sets it, the call raises `InterruptedError` after its next pass.
        """
        started = time.perf_counter()
        requests = self._requests(_as_batch(prompt), seed, each, settings)
        with self.model.weights_lock.using(), self._running(requests):
            for request in requests:
                if self._wait(request, lambda: cancel is not None and cancel.is_set()):
                    raise InterruptedError("The call was cancelled.")
        return TextOutput(
            texts=[request.text for request in requests],
            token_ids=[request.token_ids for request in requests],
            finish_reasons=[str(request.finish_reason) for request in requests],
            seeds=[request.settings.seed or 0 for request in requests],
            passes=[request.passes for request in requests],
            reused_tokens=[request.reused_tokens for request in requests],
            seconds=time.perf_counter() - started,
        )

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """The text in pieces, as it is written. Closing the generator cancels the request."""
        return self._stream(self._single(prompt, settings))

    def drafts(self, prompt: Prompt, *, blank: str = "░", **settings: Any) -> Generator[str, None, None]:
        """The whole text after each pass, with `blank` for every position that is still open."""
        return self._drafts(self._single(prompt, settings), blank)

    def _stream(self, request: Request) -> Generator[str, None, None]:
        sent = 0
        with self._running([request]):
            while True:
                self._wait(request, lambda: len(request.certain_text) > sent)  # noqa: B023
                finished, text = request.finished, request.certain_text
                if len(text) > sent:
                    yield text[sent:]
                    sent = len(text)
                if finished:
                    return

    def _drafts(self, request: Request, blank: str) -> Generator[str, None, None]:
        drafts = request.drafts = deque()
        with self._running([request]):
            while self._wait(request, lambda: bool(drafts)) or len(drafts) > 1:
                yield _draft_text(request, drafts.popleft(), blank)
            yield request.text

    def _wait(self, request: Request, ready: Callable[[], bool]) -> bool:
        """Wait until `ready()` or until the request ends. True if it is still running."""
        with self.model.weights_lock.using():
            self._engine.wait(lambda: request.finished or ready())
        if request.error is not None:
            raise request.error
        return not request.finished

    @contextmanager
    def _running(self, requests: list[Request]) -> Iterator[None]:
        try:
            with self.model.weights_lock.using():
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
    ) -> list[Request]:
        first = self._seed(seed)
        seeds = list(first) if isinstance(first, Sequence) else [first + index for index in range(len(prompts))]
        if each is None:
            each = [{}] * len(prompts)
        for name, values in (("seed", seeds), ("each", each)):
            if len(values) != len(prompts):
                raise ValueError(
                    f"`{name}` should have an entry for each of {len(prompts)} prompts (got {len(values)})."
                )
        requests = []
        for prompt, own_seed, own_settings in zip(prompts, seeds, each, strict=True):
            requests.append(self._request(prompt, {"seed": own_seed, **settings, **own_settings}))
        return requests

    def _single(self, prompt: Prompt, settings: dict[str, Any]) -> Request:
        prompts = _as_batch(prompt)
        if len(prompts) > 1:
            raise ValueError("A stream takes one prompt. Several streams at once are batched together.")
        return self._request(prompts[0], settings | {"seed": self._seed(settings.get("seed"))})

    def _seed(self, given: Any) -> Any:
        seed = self.defaults.get("seed") if given is None else given
        return int(torch.randint(2**31, ())) if seed is None else seed

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        merged = self._defaults | {name: value for name, value in given.items() if value is not None}
        is_diffusion = self.model.mask_token_id is not None
        strategy = merged.get("decoding_strategy")
        unsupported = ["autoregressive"] if is_diffusion else list(_DIFFUSION)
        if strategy in unsupported:
            trained = "by diffusion" if is_diffusion else "left to right"
            raise ValueError(f"This checkpoint writes {trained}, and was not trained for {strategy}.")
        settings = Settings.check(merged)
        # A token's K/V depends on the rest of its block, so a block must not straddle two pages.
        page = self._engine.config.tokens_per_block
        if is_diffusion and page % settings.block_size:
            raise ValueError(
                f"`block_size` {settings.block_size} should divide the K/V cache's `tokens_per_block` {page}."
            )
        banned = set(settings.forbidden_token_ids)
        if max(banned, default=0) >= self.model.spec.vocab_size or len(banned) >= self.model.spec.vocab_size:
            raise ValueError(f"`forbidden_token_ids` should be some of the {self.model.spec.vocab_size} ids, not all.")
        return settings

    def _request(self, prompt: Any, given: dict[str, Any]) -> Request:
        template_options = given.pop("chat_template_kwargs", None)
        settings = self._settings(given)
        spec = self.model.spec
        ids = self._prompt_ids(prompt, template_options)
        if len(ids) + settings.max_new_tokens > spec.max_position_embeddings:
            raise ValueError(
                f"The prompt's {len(ids):,} tokens and `max_new_tokens` {settings.max_new_tokens:,} are more than "
                f"the model's {spec.max_position_embeddings:,} positions."
            )
        stop_ids = frozenset(settings.stop_token_ids)
        if not settings.ignore_eos:
            stop_ids = stop_ids.union(self._eos_ids)
        decoding = self._new_decoding(ids, settings, stop_ids)
        return Request(decoding, stop_ids, self._inputs.raw.tokenizer)

    def _new_decoding(self, ids: list[int], settings: Settings, stop_ids: frozenset[int]) -> Decoding:
        mask_id = self.model.mask_token_id
        if mask_id is None:
            return Autoregressive(ids, Sampler(settings, ids))
        padding_ids = range(self._inputs.vocabulary_size, self.model.spec.vocab_size)  # unknown to the tokenizer
        sampler = Sampler(settings, ids, banned=[mask_id, *padding_ids])
        strategy = _DIFFUSION[settings.decoding_strategy]
        return strategy(ids, sampler, mask_id, stop_ids)

    def _prompt_ids(self, prompt: Any, template_options: Mapping[str, Any] | None) -> list[int]:
        inputs = self._inputs = self._inputs.current(self.tokenizer)
        is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        if template_options and not is_chat:
            raise ValueError("`chat_template_kwargs` goes with a chat.")
        if is_chat:
            options = template_options or self._template_options or {}
            ids = inputs.encode_chat(prompt, **options)
        elif isinstance(prompt, str):
            ids = inputs.encode(prompt)
        elif isinstance(prompt, list | tuple) and all(isinstance(token, numbers.Integral) for token in prompt):
            ids = list(map(int, prompt))
        else:
            raise ValueError(f"A prompt should be text, a list of messages or token ids (got {ascii(prompt)[:60]}).")
        if not ids or min(ids) < 0 or max(ids) >= self.model.spec.vocab_size:
            raise ValueError(f"A prompt should have one or more tokens, from 0 to {self.model.spec.vocab_size - 1}.")
        return ids


def _draft_text(request: Request, draft: Sequence[int | None], blank: str) -> str:
    """Decode each run of written tokens, and put `blank` at each open position."""
    parts = []
    for is_open, group in groupby(draft, lambda token: token is None):
        tokens = list(group)
        if is_open:
            parts.append(blank * len(tokens))
        else:
            parts.append(request.tokenizer.decode(cast(list[int], tokens)))
    return "".join(parts)


def _as_batch(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], Mapping | numbers.Integral)
    return list(prompt) if several else [prompt]
