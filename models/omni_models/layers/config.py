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
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    layers: frozenset[int]  # The others have attention.

    @property
    def channels(self) -> int:
        """Of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def conv_shape(self) -> tuple[int, int]:
        """Of the inputs that a layer's convolution keeps for one sequence."""
        return self.conv_taps - 1, self.channels

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        """Of the float32 matrices that a layer keeps for one sequence."""
        return self.value_heads, self.key_dim, self.value_dim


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
    output_gate: bool = False  # `q_proj` also gives a gate, whose sigmoid scales attention's output.
    zero_centered_norms: bool = False  # They multiply by 1 + weight, except for the one within a DeltaNet.
    delta_net: DeltaNetConfig | None = None
    experts: ExpertsConfig | None = None
    fp8: bool = False
    export_k_norm: bool = False  # On Edge, the keys that media tokens see have a norm that the text's own keys lack.

    @property
    def attention_layers(self) -> tuple[int, ...]:
        """The indices of the layers that have K/V."""
        recurrent = self.delta_net.layers if self.delta_net else frozenset()
        return tuple(index for index in range(self.num_layers) if index not in recurrent)
