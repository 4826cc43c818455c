"""The transformer's `config.json`, under its published names. Defaults are Nano's."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from omni_models.cosmos3.variants import require_implemented
from omni_models.layers.config import DecoderConfig


class Cosmos3Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")  # published files carry many keys that no code reads

    num_hidden_layers: PositiveInt = 36
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    vocab_size: PositiveInt = 151936
    hidden_act: Literal["silu", "relu2"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False

    rope_theta: PositiveFloat = 5e6
    rope_axes_dim: tuple[int, int, int] = (24, 20, 20)
    unified_3d_mrope_temporal_modality_margin: int = 15000
    unified_3d_mrope_reset_spatial_ids: bool = True
    enable_fps_modulation: bool = True
    base_fps: PositiveInt | PositiveFloat = 24
    timestep_scale: float = 0.001

    latent_channel: PositiveInt = 48
    latent_patch_size: PositiveInt = 2
    patch_latent_dim: PositiveInt = 192
    sound_gen: bool = False
    sound_dim: PositiveInt | None = None
    sound_latent_fps: PositiveFloat = 25.0
    action_gen: bool = False
    action_dim: PositiveInt | None = None
    num_embodiment_domains: PositiveInt = 32
    quantization_config: dict[str, Any] | None = None
    cosmos3_nano_sim_bimanual: dict[str, Any] | None = None  # Every causal checkpoint has it, Sim-Transfer too.

    @model_validator(mode="before")
    @classmethod
    def _read_published(cls, config: dict[str, Any]) -> dict[str, Any]:
        require_implemented(config)
        quantized = config.get("quantization_config") or {}
        if quantized and (quantized.get("quant_method"), quantized.get("quant_algo")) != ("modelopt", "FP8"):
            kind = " ".join(str(quantized[key]) for key in ("quant_method", "quant_algo") if key in quantized)
            raise ValueError(
                f"it is quantized as {kind or 'an unknown kind'}, and only NVIDIA's FP8 ones are supported"
            )
        axes = config.get("rope_axes_dim") or (config.get("rope_scaling") or {}).get("mrope_section", (24, 20, 20))
        return config | {"rope_axes_dim": axes}

    @model_validator(mode="after")
    def _require_head_widths(self) -> Self:
        if (self.sound_gen and not self.sound_dim) or (self.action_gen and not self.action_dim):
            raise ValueError("`sound_gen` needs `sound_dim`, and `action_gen` needs `action_dim`")
        return self

    @property
    def is_edge(self) -> bool:
        return self.hidden_act == "relu2"

    @property
    def is_causal(self) -> bool:
        return self.cosmos3_nano_sim_bimanual is not None

    def allows_fp8_matmuls(self, step: int, steps: int) -> bool:
        """An FP8 checkpoint may ask for 16-bit activations in its first and last steps."""
        if not self.quantization_config or self.quantization_config.get("weight_only"):
            return False
        policy = (self.quantization_config.get("runtime") or {}).get("diffusion_step_policy") or {}
        first = (policy.get("first_steps") or {}).get("count", 0)
        last = (policy.get("last_steps") or {}).get("count", 0)
        return policy.get("default_mode", "native") == "native" and first <= step < steps - last

    def tower(self, *, text: bool) -> DecoderConfig:
        return DecoderConfig(
            num_layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            eps=self.rms_norm_eps,
            gated=self.hidden_act == "silu",
            attention_bias=self.attention_bias,
            qk_norm=self.qk_norm_for_text or not text,
            fp8=bool(self.quantization_config),
            export_k_norm=text and self.use_und_k_norm_for_gen and not self.qk_norm_for_text,
        )
