"""Estimates the memory that a call needs beside the weights."""

from diffusers import AutoencoderKLWan

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.vae.wan import decode_bytes, laid_out_bytes, tiled_decode_bytes
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.spec.checkpoint import Checkpoint

TEXT_TOKENS = 4500  # a long caption and NVIDIA's negative prompt


def working_bytes(
    workload: Workload,
    checkpoint: Checkpoint,
    spec: Cosmos3Config,
    vae: AutoencoderKLWan,
    itemsize: int,
    *,
    tiled: bool,
) -> int:
    """`tiled` counts on the decode's fallback to tiles."""
    pixels, is_video = workload.width * workload.height, workload.frames > 1
    decoding = decode_bytes(vae.config, pixels, itemsize, is_video=is_video)
    if tiled:
        decoding = min(decoding, tiled_decode_bytes(vae.config, pixels, workload.frames, itemsize))
    if is_video:
        decoding += laid_out_bytes(vae, itemsize)

    attention_width = spec.num_attention_heads * spec.head_dim
    values_per_token = 3 * spec.intermediate_size + 4 * (spec.hidden_size + attention_width)
    largest_pass = max(workload.tokens(checkpoint), TEXT_TOKENS) * values_per_token * itemsize
    text_kv = TEXT_TOKENS * spec.num_hidden_layers * 2 * spec.num_key_value_heads * spec.head_dim * itemsize
    # Text K/V is there twice: once for the call, and once in the store for the next.
    return 2 * text_kv + max(largest_pass, decoding)
