"""A language model's `config.json`, or the text part of one, under transformers' names."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from omni_models.layers.config import DecoderConfig

_ROPE_KEYS = {
    "default": (),
    "mrope": (),  # For text its three axes have the same position, so it equals the default.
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
    qk_norm_for_text: bool = True  # only in Cosmos3 configs
    bd_size: PositiveInt | None = None  # only in Fast-dLLM configs: the attention block size used in training
    mask_token_id: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_published(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = {name: value for name, value in config.items() if value is not None}
        if config.get("quantization_config"):
            raise ValueError("quantized checkpoints are not supported")
        other_layer_types = set(config.get("layer_types", ())) - {"full_attention"}
        if config.get("use_sliding_window") or other_layer_types:
            raise ValueError("only full attention is supported, not sliding windows or recurrent layers")

        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        rotary_factor = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        if kind not in _ROPE_KEYS or rotary_factor != 1:
            raise ValueError(f"the RoPE scaling {kind!r} is not supported, only {', '.join(_ROPE_KEYS)} on whole heads")
        if missing := set(_ROPE_KEYS[kind]) - rope.keys():
            raise ValueError(f"the RoPE scaling {kind!r} needs `{min(missing)}`")

        heads = config.get("num_attention_heads") or 1
        config.setdefault("num_key_value_heads", heads)
        config.setdefault("head_dim", config.get("hidden_size", 0) // heads)
        if "rope_theta" in rope:
            config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = rope | {"rope_type": kind}
        return config

    def decoder(self, **traits: bool) -> DecoderConfig:
        """`traits` are the fields in which architectures differ."""
        return DecoderConfig(
            num_layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            eps=self.rms_norm_eps,
            gated=self.hidden_act == "silu",
            **traits,
        )
