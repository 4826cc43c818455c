"""One network, and a small class for each published architecture that says how it differs."""

from dataclasses import replace
from itertools import repeat
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from omni_models.cosmos3 import keys as cosmos3_keys
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.decoder import Attend, DecoderConfig, RMSNorm, Rope, decoder_stack, run_layers
from omni_models.llm.config import TextConfig
from omni_models.memory import is_group_offloaded
from omni_models.projections import Linear

_IN_LAYER = {
    "input_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "norm_rope.q_weight": "self_attn.q_norm.weight",
    "norm_rope.k_weight": "self_attn.k_norm.weight",
    **{name: f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj")},
    **{name: f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}


class CausalLM(nn.Module):
    """Takes the keys of `config.json`. Shapes come from its inner `text_config`, if it has one."""

    prefix: ClassVar[str] = "model."

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config
        outer = {name: config[name] for name in ("tie_word_embeddings", "quantization_config") if name in config}
        self.spec = spec = TextConfig(**(config.get("text_config") or config) | outer)
        self.frequencies = spec.rope_frequencies()  # no buffer, which `.to(dtype)` would round
        self.embed_tokens = nn.Embedding(spec.vocab_size, spec.hidden_size)
        self.layers = decoder_stack(self.decoder_config())
        self.norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.lm_head = Linear(spec.hidden_size, spec.vocab_size, bias=False)
        if spec.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Packed [tokens] to [tokens, width]. `attend` stores the K/V."""
        hidden_states, rope = self.embed(ids, positions)
        return run_layers(self.layers, hidden_states, rope, repeat(attend))

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Rope]:
        self.frequencies = self.frequencies.to(ids.device)
        angles = positions[:, None] * self.frequencies
        return self.embed_tokens(ids), Rope(angles.cos(), angles.sin())

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Float32 [tokens, vocabulary]."""
        if not len(hidden_states):
            return hidden_states.new_empty(0, self.spec.vocab_size, dtype=torch.float32)
        return self.lm_head(self.norm(hidden_states)).float()

    @property
    def device(self) -> torch.device:
        return getattr(getattr(self.norm, "_hf_hook", None), "execution_device", None) or self.norm.weight.device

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

    @classmethod
    def published_key(cls, key: str) -> str:
        if not key.startswith("layers."):
            return key if key.startswith("lm_head") else cls.prefix + key
        _, index, rest = key.split(".", 2)
        ours = next(name for name in _IN_LAYER if rest.startswith(name))
        return f"{cls.prefix}layers.{index}.{_IN_LAYER[ours]}{rest.removeprefix(ours)}"

    @classmethod
    def is_unused(cls, published: str) -> bool:
        """Whether a checkpoint's tensor belongs to a part that writing text does not need."""
        return published.endswith("rotary_emb.inv_freq")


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

    prefix = "model.language_model."

    @classmethod
    def is_unused(cls, published: str) -> bool:
        return published.startswith("model.visual.")


class Cosmos3Reasoner(Qwen3VLForConditionalGeneration):
    """Cosmos3's text tower. Takes the keys of `transformer/config.json`."""

    def __init__(self, **config: Any) -> None:
        longest = config.get("max_position_embeddings", 131072)
        self._tower = (spec := Cosmos3Config(**config)).tower(text=True)
        super().__init__(**spec.model_dump(exclude={"quantization_config"}), max_position_embeddings=longest)

    def decoder_config(self) -> DecoderConfig:
        return replace(self._tower, export_k_norm=False)

    @classmethod
    def sharing(cls, transformer: Cosmos3VFMTransformer) -> Self:
        if is_group_offloaded(transformer):
            raise ValueError("The reasoner does not go with group offload. It does with `low_memory` or model offload.")
        with torch.device("meta"):
            model = cls(**transformer.spec.model_dump())
        names = ("embed_tokens", "text_layers", "norm", "lm_head")
        model.embed_tokens, model.layers, model.norm, model.lm_head = map(transformer.resident, names)  # type: ignore[assignment]
        return model

    @classmethod
    def published_key(cls, key: str) -> str:
        return cosmos3_keys.published_key(f"text_{key}" if key.startswith("layers.") else key)

    @classmethod
    def is_unused(cls, published: str) -> bool:
        generator = any(mark in published for mark in ("_gen", "add_", "_added_", "_quantizer."))
        return generator or not published.startswith(("layers.", "embed_tokens.", "norm.", "lm_head."))


ARCHITECTURES: dict[str, type[CausalLM]] = {
    "LlamaForCausalLM": LlamaForCausalLM,
    "Qwen2ForCausalLM": Qwen2ForCausalLM,
    "Qwen3ForCausalLM": Qwen3ForCausalLM,
    "Qwen3VLForConditionalGeneration": Qwen3VLForConditionalGeneration,
    "Fast_dLLM_QwenForCausalLM": FastDLLMForCausalLM,
}
