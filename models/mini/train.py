"""Trains `mini` and writes it in the published layout: `python -m mini.train`. Run it again to resume."""

import json
from pathlib import Path

import tyro
from diffusers import Cosmos3OmniPipeline, UniPCMultistepScheduler

from mini.scenes import SIZE, VIDEO_FRAMES
from mini.tokenizer import build_tokenizer
from mini.train_transformer import train_transformer
from mini.train_vae import train_vae

SAMPLING = {"height": SIZE, "width": SIZE, "num_inference_steps": 20, "guidance_scale": 2.0, "flow_shift": 5.0}
DEFAULTS = {
    "format_version": 1,
    "torch_dtype": "float32",
    "upsampler": "mini-text",
    "modes": ["image", "video"],
    "sizes": [[SIZE, SIZE]],
    "image": SAMPLING | {"add_resolution_template": False},
    "video": SAMPLING | {"num_inference_steps": 10, "num_frames": VIDEO_FRAMES, "fps": 8.0, "negative_prompt": ""},
    "training": {
        "max_train_steps": 300,
        "learning_rate": 0.002,
        "lr_warmup_steps": 20,
        "lora_layers": "add_q_proj,add_k_proj,add_v_proj,to_add_out,mlp_moe_gen.up_proj,mlp_moe_gen.down_proj",
        "train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "max_frames": VIDEO_FRAMES,
        "gradient_checkpointing": False,
        "low_memory": False,
    },
}


def main(output: Path = Path("models/omni_models/builtin/mini"), work: Path = Path("build/mini")) -> None:
    """Train the miniature.

    Args:
        output: Where the finished checkpoint goes.
        work: Where training keeps its progress.
    """
    work.mkdir(parents=True, exist_ok=True)
    tokenizer = build_tokenizer()
    vae = train_vae(work)
    transformer = train_transformer(work, vae, tokenizer)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SAMPLING["flow_shift"]
    )
    Cosmos3OmniPipeline(
        transformer.half(),
        tokenizer,
        vae.half(),
        scheduler,
        enable_safety_checker=False,
        default_use_system_prompt=False,
        use_native_flow_schedule=True,
    ).save_pretrained(output)
    (output / "omni_defaults.json").write_text(json.dumps(DEFAULTS, indent=2) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
