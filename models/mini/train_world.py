"""Trains `mini-world` from `mini`'s weights: `python -m mini.train_world`. Run it again to resume."""

from pathlib import Path
from random import Random

import torch
import tyro
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from mini.latent_bank import LatentBank
from mini.scenes import SIZE
from mini.training import fast_precision, fit
from mini.world import CHUNK
from mini.world_lessons import SIGMAS, Student
from omni_models.loading.files import BUILTIN, WEIGHTS, read_json, write_json
from omni_models.loading.updates import write_update

MINI = BUILTIN / "mini"
FPS = 12
NETWORK = {"action_gen": True, "action_dim": 2, "num_embodiment_domains": 1, "base_fps": FPS}
CAUSAL = {
    "joint_attn_implementation": "three_way",
    "video_temporal_causal": True,
    "cosmos3_nano_sim_bimanual": {
        "schema_version": 1,
        "attention_mode": "three_way",
        "chunk_size": CHUNK,
        "window_frames": 3,  # the sink, the last frame, and the one being made
        "sink_frames": 1,
        "text_cache_max_len": 512,
        "base_fps": FPS,
        "fixed_step_sampler_config": {"sample_type": "sde", "num_train_timesteps": 1000, "t_list": SIGMAS},
        "conditioning": {
            "schema_version": 5,
            "action_tokens_per_frame": 1,
            "default_embodiment": "solid",
            "embodiments": {"solid": {"domain_id": 0, "input_action_dim": 2}},
            "input_contract": {"action_dim": 2},
            "model_action_dim": 2,
            "num_embodiment_domains": 1,
        },
    },
}
SCHEDULER = "FlowMatchEulerDiscreteScheduler"
DEFAULTS = {
    "format_version": 1,
    "torch_dtype": "float32",
    "modes": ["world"],
    "sizes": [[SIZE, SIZE]],
    "world": {"height": SIZE, "width": SIZE, "num_frames": 25, "fps": float(FPS)},
}
_MEDIA_WEIGHTS = ("add", "moe_gen", "proj_in", "time_embedder", "action_modality_embed")


def from_mini() -> Cosmos3OmniTransformer:
    """`mini` with an input for actions. Its text tower stays frozen, so the update need not store it."""
    torch.manual_seed(0)
    model = Cosmos3OmniTransformer.from_config(read_json(MINI / "transformer/config.json") | NETWORK)
    model.load_state_dict(load_file(MINI / f"transformer/{WEIGHTS}.safetensors"), strict=False)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith("proj_out") or any(part in name for part in _MEDIA_WEIGHTS))
    for weight in model.action_proj_out.parameters():  # No world model uses it.
        weight.data.zero_()
    model.action_proj_in.fc.weight.data *= 0.7
    model.action_proj_in.bias.weight.data *= 0.5
    return model


def save(model: Cosmos3OmniTransformer, output: Path) -> None:
    pipeline = {"_class_name": "Cosmos3NanoSimBimanualPipeline", "scheduler": ["diffusers", SCHEDULER]}
    files = {
        "model_index.json": read_json(MINI / "model_index.json") | pipeline,
        "omni_defaults.json": DEFAULTS,
        "scheduler/scheduler_config.json": {"_class_name": SCHEDULER, "shift": 1.0, "stochastic_sampling": True},
        "transformer/config.json": read_json(MINI / "transformer/config.json") | NETWORK | CAUSAL,
    }
    for name, content in files.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        write_json(output / name, content)
    write_update(output, MINI, model.state_dict())


def main(output: Path = Path("models/omni_models/builtin/mini-world"), work: Path = Path("build/mini")) -> None:
    """Train the miniature world model.

    Args:
        output: Where the finished checkpoint goes. It loads only from the folder of the built-in models.
        work: Where training keeps its progress.
    """
    work.mkdir(parents=True, exist_ok=True)
    bank = LatentBank(AutoencoderKLWan.from_pretrained(MINI / "vae").float(), work / "world-latents.pt")
    student = Student(from_mini(), AutoTokenizer.from_pretrained(MINI / "text_tokenizer"), bank)

    @fast_precision()
    def steering(rng: Random, progress: float) -> dict[str, Tensor]:
        return student.losses(
            rng,
            whole=0.04 if progress < 0.85 else 0.5,
            replayed=min(0.6, max(0, 2 * (progress - 0.15))),
            probed=max(0.05, 1 - 1.5 * progress),
        )

    @fast_precision()
    def whole_frames(rng: Random, progress: float) -> dict[str, Tensor]:
        """Steering mostly sees half of each frame, and a rollout sees all of it."""
        return student.losses(rng, whole=1, replayed=0.7, probed=0.05)

    matrices = [weight for weight in student.model.layers.parameters() if weight.ndim == 2 and weight.requires_grad]
    fit(student, steering, matrices=matrices, steps=4000, lr=2e-3, checkpoint=work / "steering.pt")
    fit(student, whole_frames, matrices=matrices, steps=1600, lr=7e-4, checkpoint=work / "whole-frames.pt")
    save(student.model, output)


if __name__ == "__main__":
    tyro.cli(main)
