"""The published names of our parameters, for each layout of checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class KeyMap:
    # For each of our stacks, the parts of a layer that have another published name. Every stack is `layers` there.
    stacks: Mapping[str, Mapping[str, str]]
    prefix: str = ""  # of every published name but the heads'

    def published(self, key: str) -> str:
        stack, _, rest = key.partition(".")
        if stack in ("lm_head", "score"):
            return key
        if stack not in self.stacks:
            return self.prefix + key
        index, _, name = rest.partition(".")
        for ours, theirs in self.stacks[stack].items():
            if name.startswith(ours):
                name = theirs + name.removeprefix(ours)
                break
        return f"{self.prefix}layers.{index}.{name}"


_TRANSFORMERS_LAYER = {
    "input_norm": "input_layernorm",
    "self_attn.norm_rope.q_weight": "self_attn.q_norm.weight",
    "self_attn.norm_rope.k_weight": "self_attn.k_norm.weight",
    "mlp_norm": "post_attention_layernorm",
}
_COSMOS3_TEXT_LAYER = {
    "input_norm": "input_layernorm",
    "self_attn.q_proj": "self_attn.to_q",
    "self_attn.k_proj": "self_attn.to_k",
    "self_attn.v_proj": "self_attn.to_v",
    "self_attn.o_proj": "self_attn.to_out",
    "self_attn.norm_rope.q_weight": "self_attn.norm_q.weight",
    "self_attn.norm_rope.k_weight": "self_attn.norm_k.weight",
    "self_attn.export_norm_rope.k_weight": "self_attn.k_norm_und_for_gen.weight",
    "mlp_norm": "post_attention_layernorm",
}
_COSMOS3_GENERATION_LAYER = {
    "input_norm": "input_layernorm_moe_gen",
    "self_attn.q_proj": "self_attn.add_q_proj",
    "self_attn.k_proj": "self_attn.add_k_proj",
    "self_attn.v_proj": "self_attn.add_v_proj",
    "self_attn.o_proj": "self_attn.to_add_out",
    "self_attn.norm_rope.q_weight": "self_attn.norm_added_q.weight",
    "self_attn.norm_rope.k_weight": "self_attn.norm_added_k.weight",
    "mlp_norm": "post_attention_layernorm_moe_gen",
    "mlp.": "mlp_moe_gen.",
}

LANGUAGE_MODEL_KEYS = KeyMap({"layers": _TRANSFORMERS_LAYER}, "model.")
COSMOS3_KEYS = KeyMap({"text_layers": _COSMOS3_TEXT_LAYER, "gen_layers": _COSMOS3_GENERATION_LAYER})
COSMOS3_REASONER_KEYS = KeyMap({"layers": _COSMOS3_TEXT_LAYER})
