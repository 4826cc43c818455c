"""The one map from our parameter names to the published ones, which interleave both towers in `layers`."""

_IN_LAYER = {  # ours: (text tower, generation tower)
    "input_norm": ("input_layernorm", "input_layernorm_moe_gen"),
    "q_proj": ("self_attn.to_q", "self_attn.add_q_proj"),
    "k_proj": ("self_attn.to_k", "self_attn.add_k_proj"),
    "v_proj": ("self_attn.to_v", "self_attn.add_v_proj"),
    "o_proj": ("self_attn.to_out", "self_attn.to_add_out"),
    "norm_rope.q_weight": ("self_attn.norm_q.weight", "self_attn.norm_added_q.weight"),
    "norm_rope.k_weight": ("self_attn.norm_k.weight", "self_attn.norm_added_k.weight"),
    "export_norm_rope.k_weight": ("self_attn.k_norm_und_for_gen.weight",),
    "mlp_norm": ("post_attention_layernorm", "post_attention_layernorm_moe_gen"),
    **{name: (f"mlp.{name}", f"mlp_moe_gen.{name}") for name in ("gate_proj", "up_proj", "down_proj")},
}
_TOWERS = ("text_layers", "gen_layers")


def published_key(key: str) -> str:
    tower, _, rest = key.partition(".")
    if tower not in _TOWERS:
        return key
    index, _, rest = rest.partition(".")
    ours = next(name for name in _IN_LAYER if rest.startswith(name))
    return f"layers.{index}.{_IN_LAYER[ours][_TOWERS.index(tower)]}{rest.removeprefix(ours)}"
