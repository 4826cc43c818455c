"""The shape of a stack of decoder layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float
    gated: bool = True  # The MLP uses gated SiLU, or else relu².
    attention_bias: bool = False
    output_bias: bool = True  # With `attention_bias`, the output projection has one too. Qwen2's does not.
    qk_norm: bool = True
    fp8: bool = False
    export_k_norm: bool = False  # On Edge, the keys that media tokens see have a norm that the text's own keys lack.
