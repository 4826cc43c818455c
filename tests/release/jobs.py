"""The seeded calls whose results a release fixes."""

import numpy as np

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, TextPipeline

SMALL = {"height": 32, "width": 48, "num_inference_steps": 4}
PICTURES = {
    "defaults": {"prompt": "a red cube on a white table", "seed": 7},
    "batch": {"prompt": ["a blue sphere", "a green cone"], "negative_prompt": "red", "seed": 1, **SMALL},
    "diffusers": {"prompt": "a yellow cylinder", "recipe": "diffusers", "seed": 2, **SMALL},
    "seacache": {"prompt": "a purple cube", "step_cache": "seacache", "seed": 3, **SMALL, "num_inference_steps": 20},
    "upsampled": {"prompt": "an orange cone", "upsample": True, "seed": 4, **SMALL},
}
CLIPS = {
    "clip": {"prompt": "a blue sphere moving left", "num_frames": 5, "seed": 5, **SMALL},
    "first_frame": {
        "prompt": "a red cube moving right",
        "image": np.linspace(0, 1, 32 * 48 * 3, dtype=np.float32).reshape(32, 48, 3),
        "num_frames": 3,
        "seed": 6,
        **SMALL,
    },
}
TEXTS = {
    "greedy": {},
    "sampled": {"temperature": 4.0, "top_k": 20, "top_p": 0.95, "seed": 1},
    "penalized": {"temperature": 1.0, "repetition_penalty": 3.0, "frequency_penalty": 2.0, "seed": 2},
    "block_cache": {"use_block_cache": True},
    "multi_block": {"decoding_strategy": "multi_bd"},
}
BATCH = [
    {"prompt": "a red cube", "seed": 1, **SMALL},
    {"prompt": "a blue sphere moving left", "seed": 2, "num_frames": 3, **SMALL},
]


def load(kind=Cosmos3ImagePipeline):
    pipeline = kind.from_pretrained("mini")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def pixels_of(name):
    """The 8-bit pixels of one of the PICTURES or CLIPS."""
    if name in PICTURES:
        return np.stack(load()(**PICTURES[name]).images)
    return np.stack(load(Cosmos3VideoPipeline)(**CLIPS[name]).frames[0])


def tokens_of(name):
    chat = [{"role": "user", "content": "a red cube and a blue cone on a wooden table"}]
    return TextPipeline.from_pretrained("mini-text")(chat, max_new_tokens=64, **TEXTS[name]).token_ids[0]
