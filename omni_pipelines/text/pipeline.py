"""Text from a language model: `TextPipeline.from_pretrained(name)("Once upon a time").texts[0]`."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from threading import Event
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omni_models.llm.causal import CausalLM
from omni_models.llm.models import Cosmos3Reasoner
from omni_models.loading.files import HUB_OPTIONS, chosen_dtype, read_optional_json
from omni_models.loading.quantization import WEIGHT_ONLY, require_known, require_matmul
from omni_models.runtime.compiling import CompiledLayers
from omni_models.runtime.rollback import dtype_among, moved_wholly
from omni_models.vision.source import VisionSource
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.text.decoding import Choices, Head
from omni_pipelines.text.engine import TextEngine
from omni_pipelines.text.folder import GENERATION_CONFIG, read_text_folder
from omni_pipelines.text.graph_runner import DecodeGraphRunner
from omni_pipelines.text.inputs import CacheSwitch, InputProcessor
from omni_pipelines.text.messages import Chat
from omni_pipelines.text.outputs import TextOutput, TextUpdate, drafts_of, output_of, pieces_of, updates_of
from omni_pipelines.text.pooling import Pooling
from omni_pipelines.text.prompts import Prompt, as_batch
from omni_pipelines.text.request import TextRequest
from omni_pipelines.text.request_builder import RequestBuilder
from omni_pipelines.text.token_cache import TokenizationStats
from omni_pipelines.text.vision_cache import VisionEncoderCache


class TextPipeline:
    """Runs a language model. Calls from any number of threads are batched together.

    If a forward pass fails, its requests are retried one at a time, so only the request at fault gets the error. In
    half precision, a different batch can round a close choice of tokens the other way.

    Args:
        kv_cache_config: A `KVCacheConfig` with the K/V cache's version, size and tiers.
        enable_tokenization_cache: True, or a `TokenizationCacheConfig` to set its sizes.
        input_processor: A subclass of `InputProcessor`.
        max_batch_size: The most requests in one forward pass.
        max_batch_tokens: The most tokens in one forward pass. A longer prompt is prefilled in chunks.
        generation_config: A dict that replaces the checkpoint's `generation_config.json`.
        cuda_graphs: Call `enable_cuda_graphs()`.
        vision: Where the model's vision tower is. `from_pretrained` and `from_pipe` supply it.
        defaults: Text settings for the calls that leave them out, such as `temperature`.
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
        self.upsampling = dict(upsampling or {})
        self.defaults = defaults
        cache_config = kv_cache_config or KVCacheConfig()
        self._engine = TextEngine(model, VisionEncoderCache(vision), cache_config, max_batch_size, max_batch_tokens)
        inputs = input_processor(tokenizer, enable_tokenization_cache)
        self._builder = RequestBuilder(self._engine, inputs, generation_config or {}, defaults)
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
        """Load a Hub id, a folder or "mini-text". No code from the checkpoint is run.

        Args:
            torch_dtype: The dtype of the weights, also called `dtype`. The default is the checkpoint's own.
            device_map: The device to move the model to.
            quantize: Store the layers' weights in 8 bits. The dynamic kinds also multiply in 8 bits.
            options: The constructor's arguments, and the Hub's, such as `revision` and `token`.
        """
        require_known(quantize)
        device = None if device_map is None else _one_device(device_map)
        require_matmul(quantize, device)
        if quantize in WEIGHT_ONLY:
            require("torchao", "quantize")
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        dtype = chosen_dtype(torch_dtype, dtype)
        parts = read_text_folder(pretrained_model_name_or_path, dtype, hub_options, quantize)
        pipeline = cls(**parts | options)
        pipeline.name_or_path = str(pretrained_model_name_or_path)
        return pipeline if device is None else pipeline.to(device)

    @classmethod
    def from_pipe(cls, pipeline: Any, **options: Any) -> Self:
        """Use the text model of a loaded Cosmos3 pipeline (its reasoner), without copying the weights."""
        source = getattr(pipeline, "_vision", None)
        options.setdefault("vision", source)
        if source is not None and "generation_config" not in options:
            folder = source.fetch(optional=[GENERATION_CONFIG])
            options["generation_config"] = read_optional_json(folder / GENERATION_CONFIG)
        return cls(Cosmos3Reasoner.sharing(pipeline.transformer), pipeline.text_tokenizer, **options)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the model once the running calls have ended. If that fails, it stays as it was."""
        dtype = dtype_among(*args, *kwargs.values())
        if self.model.quantization == "fp8" and dtype not in (None, self.model.dtype):  # torchao would ignore it.
            raise ValueError("Weights that `quantize` made cannot change their dtype. Give `torch_dtype` on loading.")
        with self.model.weights_lock.changing(), self._engine.paused(), moved_wholly(self.model, dtype=dtype):
            self._engine.vision_cache.unload()
            self.model.to(*args, **kwargs)
        return self

    def compile(self, *, cuda_graphs: bool = True, **options: Any) -> Self:
        """Speed up decoding with CUDA graphs on a GPU, or `torch.compile` on a CPU without the native kernels.

        Rows, queries and pages are padded to powers of two, so a few shapes serve every batch and decoding strategy.
        Prefills are not compiled, since their lengths vary too much.

        Args:
            cuda_graphs: If false, the shapes are still padded, but each kernel is launched from the host.
            options: Passed to `torch.compile`.
        """
        return self._use_graph_runner(cuda_graphs=cuda_graphs, compiled=CompiledLayers(**options))

    def enable_cuda_graphs(self) -> Self:
        """On a GPU, replay decoding steps as CUDA graphs. This needs no compiling."""
        graph_runner = self._engine.graph_runner
        return self._use_graph_runner(cuda_graphs=True, compiled=graph_runner.compiled if graph_runner else None)

    def _use_graph_runner(self, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> Self:
        with self._engine.paused():
            self._engine.graph_runner = DecodeGraphRunner(self.model, cuda_graphs=cuda_graphs, compiled=compiled)
        return self

    @property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        """The transformers tokenizer. You may replace it or add tokens to it."""
        return self._builder.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._builder.tokenizer = tokenizer

    @property
    def max_positions(self) -> int:
        """The model's context length."""
        return self.model.spec.max_position_embeddings

    @property
    def max_sequence_tokens(self) -> int:
        """The most tokens in a prompt and its reply together: the context length, or what the K/V cache holds."""
        return min(self.max_positions, self._engine.cache_tokens)

    @property
    def vision(self) -> VisionSource | None:
        return self._engine.vision_cache.source

    @property
    def has_vision(self) -> bool:
        """Whether the model has a vision tower, so that messages may hold images and videos."""
        return self._engine.vision_cache.spec is not None

    @property
    def kv_cache_stats(self) -> KVCacheStats:
        """Counts of the K/V cache's pages, reused tokens and suspensions, and of `snapshots` and `used_states`."""
        return self._engine.stats

    @property
    def tokenization_stats(self) -> TokenizationStats | None:
        """The tokenization cache's hits, misses and size, or None if it is off."""
        return self._builder.inputs.stats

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
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        cache_salt: str | None = None,
    ) -> list[int]:
        """A string's ids as the tokenizer gives them, or a chat's ids as a call with these settings would read them."""
        if isinstance(text, str):
            if chat_template_kwargs or tools:
                name = "tools" if tools else "chat_template_kwargs"
                raise ArgumentError("`{}` is for chats. A string has no template.", name)
            inputs = self._builder.current_inputs(cache_salt)
            return inputs.encode(text, add_special_tokens=add_special_tokens is not False, max_length=max_length)
        if add_special_tokens or max_length is not None:
            raise ArgumentError("`add_special_tokens` and `max_length` are for strings. A chat follows its template.")
        settings = self._builder.settings({"json_schema": json_schema, "tools": tools, "tool_choice": tool_choice})
        options = self._builder.template_options(text, chat_template_kwargs, settings)
        return self._builder.layout(text, options, cache_salt).ids

    def token_bytes(self, token_id: int) -> bytes:
        """A token's UTF-8, which may be only a part of a character."""
        tokenizer = self._builder.inputs.raw.tokenizer
        text = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        return self._builder.schemas.vocabulary(tokenizer, self._builder.eos_ids).decode_bytes([token_id])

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
        """Continue a string, a list of messages or a list of token ids. A list of such prompts is a batch.

        A chat that ends with a message of the assistant is continued, as in transformers' pipeline. To start a new turn
        instead, pass `chat_template_kwargs={"continue_final_message": False}`.

        Args:
            seed: A seed for each prompt, or a first seed to count up from. Random if left out.
            each: A dict of settings for each prompt, which override the call's.
            cancel: Once another thread sets this event, the call raises `InterruptedError` after its next forward pass.
            on_update: Called on this thread with a `TextUpdate` whenever a prompt has new text.
            settings: The text settings, and `chat_template_kwargs` with options for the chat template.
        """
        started = time.perf_counter()
        requests = self._builder.texts(as_batch(prompt), settings, seed, each)
        if on_update is None:
            self._engine.complete(requests, cancel)
        else:
            with closing(updates_of(self._engine, requests, cancel)) as updates:
                for update in updates:
                    on_update(update)
        return output_of(requests, time.perf_counter() - started)

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """Yield one prompt's text in pieces, as it is generated. Closing the generator cancels the request."""
        return pieces_of(self._engine, self._single(prompt, settings))

    def drafts(self, prompt: Prompt, *, blank: str = "░", **settings: Any) -> Generator[str, None, None]:
        """Yield the whole text after each forward pass of block diffusion, with `blank` for each masked position."""
        return drafts_of(self._engine, self._single(prompt, settings), blank)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        cancel: Event | None = None,
        cache_salt: str | None = None,
    ) -> Tensor:
        """Each text's last hidden state, L2-normalized, as a float32 tensor `[texts, width]` on the CPU.

        Any autoregressive model gives one, but only an embedding model was trained for it. Qwen3-Embedding expects a
        query as the two lines `Instruct: {task}` and `Query:{query}`, and a document as it is.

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
        rows = self._pooled(texts, "embeddings", cancel, cache_salt)
        return F.normalize(torch.tensor(rows).view(-1, width)[:, :dimensions])

    def score(
        self, chats: Prompt | Sequence[Prompt], *, cancel: Event | None = None, cache_salt: str | None = None
    ) -> list[list[float]]:
        """For each chat, a reward model's one score, or a process reward model's probability for each step.

        A step ends with `<extra_0>` in a message of the assistant.
        """
        if self.model.scored_tokens is None:
            raise ValueError(f"`score` needs a reward model, and this is a {type(self.model).__name__}.")
        return [[score for (score,) in rows] for rows in self._pooled(chats, "scores", cancel, cache_salt)]

    def next_token_logprobs(
        self,
        prompts: Prompt | Sequence[Prompt],
        token_ids: Sequence[int],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cancel: Event | None = None,
        cache_salt: str | None = None,
    ) -> Tensor:
        """The log probability that each of `token_ids` comes next, as float32 `[prompts, tokens]`, from one prefill."""
        if not self.model.writes_text or self.model.mask_token_id is not None:
            raise ValueError("`next_token_logprobs` needs a model that writes text from left to right.")
        vocabulary = self.model.spec.vocab_size
        if not token_ids or not all(isinstance(token, int) and 0 <= token < vocabulary for token in token_ids):
            raise ArgumentError("`token_ids` should be one or more ids, from 0 to {}.", vocabulary - 1)
        requests = [
            self._builder.next_token(prompt, token_ids, chat_template_kwargs, cache_salt)
            for prompt in as_batch(prompts)
        ]
        self._engine.complete(requests, cancel)
        return torch.tensor([cast(Pooling, request.decoding).rows[0] for request in requests])

    def _pooled(
        self, prompts: Prompt | Sequence[Prompt], head: Head, cancel: Event | None, cache_salt: str | None
    ) -> list[Choices]:
        is_empty = isinstance(prompts, list | tuple) and not prompts
        batch = [] if is_empty else as_batch(prompts)
        requests = [self._builder.pooling(prompt, head, cache_salt) for prompt in batch]
        self._engine.complete(requests, cancel)
        return [cast(Pooling, request.decoding).rows for request in requests]

    def _single(self, prompt: Prompt, settings: dict[str, Any]) -> TextRequest:
        if settings.get("logprobs") is not None:
            raise ArgumentError("A stream gives only text. For `logprobs`, call the pipeline with `on_update`.")
        prompts = as_batch(prompt)
        if len(prompts) > 1:
            raise ValueError("A stream takes one prompt. Several streams at once are batched together.")
        seed = settings.pop("seed", None)
        return self._builder.texts(prompts, settings, seed)[0]


def _one_device(device_map: str | torch.device) -> torch.device:
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise ArgumentError(
            "`device_map` should be one device such as 'cuda', since a language model is not split or offloaded "
            "(got {!r}).",
            device_map,
        ) from None
