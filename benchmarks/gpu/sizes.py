"""How large the stages' work is: Nano on a GPU, or something that Triton's interpreter can get through."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import configs, decoding, denoising

Finding = dict[str, Any]  # a "name", then figures, and an "error" if something is wrong
Findings = Iterator[Finding]


@dataclass(frozen=True)
class Size:
    transformer: dict[str, Any]
    vae: dict[str, Any]
    row_lengths: tuple[int, ...]  # media tokens of one sample, for the kernels' timings
    text_lengths: tuple[int, int]  # of a prompt and a negative prompt
    contexts: tuple[int, ...]  # keys that a decoded token attends to
    new_tokens: int
    product_side: int  # of the matrices that show the floor's rate
    loaded_bytes: int
    free_on_small_cards: tuple[int, int]  # bytes, for an image and for a video
    mini_options: tuple[str, ...]
    plan_prompts: int  # Three of five are fitted on.
    plan_call: dict[str, Any]
    denoising_row: Callable[[denoising.Row], denoising.Row] = lambda row: row
    decoding_row: Callable[[decoding.Row], decoding.Row] = lambda row: row
    most_repeats: int = 3


def _tiny_denoising(row: denoising.Row) -> denoising.Row:
    compiler = row.compiler and "eager"  # Inductor needs a real GPU.
    return replace(row, width=48, height=32, prompt="a cube", frames=min(row.frames, 5), steps=2, compiler=compiler)


_TINY_TRANSFORMER = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_axes_dim": [4, 2, 2],
}

SIZES = {
    "full": Size(
        configs.NANO,
        configs.VAE,
        row_lengths=(60, 390, 920, 2880, 18720),
        text_lengths=(1550, 30),
        contexts=(128, 2000, 8000),
        new_tokens=128,
        product_side=8192,
        loaded_bytes=2**31,
        free_on_small_cards=(15 * 2**29, 23 * 2**29),  # 8 and 12 GiB, less half of one for CUDA itself
        mini_options=("--height", "128", "--width", "128"),
        plan_prompts=20,
        plan_call={"height": 480, "width": 832},
    ),
    "tiny": Size(
        configs.NANO | _TINY_TRANSFORMER,
        configs.SMALL_VAE,
        row_lengths=(6,),
        text_lengths=(20, 3),
        contexts=(300,),
        new_tokens=3,
        product_side=64,
        loaded_bytes=2**10,
        free_on_small_cards=(2**25, 2**25),
        mini_options=("--height", "16", "--width", "16", "--steps", "2", "--repeats", "1", "--prompt", "a cube"),
        plan_prompts=3,
        plan_call={"height": 16, "width": 16, "num_inference_steps": 2},
        denoising_row=_tiny_denoising,
        decoding_row=lambda row: decoding.Row(48, 32, min(row.frames, 5)),
        most_repeats=1,
    ),
}
