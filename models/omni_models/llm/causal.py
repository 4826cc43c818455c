"""The one network that every language model here is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels.transfer import send
from omni_models.layers.config import DecoderConfig
from omni_models.layers.decoder import MixerState, decoder_stack, run_layers
from omni_models.layers.linear import Linear
from omni_models.layers.norms import RMSNorm
from omni_models.layers.rope import Rope, build_rope, rope_amplitude, rope_frequencies
from omni_models.llm.config import TextConfig
from omni_models.loading.experts import StackedExpertFiles
from omni_models.loading.files import WeightFiles
from omni_models.loading.keys import LANGUAGE_MODEL_KEYS, KeyMap
from omni_models.loading.quantization import DYNAMIC
from omni_models.loading.weights import StoredWeights, load_weights
from omni_models.runtime.weights_lock import WeightsLock

_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "transformers_weights", "eos_token_id")


class MediaRows(NamedTuple):
    """The tokens of a batch that stand for parts of images."""

    indices: Tensor  # [rows]: where they lie in the batch
    features: Tensor  # [levels, rows, width]. The first level is their embedding, and level i + 1 follows layer i.


class CausalLM(nn.Module):
    """Takes the keys of `config.json`. Shapes come from its inner `text_config`, if it has one."""

    keys: ClassVar[KeyMap] = LANGUAGE_MODEL_KEYS
    spec_class: ClassVar[type[TextConfig]] = TextConfig
    usual_config: ClassVar[dict[str, Any]] = {}  # transformers' defaults for this class, where they are not Llama's
    other_parts: ClassVar[tuple[str, ...]] = ()  # prefixes of the published tensors of another network
    writes_text: ClassVar[bool] = True
    scored_tokens: ClassVar[str | None] = None  # For a reward model, "last" or "steps".

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config
        outer = {name: config[name] for name in _OUTER_KEYS if config.get(name) is not None}
        self.spec = spec = self.spec_class(**self.usual_config | (config.get("text_config") or config) | outer)
        self.has_tied_head = self.writes_text and spec.tie_word_embeddings
        self.weights_lock = WeightsLock()
        self.quantization: str | None = None  # with `quantize`
        self.frequencies = rope_frequencies(spec.rotary_dim, spec.rope_theta, spec.rope_scaling)
        self.amplitude = rope_amplitude(spec.rope_scaling)
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)
        decoder = self.decoder_config()
        self.layers = decoder_stack(decoder)
        self.norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps, decoder.zero_centered_norms)
        if self.writes_text:
            self.lm_head = Linear(spec.hidden_size, spec.vocab_size, bias=False)
        self._tie_head()

    def _tie_head(self) -> None:
        if self.has_tied_head:
            self.lm_head.weight = self.embed_tokens.weight

    def load_weights(self, folder: Path, dtype: torch.dtype | None, quantize: str | None = None) -> Self:
        """Fills a model that is on the meta device, in the checkpoint's own dtype unless one is given."""
        files = self._files_in(folder)
        # The prefix is "model.", "model.language_model." or nothing, by the version of transformers that wrote it.
        embedding = next((key for key in files.shapes if key.endswith("embed_tokens.weight")), None)
        prefix = self.keys.prefix if embedding is None else embedding.removesuffix("embed_tokens.weight")
        stored = StoredWeights(files, replace(self.keys, prefix=prefix))
        if self.has_tied_head and _has_own_head(stored):
            self.has_tied_head = False
            self.lm_head.weight = nn.Parameter(torch.empty_like(self.embed_tokens.weight))
        load_weights(self, stored, dtype, is_unused=self.is_unused, quantize=quantize)
        self.quantization = quantize
        self._tie_head()
        return self

    def require_quantizable(self, quantize: str | None) -> None:
        config = self.decoder_config()
        if quantize is not None and config.fp8:
            raise ValueError("`quantize` is for a checkpoint that is not quantized, and this one is in FP8.")
        if quantize is not None and config.experts:
            raise ValueError("`quantize` does not go with a mixture of experts.")

    @property
    def quantized_matmuls(self) -> bool:
        return self.quantization in DYNAMIC

    def _files_in(self, folder: Path) -> WeightFiles:
        experts = self.decoder_config().experts
        if experts is None:
            return WeightFiles(folder, "model")
        return StackedExpertFiles(folder, "model", experts.count, self.spec.hidden_size)

    def forward(
        self, ids: Tensor, positions: Tensor, attends: Sequence[MixerState], media: MediaRows | None = None
    ) -> Tensor:
        """Packed [tokens] to [tokens, width]. With media, `positions` is [tokens, 3].

        `attends` has an entry for each layer, in which that stores its K/V or updates its recurrent state.
        """
        hidden_states, rope = self.embed(ids, positions)
        run = partial(run_layers, rope=rope, attends=attends, quantized_matmuls=self.quantized_matmuls)
        if media is None:
            return run(self.layers, hidden_states)
        layers = iter(self.layers)
        embeddings, *deeper_levels = media.features
        hidden_states = hidden_states.index_copy(0, media.indices, embeddings)
        for level, layer in zip(deeper_levels, layers, strict=False):
            hidden_states = run([layer], hidden_states).index_add(0, media.indices, level)
        return run(layers, hidden_states)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Rope]:
        self.frequencies = self.frequencies.to(ids.device)
        axes = None if positions.ndim == 1 else send(self.rope_axes(), ids.device)
        return self.embed_tokens(ids), build_rope(positions, self.frequencies, axes, self.amplitude)

    def rope_axes(self) -> Tensor:
        """For a model that sees, the axis whose position each pair of channels reads."""
        raise NotImplementedError

    def embeddings(self, hidden_states: Tensor) -> Tensor:
        """Float32 [tokens, width], of length one."""
        return F.normalize(self.norm(hidden_states).float())

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Float32 [tokens, vocabulary]."""
        if not len(hidden_states):
            return hidden_states.new_empty(0, self.spec.vocab_size, dtype=torch.float32)
        return self.lm_head(self.norm(hidden_states)).float()

    @property
    def device(self) -> torch.device:
        """Where it computes. Under sequential offload that is not where its weights are."""
        offload_hook = getattr(self.norm, "_hf_hook", None)
        return getattr(offload_hook, "execution_device", None) or self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    @property
    def mask_token_id(self) -> int | None:
        """None for a model that was not trained for diffusion."""
        return None

    def decoder_config(self) -> DecoderConfig:
        raise NotImplementedError

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, config: dict[str, Any]) -> str | None:
        """One of "V1" and "V2", or None for no preference, which means V1."""
        return None

    def is_unused(self, published: str) -> bool:
        """Whether a checkpoint's tensor belongs to a part that writing text does not need."""
        is_spare_head = (self.has_tied_head or not self.writes_text) and published.endswith("lm_head.weight")
        return is_spare_head or published.startswith(self.other_parts) or published.endswith("rotary_emb.inv_freq")


def _has_own_head(stored: StoredWeights) -> bool:
    """A fine-tune that trained its head may keep its base's `tie_word_embeddings`. transformers then unties the two."""
    names = ("lm_head.weight", "embed_tokens.weight")
    if not all(stored.keys.published(name) in stored.files.shapes for name in names):
        return False
    head, embedding = stored.read(names).values()
    return not torch.equal(head, embedding.to(head.dtype))
