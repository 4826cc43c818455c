"""A language model's `config.json`, or the text part of one, under transformers' names."""

from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from omni_models.layers.config import DecoderConfig, DeltaNetConfig, ExpertsConfig

_ROPE_KEYS = {
    "default": (),
    "mrope": (),  # For text its three axes have the same position, so it equals the default.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_USUAL_POSITIONS = 32768


class TextConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt = _USUAL_POSITIONS
    hidden_act: Literal["silu", "relu2"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    rope_scaling: dict[str, Any] = {}
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    is_causal: Literal[True] = True
    eos_token_id: int | list[int] | None = None
    qk_norm_for_text: bool = True  # only in Cosmos3 configs
    bd_size: PositiveInt | None = None  # only in Fast-dLLM configs: the attention block size used in training
    mask_token_id: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_published(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = {name: value for name, value in config.items() if value is not None}
        if config.get("quantization_config"):
            raise ValueError("quantized checkpoints are not supported")
        if "transformers_weights" in config:
            raise ValueError("`transformers_weights` is not supported, so name the weights model.safetensors")
        other_layer_types = set(config.get("layer_types", ())) - set(cls.known_layer_types)
        has_window = config.get(
            "use_sliding_window", config.get("model_type") == "llama" and "sliding_window" in config
        )
        if has_window or other_layer_types:
            known = " and ".join(cls.known_layer_types)
            raise ValueError(f"this architecture has only {known} layers, without sliding windows")

        heads = config.get("num_attention_heads") or 1
        config.setdefault("num_key_value_heads", heads)
        config.setdefault("head_dim", config.get("hidden_size", 0) // heads)
        rope = config["rope_scaling"] = _rope_of(config)
        config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope["rope_type"] == "yarn":  # Qwen's instructions add the scaling and leave the positions as they were.
            extended = int(rope["factor"] * rope["original_max_position_embeddings"])
            config["max_position_embeddings"] = max(config.get("max_position_embeddings", 0), extended)
        return config

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        if self.partial_rotary_factor != 1:
            raise ValueError("`partial_rotary_factor` is not supported, only RoPE on whole heads")
        return self

    @property
    def rotary_dim(self) -> int:
        """How many of a head's values RoPE turns."""
        return int(self.head_dim * self.partial_rotary_factor)

    def decoder(self, **traits: Any) -> DecoderConfig:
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


class HybridConfig(TextConfig):
    """Of Qwen3-Next and Qwen3.5, in which most layers are gated DeltaNet. The defaults are transformers'."""

    known_layer_types = ("full_attention", "linear_attention")

    hidden_act: Literal["silu"] = "silu"
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: PositiveInt = 4  # without `layer_types`
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=2)
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "silu"  # of the DeltaNet

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        if self.rotary_dim == 0 or self.rotary_dim % 2:
            raise ValueError(f"`partial_rotary_factor` leaves RoPE {self.rotary_dim} values, which are not pairs")
        return self

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"`layer_types` should have an entry for each of the {self.num_hidden_layers} layers")
        if len(self.recurrent_layers) == self.num_hidden_layers:
            raise ValueError("at least one layer must have full attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_value_heads` should be a multiple of `linear_num_key_heads`")
        return self

    @property
    def recurrent_layers(self) -> frozenset[int]:
        if self.layer_types is None:
            return frozenset(at for at in range(self.num_hidden_layers) if (at + 1) % self.full_attention_interval)
        return frozenset(at for at, kind in enumerate(self.layer_types) if kind == "linear_attention")

    def decoder(self, **traits: Any) -> DecoderConfig:
        sizes = DeltaNetConfig(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_taps=self.linear_conv_kernel_dim,
            layers=self.recurrent_layers,
        )
        delta_net = sizes if sizes.layers else None
        return super().decoder(**traits, delta_net=delta_net, output_gate=True, zero_centered_norms=True)


def _rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`. A `rope_scaling` beside it was added by hand, and wins."""
    rope: dict[str, Any] = {"rope_type": "default"}
    for name in ("rope_parameters", "rope_scaling"):
        stated = {key: value for key, value in config.get(name, {}).items() if value is not None}
        rope |= stated | {"rope_type": stated.get("rope_type") or stated.get("type") or rope["rope_type"]}
    kind = rope["rope_type"]
    if kind not in _ROPE_KEYS:
        raise ValueError(f"the RoPE scaling {kind!r} is not supported, only {', '.join(_ROPE_KEYS)}")

    positions = config.get("max_position_embeddings", _USUAL_POSITIONS)
    key = "original_max_position_embeddings"
    rope[key] = config.get(key) or rope.get(key) or positions
    if kind == "yarn":
        rope.setdefault("factor", positions / rope[key])
    for key in _ROPE_KEYS[kind]:
        if not isinstance(rope.get(key), int | float) or rope[key] <= 0:
            raise ValueError(f"the RoPE scaling {kind!r} needs a `{key}` above 0")
    return rope


class ExpertFields(BaseModel):
    """The keys that a mixture of experts adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    num_hidden_layers: PositiveInt
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"`num_experts_per_tok` is more than the {self.num_experts} experts")
        return self

    def experts(self) -> ExpertsConfig:
        step = self.decoder_sparse_step
        return ExpertsConfig(
            count=self.num_experts,
            per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalizes_shares=self.norm_topk_prob,
            shared_width=self.shared_expert_intermediate_size,
            layers=frozenset(range(step - 1, self.num_hidden_layers, step)) - set(self.mlp_only_layers or ()),
        )
