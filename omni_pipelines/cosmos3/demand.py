"""The memory that a model's weights take, and that a call needs beside them in each of its phases."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_kernels import is_emulated
from omni_kernels.attention import CHECKED_ATTENTION_TOKENS, DENSE_MIN_TOKENS
from omni_kernels.dispatch import CHECKED_TOKENS
from omni_models.cosmos3.checkpoint import TEXT_PARTS
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.graph_runner import TEXT_STEP
from omni_models.layers.decoder import mlp_tokens
from omni_models.vae import wan_memory
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.spec.checkpoint import Checkpoint

_FLOAT32 = 4  # bytes
_PIXEL_BYTES = 3 * _FLOAT32
_AUDIO_TOKENS_PER_SECOND = 25
_AUDIO_TENSORS = 8  # of the sound tokenizer's last stage
_SOLVER_TENSORS = 12  # of the latents' size: the noise, the solver's history, the velocities and their guided sum
_CACHED_STATES = 5  # tensors of the hidden states' size, for either step cache


class Weights(NamedTuple):
    """In bytes. A layer's size is that of the tower's largest."""

    fixed: int  # never streamed: the VAE, the adapters, and the projections in and out of the generation tower
    layers: int  # how many the generation tower has that can be streamed
    layer: int
    text_tower: int
    text_layer: int

    @classmethod
    def of(
        cls,
        transformer: Any,
        others: Iterable[nn.Module],
        size: Callable[[str, Tensor], int],
        unstreamable: tuple[str, ...] = (),
    ) -> "Weights":
        """`size` gives the bytes of a named weight. Those that start with one of `unstreamable` count as fixed."""
        fixed = sum(size("", weight) for module in others for weight in module.parameters())
        layers: dict[str, list[int]] = {
            stack: [0] * transformer.spec.num_hidden_layers for stack in ("gen_layers", "text_layers")
        }
        text_tower = 0
        for name, weight in transformer.named_parameters():
            nbytes = size(name, weight)
            if "lora_" in name or name.startswith(unstreamable) or not name.startswith(("gen_layers.", *TEXT_PARTS)):
                fixed += nbytes
                continue
            stack, index, *_ = name.split(".")
            if stack in layers:
                layers[stack][int(index)] += nbytes
            if stack != "gen_layers":
                text_tower += nbytes
        count = sum(map(bool, layers["gen_layers"]))
        return cls(fixed, count, max(layers["gen_layers"]), text_tower, max(layers["text_layers"]))


class Demand(NamedTuple):
    """The bytes that a call needs beside the weights, in each phase."""

    encode: int = 0
    prefill: int = 0
    step: int = 0
    decode: int = 0
    tiled_decode: int = 0
    lasting: int = 0  # on top of each, and after the call: cached text, graphs and the sound tokenizer
    spare: int = 0  # Later calls may cache this much more text. Weights leave it free, so that they need not move then.

    def most(self, *, tiled: bool) -> int:
        return self.lasting + max(self.encode, self.prefill, self.step, self.tiled_decode if tiled else self.decode)


@dataclass(frozen=True, kw_only=True)
class DemandModel:
    """Follows the tensors that are alive at each phase's peak. tests/gpu/memory_checks.py holds it to the real ones."""

    checkpoint: Checkpoint
    spec: Cosmos3Config
    vae_config: Mapping[str, Any]
    vae_values: int
    dtype: torch.dtype
    vae_dtype: torch.dtype
    device: torch.device
    sound_config: Mapping[str, Any] | None = None
    unloaded_sound_bytes: int = 0
    is_quantized: bool = False
    has_adapters: bool = False
    is_compiled: bool = False
    has_fixed_buffers: bool = False  # for `compile` or CUDA graphs

    def demand(self, workload: Workload, cached_text: int, max_cached_text: int) -> Demand:
        """`cached_text` is the size of the store of text K/V before the call."""
        text = workload.text_tokens * self._kv_bytes()
        own_text = text * 3 // 2 if self.spec.is_edge else text  # Edge's text has keys of its own.
        latents = self._latent_bytes(workload)
        output = workload.tensor_pixels * _PIXEL_BYTES

        # The first pass has each text's K/V alone and joined. Prefill may have a cached prefix too.
        prefill = 2 * own_text + max(self._layer_bytes(workload.text_tokens), text * min(workload.samples, 2))
        step = own_text + text + self._layer_bytes(self._tokens(workload)) + self._state_bytes(workload)
        coding = self.coding(workload)
        after_denoising = text + 3 * latents  # with the noise and the given frames
        decode, tiled_decode = (
            after_denoising + output + max(nbytes, output, self._audio_bytes(workload))
            for nbytes in (coding.decode, coding.tiled_decode)
        )
        cached = min(2 * (cached_text + own_text), max_cached_text)  # The store's pool grows ahead of its pages.
        lasting = cached + self._buffer_bytes(workload) + (self.unloaded_sound_bytes if workload.audio_seconds else 0)
        demand = Demand(
            encode=coding.encode + 3 * latents,
            prefill=prefill + 3 * latents,
            step=step,
            decode=decode,
            tiled_decode=tiled_decode,
            lasting=lasting,
            spare=max_cached_text - cached,
        )
        return self._of_a_world(workload, demand) if workload.stored_frames else demand

    def coding(self, workload: Workload) -> Demand:
        """What the VAE alone needs."""
        itemsize, copy = self.vae_dtype.itemsize, 0
        if is_emulated(self.vae_dtype, self.device):
            itemsize, copy = _FLOAT32, _FLOAT32 * self.vae_values
        size = (self.vae_config, workload.height, workload.width)
        frames = workload.frames

        whole = wan_memory.decode_bytes(*size, frames, itemsize, goes_on=workload.stored_frames > 0)
        tiled = wan_memory.tiled_decode_bytes(*size, frames, itemsize)
        if frames == 1:  # Images share a pass, and are gathered on the device.
            pixels = workload.height * workload.width
            gathered = workload.samples * pixels * _PIXEL_BYTES
            together = min(workload.samples, wan_memory.images_per_pass(pixels))
            whole = max(together * whole + gathered - together * pixels * _PIXEL_BYTES, 3 * gathered)
            tiled = max(tiled + gathered, 3 * gathered)
        encode = 0
        if workload.encoded_frames:
            height, width = workload.encoded_size or (workload.height, workload.width)
            encode = copy + wan_memory.encode_bytes(self.vae_config, height, width, workload.encoded_frames, itemsize)
        if not workload.is_decoded:
            return Demand(encode=encode)
        return Demand(encode=encode, decode=copy + whole, tiled_decode=copy + min(whole, tiled))

    def _of_a_world(self, workload: Workload, demand: Demand) -> Demand:
        """A world keeps its frames' K/V and the VAE's history through all phases, and cannot decode in tiles."""
        frame_tokens = workload.samples * workload.stored_frames * workload.tokens_per_frame(self.checkpoint)
        pool = 2 * frame_tokens * self._kv_bytes()  # It grows ahead of its frames.
        working = max(demand.prefill, demand.step) + demand.encode + demand.decode
        return Demand(step=working, lasting=demand.lasting + pool, spare=demand.spare)

    def _tokens(self, workload: Workload) -> int:
        audio = workload.samples * workload.branches * round(workload.audio_seconds * _AUDIO_TOKENS_PER_SECOND)
        return workload.tokens(self.checkpoint) + audio

    def _kv_bytes(self) -> int:
        """For one token."""
        spec = self.spec
        return spec.num_hidden_layers * 2 * spec.num_key_value_heads * spec.head_dim * self.dtype.itemsize

    def _latent_bytes(self, workload: Workload) -> int:
        tokens = workload._replace(branches=1, has_uncontrolled_branch=False).tokens(self.checkpoint)
        return tokens * self.spec.patch_latent_dim * _FLOAT32

    def _state_bytes(self, workload: Workload) -> int:
        """What a request holds from step to step."""
        per_token = 2 * self.spec.head_dim * _FLOAT32  # RoPE's tables, alone and joined
        if workload.has_step_cache:
            per_token += _CACHED_STATES * self.spec.hidden_size * self.dtype.itemsize
        if workload.vision_segments > 2:  # Weighted controls attend once for each, and sum the results.
            per_token += 2 * self.spec.num_attention_heads * self.spec.head_dim * _FLOAT32
        return self._tokens(workload) * per_token + _SOLVER_TENSORS * self._latent_bytes(workload)

    def _buffer_bytes(self, workload: Workload) -> int:
        """The fixed copy of the text K/V. Short rows are replayed as a graph, which keeps its activations."""
        if not self.has_fixed_buffers:
            return 0
        row_tokens = workload._replace(samples=1, branches=1).tokens(self.checkpoint)
        graph = self._layer_bytes(self._tokens(workload)) if row_tokens < DENSE_MIN_TOKENS else 0
        return (workload.text_tokens + TEXT_STEP) * self._kv_bytes() + graph

    def _layer_bytes(self, tokens: int) -> int:
        """The activations in a decoder layer, with the stack's input."""
        spec = self.spec
        hidden, inner = spec.hidden_size, spec.intermediate_size
        q, kv = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
        piece = tokens if self.is_compiled else min(tokens, mlp_tokens(self.device))
        residual = 4 * hidden if piece == tokens else 2 * hidden  # Pieces leave no update to add.

        attention = residual + hidden + (q + 2 * kv) + (q + kv) + q + max(q, hidden)
        mlp = 2 * hidden + (2 if spec.is_edge else 3) * inner
        if self.has_adapters or self.is_quantized:  # They make more tensors of a projection's size.
            attention, mlp = attention + q, mlp + inner
        around_mlp = residual + (1 if piece == tokens else 2) * hidden
        values = max(tokens * attention, tokens * around_mlp + piece * mlp)
        return values * self.dtype.itemsize + self._check_bytes(tokens)

    def _check_bytes(self, tokens: int) -> int:
        """A kernel's first use is compared with torch's version in float32, which also dequantizes a weight."""
        spec = self.spec
        mlp = min(tokens, CHECKED_TOKENS) * spec.intermediate_size
        attention = min(tokens, CHECKED_ATTENTION_TOKENS) * spec.num_attention_heads * spec.head_dim
        dequantized = 2 * spec.intermediate_size * spec.hidden_size if self.is_quantized else 0
        return max(mlp, attention) * 4 * _FLOAT32 + dequantized * (_FLOAT32 + self.dtype.itemsize)

    def _audio_bytes(self, workload: Workload) -> int:
        if self.sound_config is None:
            return 0
        samples = workload.samples * round(workload.audio_seconds * self.sound_config["sampling_rate"])
        return _AUDIO_TENSORS * samples * self.sound_config["dec_dim"] * self.dtype.itemsize
