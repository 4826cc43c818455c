"""The shape of a stack of decoder layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    per_token: int
    width: int  # inside one expert
    normalizes_shares: bool  # The chosen experts' probabilities are scaled to a sum of one.
    shared_width: int = 0  # of the expert that every token goes through, if there is one
    layers: frozenset[int]  # The others have the dense MLP.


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
    experts: ExpertsConfig | None = None
    fp8: bool = False
    export_k_norm: bool = False  # On Edge, the keys that media tokens see have a norm that the text's own keys lack.
