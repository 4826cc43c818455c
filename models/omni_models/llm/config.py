"""A language model's `config.json`, or the text part of one, under transformers' names."""

import math
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from omni_models.decoder import DecoderConfig

_ROPE_KEYS = {
    "default": (),
    "mrope": (),  # its three axes agree on text
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class TextConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt = 32768
    hidden_act: Literal["silu", "relu2"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] = {}
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    qk_norm_for_text: bool = True  # Cosmos3's
    bd_size: PositiveInt | None = None  # Fast-dLLM's: the attention block that it was trained with
    mask_token_id: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_published(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = {name: value for name, value in config.items() if value is not None}
        if config.get("quantization_config"):
            raise ValueError("quantized checkpoints are not supported")
        if config.get("use_sliding_window") or set(config.get("layer_types", ())) - {"full_attention"}:
            raise ValueError("only full attention is supported, not sliding windows or recurrent layers")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind not in _ROPE_KEYS or rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise ValueError(f"the RoPE scaling {kind!r} is not supported, only {', '.join(_ROPE_KEYS)} on whole heads")
        if missing := set(_ROPE_KEYS[kind]) - rope.keys():
            raise ValueError(f"the RoPE scaling {kind!r} needs `{min(missing)}`")
        heads = config.get("num_attention_heads") or 1
        usual = {"num_key_value_heads": heads, "head_dim": config.get("hidden_size", 0) // heads}
        theta = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
        return usual | config | theta | {"rope_scaling": rope | {"rope_type": kind}}

    def decoder(self, **traits: bool) -> DecoderConfig:
        widths = (self.hidden_size, self.intermediate_size, self.num_attention_heads, self.num_key_value_heads)
        gated = self.hidden_act == "silu"
        return DecoderConfig(self.num_hidden_layers, *widths, self.head_dim, self.rms_norm_eps, gated, **traits)

    def rope_frequencies(self) -> Tensor:
        """Float32 [head_dim / 2], on the host."""
        scaling = self.rope_scaling
        frequencies = 1 / self.rope_theta ** (torch.arange(0, self.head_dim, 2, device="cpu").float() / self.head_dim)
        if scaling["rope_type"] == "linear":
            return frequencies / scaling["factor"]
        if scaling["rope_type"] == "llama3":  # slow pairs are stretched, fast ones kept, and those between blended
            turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            return torch.lerp(frequencies / scaling["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1))
        return frequencies
