"""One network, and a small class for each published architecture that says how it differs."""

from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from omni_models.layers.attend import Attend
from omni_models.layers.config import DecoderConfig
from omni_models.layers.decoder import decoder_stack, run_layers
from omni_models.layers.linear import Linear
from omni_models.layers.norms import RMSNorm
from omni_models.layers.rope import Rope, build_rope, rope_frequencies
from omni_models.llm.config import TextConfig
from omni_models.loading.files import WeightFiles
from omni_models.loading.keys import COSMOS3_REASONER_KEYS, LANGUAGE_MODEL_KEYS, VISION_LANGUAGE_MODEL_KEYS, KeyMap
from omni_models.loading.weights import StoredWeights, load_weights
from omni_models.runtime.memory import is_group_offloaded
from omni_models.runtime.weights_lock import WeightsLock


class CausalLM(nn.Module):
    """Takes the keys of `config.json`. Shapes come from its inner `text_config`, if it has one."""

    keys: ClassVar[KeyMap] = LANGUAGE_MODEL_KEYS

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config
        outer = {name: config[name] for name in ("tie_word_embeddings", "quantization_config") if name in config}
        self.spec = spec = TextConfig(**(config.get("text_config") or config) | outer)
        self.weights_lock = WeightsLock()
        self.frequencies = rope_frequencies(spec.head_dim, spec.rope_theta, spec.rope_scaling)
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = decoder_stack(self.decoder_config())
        self.norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.hidden_size, spec.vocab_size, bias=False)
        self._tie_head()

    def _tie_head(self) -> None:
        if self.spec.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def load_weights(self, folder: Path, dtype: torch.dtype | None) -> Self:
        """Fills a model that is on the meta device, in the checkpoint's own dtype unless one is given."""
        load_weights(self, StoredWeights(self._files_in(folder), self.keys), dtype, is_unused=self.is_unused)
        self._tie_head()
        return self

    def _files_in(self, folder: Path) -> WeightFiles:
        return WeightFiles(folder, "model")

    def forward(self, ids: Tensor, positions: Tensor, attends: list[Attend]) -> Tensor:
        """Packed [tokens] to [tokens, width]. Each layer's `Attend` stores its K/V."""
        hidden_states, rope = self.embed(ids, positions)
        return run_layers(self.layers, hidden_states, rope, attends)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Rope]:
        self.frequencies = self.frequencies.to(ids.device)
        return self.embed_tokens(ids), build_rope(positions, self.frequencies)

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
        is_tied_head = self.spec.tie_word_embeddings and "lm_head" in published
        return is_tied_head or published.endswith("rotary_emb.inv_freq")


class LlamaForCausalLM(CausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=self.spec.attention_bias, qk_norm=False)

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, config: dict[str, Any]) -> str | None:
        return "V2"


class Qwen2ForCausalLM(CausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=True, output_bias=False, qk_norm=False)

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, config: dict[str, Any]) -> str | None:
        return "V2"


class FastDLLMForCausalLM(Qwen2ForCausalLM):
    """Qwen2.5, trained on to fill in masked blocks."""

    @property
    def mask_token_id(self) -> int:
        return 151665 if self.spec.mask_token_id is None else self.spec.mask_token_id  # its configs leave it out


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=self.spec.attention_bias, qk_norm=self.spec.qk_norm_for_text)


class Qwen3VLForConditionalGeneration(Qwen3ForCausalLM):
    """Its text decoder alone."""

    keys = VISION_LANGUAGE_MODEL_KEYS

    def is_unused(self, published: str) -> bool:
        return published.startswith("model.visual.") or super().is_unused(published)


class Cosmos3Reasoner(Qwen3VLForConditionalGeneration):
    """Cosmos3's text tower as a language model. It takes the fields of a `Cosmos3Config`."""

    keys = COSMOS3_REASONER_KEYS

    def __init__(
        self, *, quantization_config: dict[str, Any] | None, max_position_embeddings: int = 131072, **config: Any
    ) -> None:
        self._is_fp8 = bool(quantization_config)
        super().__init__(**config, max_position_embeddings=max_position_embeddings)

    def decoder_config(self) -> DecoderConfig:
        spec = self.spec
        return spec.decoder(attention_bias=spec.attention_bias, qk_norm=spec.qk_norm_for_text, fp8=self._is_fp8)

    @classmethod
    def sharing(cls, transformer: Any) -> Self:
        """The reasoner of a loaded `Cosmos3VFMTransformer`, on the same weights and under the same lock."""
        if is_group_offloaded(transformer):
            raise ValueError("The reasoner does not go with group offload. It does with `low_memory` or model offload.")
        with torch.device("meta"):
            model = cls(**transformer.spec.model_dump())
        model.weights_lock = transformer.weights_lock
        model.embed_tokens = transformer.resident("embed_tokens")
        model.layers = transformer.resident("text_layers")
        model.norm = transformer.resident("norm")
        model.lm_head = transformer.resident("lm_head")
        return model

    def _files_in(self, folder: Path) -> WeightFiles:
        return WeightFiles(folder / "transformer", strip="model.")

    def is_unused(self, published: str) -> bool:
        is_in_text_tower = published.startswith(("layers.", "embed_tokens.", "norm.", "lm_head."))
        is_generators = any(mark in published for mark in ("_gen", "add_", "_added_"))
        return not is_in_text_tower or is_generators or "_quantizer." in published


ARCHITECTURES: dict[str, type[CausalLM]] = {
    "LlamaForCausalLM": LlamaForCausalLM,
    "Qwen2ForCausalLM": Qwen2ForCausalLM,
    "Qwen3ForCausalLM": Qwen3ForCausalLM,
    "Qwen3VLForConditionalGeneration": Qwen3VLForConditionalGeneration,
    "Fast_dLLM_QwenForCausalLM": FastDLLMForCausalLM,
}
