"""A small class for each published architecture, which says how it differs from the others."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from omni_models.layers.config import DecoderConfig, ExpertsConfig
from omni_models.layers.linear import Linear
from omni_models.layers.rope import consecutive_axes, interleaved_axes
from omni_models.llm.causal import CausalLM
from omni_models.llm.config import ExpertFields, HybridConfig
from omni_models.loading.convrot import transformer_files
from omni_models.loading.files import WeightFiles
from omni_models.loading.keys import COSMOS3_REASONER_KEYS
from omni_models.loading.qwen3_next import Qwen3NextFiles
from omni_models.runtime.memory import is_group_offloaded

_VISION_TOWER = ("visual.", "model.visual.")


def _normalized_experts(config: dict[str, Any]) -> ExpertsConfig:
    """Qwen3-VL and Qwen3.5 always normalize the chosen experts' shares, whatever their config says."""
    text_config = config.get("text_config") or config
    return ExpertFields.model_validate(text_config | {"norm_topk_prob": True}).experts()


class LlamaForCausalLM(CausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=self.spec.attention_bias, qk_norm=False)

    @classmethod
    def get_preferred_kv_cache_manager_version(cls, config: dict[str, Any]) -> str | None:
        return "V2"


class Qwen2ForCausalLM(LlamaForCausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=True, output_bias=False, qk_norm=False)


class FastDLLMForCausalLM(Qwen2ForCausalLM):
    """Qwen2.5, trained on to fill in masked blocks."""

    @property
    def mask_token_id(self) -> int:
        return 151665 if self.spec.mask_token_id is None else self.spec.mask_token_id  # its configs leave it out


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    def decoder_config(self) -> DecoderConfig:
        return self.spec.decoder(attention_bias=self.spec.attention_bias, qk_norm=self.spec.qk_norm_for_text)


class Qwen2MoeForCausalLM(Qwen2ForCausalLM):
    def decoder_config(self) -> DecoderConfig:
        experts = ExpertFields(**self.config).experts()
        return replace(super().decoder_config(), attention_bias=self.config.get("qkv_bias", True), experts=experts)


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    def decoder_config(self) -> DecoderConfig:
        return replace(super().decoder_config(), experts=ExpertFields(**self.config).experts())


class Qwen2ForRewardModel(Qwen2ForCausalLM):
    """Scores a whole chat, at its last token."""

    writes_text = False
    scored_tokens = "last"
    outputs = 1

    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        width = self.spec.hidden_size
        self.score = nn.Sequential(Linear(width, width), nn.ReLU(), Linear(width, self.outputs))

    def scores(self, hidden_states: Tensor) -> Tensor:
        """Float32 [tokens, 1]."""
        return self.score(self.norm(hidden_states)).float()


class Qwen2ForProcessRewardModel(Qwen2ForRewardModel):
    """Gives the probability that each step of an answer is right."""

    scored_tokens = "steps"
    outputs = 2

    def scores(self, hidden_states: Tensor) -> Tensor:
        return super().scores(hidden_states).softmax(1)[:, 1:]


class Qwen3ForTextEmbedding(Qwen3ForCausalLM):
    writes_text = False


class Qwen2VLForConditionalGeneration(Qwen2ForCausalLM):
    """The decoder of Qwen2-VL and of Qwen2.5-VL. The vision tower is a network of its own."""

    other_parts = _VISION_TOWER
    usual_config: ClassVar[dict[str, Any]] = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    def rope_axes(self) -> Tensor:
        return consecutive_axes(self.spec.rope_scaling.get("mrope_section", (16, 24, 24)))


class Qwen3VLForConditionalGeneration(Qwen3ForCausalLM):
    other_parts = _VISION_TOWER
    usual_config: ClassVar[dict[str, Any]] = {"rope_theta": 5e5, "max_position_embeddings": 128_000}

    def rope_axes(self) -> Tensor:
        return interleaved_axes(self.spec.head_dim // 2, self.spec.rope_scaling.get("mrope_section", (24, 20, 20)))


class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    def decoder_config(self) -> DecoderConfig:
        return replace(super().decoder_config(), experts=_normalized_experts(self.config))


class Qwen3_5ForCausalLM(Qwen3ForCausalLM):
    """The decoder of Qwen3.5 and Qwen3.6, with or without their vision tower."""

    spec_class = HybridConfig
    other_parts = (*_VISION_TOWER, "mtp.")  # The last is a draft layer, for speculative decoding.
    usual_config: ClassVar[dict[str, Any]] = {"head_dim": 256, "num_key_value_heads": 4}

    def rope_axes(self) -> Tensor:
        return interleaved_axes(self.spec.rotary_dim // 2, self.spec.rope_scaling.get("mrope_section", (11, 11, 10)))


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    # Its configs have no `intermediate_size`, since no layer is dense.
    usual_config: ClassVar[dict[str, Any]] = {"head_dim": 256, "num_key_value_heads": 2, "intermediate_size": 1}

    def decoder_config(self) -> DecoderConfig:
        return replace(super().decoder_config(), experts=_normalized_experts(self.config))


class Qwen3NextForCausalLM(Qwen3_5ForCausalLM):
    usual_config: ClassVar[dict[str, Any]] = {"head_dim": 256, "num_key_value_heads": 2}

    def decoder_config(self) -> DecoderConfig:
        fields = ExpertFields.model_validate({"norm_topk_prob": True} | self.config)
        return replace(super().decoder_config(), experts=fields.experts())

    def _files_in(self, folder: Path) -> WeightFiles:
        config = self.decoder_config()
        if config.experts is None or config.delta_net is None:
            return super()._files_in(folder)
        return Qwen3NextFiles(folder, "model", config.experts.count, config.hidden_size, config.delta_net)


class Cosmos3Reasoner(Qwen3VLForConditionalGeneration):
    """Cosmos3's text tower as a language model. It takes the fields of a `Cosmos3Config`."""

    keys = COSMOS3_REASONER_KEYS
    _sharing: ClassVar[WeakSet["Cosmos3Reasoner"]] = WeakSet()

    def __init__(
        self, *, quantization_config: dict[str, Any] | None, max_position_embeddings: int = 131072, **config: Any
    ) -> None:
        self._is_fp8 = bool(quantization_config)
        rope = {"mrope_section": config["rope_axes_dim"]}
        super().__init__(**config, max_position_embeddings=max_position_embeddings, rope_scaling=rope)

    def decoder_config(self) -> DecoderConfig:
        return replace(super().decoder_config(), fp8=self._is_fp8)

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
        cls._sharing.add(model)
        return model

    @classmethod
    def is_sharing(cls, transformer: Any) -> bool:
        """Whether a reasoner that is alive has this transformer's own text tower."""
        return any(model.layers is transformer.text_layers for model in cls._sharing)

    def _files_in(self, folder: Path) -> WeightFiles:
        return transformer_files(folder / "transformer")

    def is_unused(self, published: str) -> bool:
        is_in_text_tower = published.startswith(("layers.", "embed_tokens.", "norm.", "lm_head."))
        is_generators = any(mark in published for mark in ("_gen", "add_", "_added_"))
        return not is_in_text_tower or is_generators or "_quantizer." in published


ARCHITECTURES: dict[str, type[CausalLM]] = {
    "LlamaForCausalLM": LlamaForCausalLM,
    "Qwen2ForCausalLM": Qwen2ForCausalLM,
    "Qwen3ForCausalLM": Qwen3ForCausalLM,
    "Qwen2MoeForCausalLM": Qwen2MoeForCausalLM,
    "Qwen3MoeForCausalLM": Qwen3MoeForCausalLM,
    "Qwen2VLForConditionalGeneration": Qwen2VLForConditionalGeneration,
    "Qwen2_5_VLForConditionalGeneration": Qwen2VLForConditionalGeneration,
    "Qwen3VLForConditionalGeneration": Qwen3VLForConditionalGeneration,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VLMoeForConditionalGeneration,
    "Qwen3NextForCausalLM": Qwen3NextForCausalLM,
    "Qwen3_5ForCausalLM": Qwen3_5ForCausalLM,
    "Qwen3_5ForConditionalGeneration": Qwen3_5ForCausalLM,
    "Qwen3_5MoeForCausalLM": Qwen3_5MoeForCausalLM,
    "Qwen3_5MoeForConditionalGeneration": Qwen3_5MoeForCausalLM,
    "Qwen2ForRewardModel": Qwen2ForRewardModel,
    "Qwen2ForProcessRewardModel": Qwen2ForProcessRewardModel,
    "Qwen3ForTextEmbedding": Qwen3ForTextEmbedding,
    "Qwen3Model": Qwen3ForTextEmbedding,
    "Fast_dLLM_QwenForCausalLM": FastDLLMForCausalLM,
}
