"""The seeded calls whose results a release fixes. Records refer to them by name, so add calls and change none."""

from functools import cache

import numpy as np

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, TextPipeline, train_lora

SIZE = {"height": 32, "width": 48}
SMALL = SIZE | {"num_inference_steps": 4}
RAMP = np.linspace(0, 1, 32 * 48 * 3, dtype=np.float32).reshape(32, 48, 3)
RAMPS = np.stack([RAMP, RAMP[::-1], 1 - RAMP])
IMAGES = {
    "defaults": {"prompt": "a red cube on a white table", "seed": 7},
    "batch": {"prompt": ["a blue sphere", "a green cone"], "negative_prompt": "red", "seed": 1, **SMALL},
    "diffusers": {"prompt": "a yellow cylinder", "recipe": "diffusers", "seed": 2, **SMALL},
    "seacache": {"prompt": "a purple cube", "step_cache": "seacache", "seed": 3, **SMALL, "num_inference_steps": 20},
    "upsampled": {"prompt": "an orange cone", "upsample": True, "seed": 4, **SMALL},
    "strength": {"prompt": "a blue cube", "image": RAMP, "strength": 0.5, "seed": 8, **SMALL},
    "mask": {"prompt": "a green cone", "image": RAMP, "mask_image": RAMP[..., 0] > 0.5, "seed": 9, **SMALL},
    "interval": {"prompt": "a red cone", "guidance_interval": (700, 1000), "normalize_cfg": True, "seed": 10, **SMALL},
    "sigmas": {"prompt": "a red sphere", "sigmas": [1.0, 0.7, 0.3], "flow_shift": 1, "seed": 11, **SIZE},
}
VIDEOS = {
    "clip": {"prompt": "a blue sphere moving left", "num_frames": 5, "seed": 5, **SMALL},
    "first_frame": {"prompt": "a red cube moving right", "image": RAMP, "num_frames": 3, "seed": 6, **SMALL},
    "last_frame": {"prompt": "a red cone", "image": RAMP, "last_image": RAMP, "num_frames": 3, "seed": 7, **SMALL},
    "continued": {"prompt": "a red cube moving left", "video": RAMPS, "num_frames": 4, "seed": 8, **SMALL},
}
TEXTS = {
    "greedy": {},
    "sampled": {"temperature": 4.0, "top_k": 20, "top_p": 0.95, "seed": 1},
    "penalized": {"temperature": 1.0, "repetition_penalty": 3.0, "frequency_penalty": 2.0, "seed": 2},
    "block_cache": {"use_block_cache": True},
    "multi_block": {"decoding_strategy": "multi_bd"},
}
# The adapter is tiny, because a record holds it eight times over.
TRAINING = {
    "resolution": 32,
    "rank": 1,
    "lora_layers": "add_k_proj,add_v_proj",
    "max_train_steps": 4,
    "checkpointing_steps": 2,
    "train_batch_size": 2,
    "learning_rate": 0.01,
    "lr_warmup_steps": 0,
    "num_validation_images": 0,
}
ADAPTER = "pytorch_lora_weights.safetensors"


def load(kind=Cosmos3ImagePipeline, model="mini", **options):
    pipeline = kind.from_pretrained(model, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@cache
def pixels_of(name):
    """The 8-bit pixels of one of the IMAGES or VIDEOS."""
    if name in IMAGES:
        return np.stack(load()(**IMAGES[name]).images)
    return np.stack(load(Cosmos3VideoPipeline)(**VIDEOS[name]).frames[0])


@cache
def tokens_of(name):
    chat = [{"role": "user", "content": "a red cube and a blue cone on a wooden table"}]
    return TextPipeline.from_pretrained("mini-text")(chat, max_new_tokens=64, **TEXTS[name]).token_ids[0]


def train(**changes):
    """Trains on the batch folder of the record that is the working directory."""
    return train_lora("mini", "batch", "training", **TRAINING | changes)
