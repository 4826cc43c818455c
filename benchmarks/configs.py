"""The shapes of the published checkpoints, from third parties' records of them, and the benchmarks' `quarter`."""

from typing import Any

_ACTION = {"action_gen": True, "action_dim": 64}
NANO: dict[str, Any] = {"sound_gen": True, "sound_dim": 64} | _ACTION  # the rest is both classes' defaults
SUPER = NANO | {"num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64}
EDGE = _ACTION | {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "vocab_size": 131072,
    "hidden_act": "relu2",
    "qk_norm_for_text": False,
    "use_und_k_norm_for_gen": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e8,
}
QUARTER: dict[str, Any] = NANO | {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}

VAE: dict[str, Any] = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,  # the statistics do not change the work
    "latents_std": [1.0] * 48,
}
SMALL_VAE = VAE | {"base_dim": 8, "decoder_base_dim": 8}

SCHEDULER = {
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "use_karras_sigmas": True,
    "sigma_max": 200.0,
    "sigma_min": 0.147,
}
DISTILLED_SIGMAS = [1.0, 0.9375, 0.8333333333333334, 0.625]

# What the reasoner's vision needs of the root config.json.
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh", "patch_size": 16}
NANO_VISION: dict[str, Any] = {
    "model_type": "cosmos3_omni",
    "vision_config": _TOWER
    | {"model_type": "qwen3_vl", "depth": 27, "num_heads": 16, "out_hidden_size": 4096}
    | {"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24], "temporal_patch_size": 2},
}
EDGE_VISION: dict[str, Any] = {
    "model_type": "cosmos3_edge",
    "vision_config": _TOWER
    | {"model_type": "cosmos3_edge_vision", "num_hidden_layers": 27, "num_attention_heads": 16, "num_patches": 256},
    "text_config": {"hidden_size": 2048},
    "projector_hidden_size": 11520,
}
