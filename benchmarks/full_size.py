"""The `edge` and `nano` rows: `python -m benchmarks.full_size edge`. Linux only, for its peak memory.

Random bfloat16 weights of the full size are written shard by shard to a temporary folder, and removed afterwards.
Each side runs in a process of its own.
"""

import multiprocessing
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import diffusers
import torch
import tyro
from safetensors.torch import save_file

from benchmarks import configs
from benchmarks.models import TOKENIZER, load_tokenizer
from omni_models.loading.files import WEIGHTS, write_json
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import Comparison, relative_error, timed

CALL: dict[str, Any] = {
    "prompt": "A red cube on a white table, studio lighting.",
    "negative_prompt": "blurry, distorted",
}
CALL |= {"width": 256, "height": 256, "num_inference_steps": 2, "guidance_scale": 6.0, "output_type": "latent"}
_SHARD_BYTES = 4 * 10**9


def write_checkpoint(folder: Path, config: dict[str, Any], tokenizer: str) -> None:
    with torch.device("meta"):
        transformer = diffusers.Cosmos3OmniTransformer(**config)
    shapes = {key: weight.shape for key, weight in transformer.state_dict().items()}
    if (needed := 2 * sum(shape.numel() for shape in shapes.values()) + 2**32) > shutil.disk_usage(folder).free:
        sys.exit(f"This needs {needed / 2**30:.0f} GiB of free disk in {folder.parent}. TMPDIR chooses another place.")
    torch.manual_seed(0)
    parts = {"vae": diffusers.AutoencoderKLWan(**configs.VAE).bfloat16(), "text_tokenizer": load_tokenizer(tokenizer)}
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(**configs.SCHEDULER)
    index: dict[str, Any] = {"_class_name": "Cosmos3OmniPipeline", "enable_safety_checker": False}
    for name, part in (parts | {"transformer": transformer}).items():
        (part.save_config if name == "transformer" else part.save_pretrained)(folder / name)
        index[name] = ["transformers" if name == "text_tokenizer" else "diffusers", type(part).__name__]
    write_json(folder / "model_index.json", index)

    pool = torch.randn(2**24).bfloat16()  # drawing 15 billion numbers would take minutes
    homes: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    for number, (key, shape) in enumerate(shapes.items()):
        values = (pool.roll(7919 * number)[: shape.numel()] * 0.02).repeat(-(-shape.numel() // len(pool)))
        shard[key] = values[: shape.numel()].view(shape).clone() + ("norm" in key)
        if sum(weight.nbytes for weight in shard.values()) > _SHARD_BYTES or number == len(shapes) - 1:
            save_file(shard, folder / "transformer" / (name := f"{WEIGHTS}-{number:05}.safetensors"))
            homes, shard = homes | dict.fromkeys(shard, name), {}
    write_json(folder / "transformer" / f"{WEIGHTS}.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def resident_mib(field: Literal["VmRSS", "VmHWM"]) -> float:
    """Now, or at its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _run(folder: Path, ours: bool, repeats: int) -> tuple[Any, list[float], float]:
    """The latents, the seconds of each call, and the process's peak resident size in GiB, mapped files included."""
    pipeline: Any
    if ours:
        pipeline, own = Cosmos3ImagePipeline.from_pretrained(folder, low_memory=True), {"recipe": "diffusers"}
        pipeline.sessions.limit(max_bytes=0)
    else:
        pipeline, own = diffusers.Cosmos3OmniPipeline.from_pretrained(folder, dtype=torch.bfloat16), {"num_frames": 1}  # type: ignore[dict-item]
        # In its favour: it encodes a blank picture only for the shape, which in emulated bfloat16 takes many minutes.
        pipeline._encode_video = lambda pixels: torch.zeros(1, 48, 1, *(side // 16 for side in pixels.shape[-2:]))
    pipeline.set_progress_bar_config(disable=True)
    runs = [
        timed(lambda: pipeline(**CALL, **own, generator=torch.Generator().manual_seed(0))[0]) for _ in range(repeats)
    ]
    return runs[0][0].float().numpy(), [seconds for _, seconds in runs], resident_mib("VmHWM") / 1024


def _apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(row: tyro.conf.Positional[Literal["edge", "nano"]], repeats: int = 1, tokenizer: str = TOKENIZER) -> None:
    """Every call is timed, the first too, since bringing the weights in is part of the work."""
    with TemporaryDirectory() as folder:
        _apart(write_checkpoint, Path(folder), configs.EDGE if row == "edge" else configs.NANO, tokenizer)
        latents, seconds, peak = _apart(_run, Path(folder), True, repeats)
        print(f"{row}: ours {', '.join(f'{one:.1f}' for one in seconds)} s, peak {peak:.2f} GiB", flush=True)
        if row == "edge":  # diffusers would need 30 GiB for Nano
            expected, their_seconds, their_peak = _apart(_run, Path(folder), False, repeats)
            result = Comparison(seconds, their_seconds, relative_error(torch.tensor(latents), torch.tensor(expected)))
            print(f"{result}; its peak is {their_peak:.2f} GiB, and ours is {peak / their_peak:.0%} of that")


if __name__ == "__main__":
    tyro.cli(main)
