"""A checkpoint with Nano's proportions and enough layers to stream some of them."""

from bisect import bisect_left

import torch

from benchmarks import configs
from benchmarks.models import OFFLINE_TOKENIZER, load_tokenizer, write_checkpoint
from omni_pipelines import Estimator, Loading

LAYERS = 6
SMALL = {"prompt": "a cube", "negative_prompt": "no", "use_system_prompt": False, "add_resolution_template": False}
SMALL |= {"height": 64, "width": 96, "num_inference_steps": 3, "seed": 0, "output_type": "np"}
_TRANSFORMER = {"num_hidden_layers": LAYERS, "hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
_TRANSFORMER |= {"num_attention_heads": 4, "num_key_value_heads": 1, "rope_axes_dim": [8, 4, 4]}
_TRANSFORMER |= {"latent_channel": 4, "patch_latent_dim": 16}
_VAE = configs.VAE | {"base_dim": 2, "decoder_base_dim": 4, "z_dim": 4, "num_res_blocks": 1}
_VAE |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}


def write_deep(folder):
    vocabulary = {"vocab_size": len(load_tokenizer(OFFLINE_TOKENIZER))}
    write_checkpoint(folder, _TRANSFORMER | vocabulary, _VAE, OFFLINE_TOKENIZER)
    return folder


def budget_for(folder, arguments, layers=None, *, moves_aside=False, quantize=None, device="cuda"):
    """A little over the least budget that keeps so many layers, or with None all weights, or that needs no tiles."""
    estimator = Estimator.of(folder)
    workload = estimator.plan("video" if "num_frames" in arguments else "image", arguments).workload
    workload, loading = workload._replace(text_tokens=32), Loading(torch.float32, quantize=quantize)

    def is_enough(budget):
        way = estimator.fastest_way(workload, loading, budget, torch.device(device))
        if way.peak > budget or way.tiled:
            return False
        return moves_aside or (not way.streams_text if layers is None else way.resident_layers >= layers)

    step = 2**14
    return step * (bisect_left(range(0, 2**26, step), True, key=is_enough) + 8)
