"""Refuses by name the Cosmos3 checkpoints whose architecture we do not implement. Some would load, and run wrongly."""

from collections.abc import Mapping
from typing import Any

WORLD_KEY = "cosmos3_nano_sim_bimanual"  # the block in the config of a causal checkpoint
CAUSAL_MARKS = {"joint_attn_implementation": "three_way", "video_temporal_causal": True}
WORLD_CLASSES = ("Cosmos3NanoSimBimanualPipeline", "Cosmos3NanoSimTransferPipeline")

# The marks are those that vLLM-Omni reads. Sim-Auto has Transfer-Auto's too, so it comes first.
_VARIANT_OF_KEY = {
    "cosmos3_nano_sim_auto": "Sim-Auto",
    "multiview": "Transfer-Auto",
}
_VARIANT_OF_CLASS = {
    "Cosmos3NanoSimAutoPipeline": "Sim-Auto",
    "Cosmos3MultiviewPipeline": "Transfer-Auto",
}
_PIPELINE_CLASSES = {
    f"Cosmos3{kind}Pipeline"
    for kind in ("Omni", "OmniDiffusers", "OmniModular", "DistilledModular", "Image", "Video", "Action", "Transfer")
}
# The keys that state a choice of architecture, each with the values that we implement. Any of them may be absent.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "_class_name": ("Cosmos3OmniTransformer", "Cosmos3VFMTransformer"),
    "backbone_type": ("cosmos3_edge_nemotron_dense",),
    "joint_attn_implementation": ("two_way",),
    "video_temporal_causal": (False,),
    "position_embedding_type": ("unified_3d_mrope",),
    "qk_norm_for_diffusion": (True,),
    "temporal_compression_factor_sound": (1,),
    "use_moe": (True,),  # the two towers, not experts
    "num_experts": (0,),
    "use_sliding_window": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "mrope"),
    "mrope_interleaved": (True,),
}
_OTHER_ATTENTION = "Its attention spans several cameras, which omni-pipelines does not implement"


def require_implemented(config: Mapping[str, Any]) -> None:
    """`config` is the transformer's."""
    variants = [variant for key, variant in _VARIANT_OF_KEY.items() if config.get(key) not in (None, False)]
    if config.get("backbone_type") == "cosmos3_multiview":
        variants.append("Transfer-Auto")
    if variants:
        raise ValueError(f"it is a Cosmos3 {variants[0]} checkpoint. {_OTHER_ATTENTION}")
    is_causal = config.get(WORLD_KEY) is not None
    if config.get("cosmos_dreams") is not None and not is_causal:
        raise ValueError("it is an early export of Sim-Bimanual or Sim-Transfer (cosmos_dreams). Get the current one")
    implemented = _IMPLEMENTED | {key: (value,) for key, value in CAUSAL_MARKS.items() if is_causal}
    stated = {**config, **(config.get("rope_scaling") or {})}
    for key, values in implemented.items():
        if stated.get(key) not in (None, *values):
            raise ValueError(f"`{key}` is {stated[key]!r}, and omni-pipelines implements only {values[0]!r}")


def fault_of_pipeline_class(name: str) -> str | None:
    """Why a `model_index.json` that names this class cannot be run, if it cannot."""
    if name in _VARIANT_OF_CLASS:
        return f"holds a Cosmos3 {_VARIANT_OF_CLASS[name]} checkpoint ({name}). {_OTHER_ATTENTION}."
    if not name.startswith("Cosmos3"):
        return f"holds a {name}, not a Cosmos3 pipeline."
    if name not in (*_PIPELINE_CLASSES, *WORLD_CLASSES):
        return f"holds a {name}, which is not a kind of Cosmos3 that this version of omni-pipelines knows."
    return None
