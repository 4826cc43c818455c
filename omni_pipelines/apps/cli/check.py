"""`omni check`: compares output and speed with diffusers."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, MemoryFlags


@dataclass
class Check(MemoryFlags):
    """Compare one image's numbers and speed with diffusers.

    Only one copy of the model is in memory at a time. It exits with 1 if the images differ by more than the tolerance.
    """

    GROUPS = {**LOADING_GROUPS, "Comparison": "prompt width height steps repeats tolerance"}
    EXAMPLES = ("omni check mini --width 64 --height 64", "omni check nvidia/Cosmos3-Nano")

    model: tyro.conf.Positional[str]
    """The model, as a Hub id, a folder or mini."""
    prompt: str = "A red cube on a white table, studio lighting."
    """The prompt of the image."""
    height: int = 256
    """The height in pixels."""
    width: int = 256
    """The width in pixels."""
    steps: int | None = None
    """The number of denoising steps. Default: 35, or a distilled checkpoint's own."""
    repeats: int = 3
    """The number of timed runs on each side, after one to warm up."""
    tolerance: float | None = None
    """The pixels' largest relative L2 error that passes. Default: 1e-4 in float32, 0.05 in float16, 0.2 in bfloat16."""

    def run(self) -> int:
        import torch
        from diffusers import Cosmos3OmniTransformer

        from omni_pipelines import Cosmos3ImagePipeline
        from omni_pipelines.apps.comparison import TOLERANCES, Comparison, diffusers_twin, relative_error, timed

        if self.repeats < 1:
            raise ValueError(f"--repeats should be at least 1 (got {self.repeats}).")
        transformer_folder = self._transformer_folder()
        torch.backends.cudnn.allow_tf32 = False  # With TF32, float32 convolutions keep only ten mantissa bits.
        arguments: dict[str, Any] = {"prompt": self.prompt, "height": self.height, "width": self.width}
        if self.steps is not None:
            arguments["num_inference_steps"] = self.steps

        options = self.fitted_options(self.model, [("image", arguments)], strict=True)
        pipeline: Any = Cosmos3ImagePipeline.from_pretrained(self.model, safety_checker=None, **options)
        pipeline.set_progress_bar_config(disable=True)
        pipeline.sessions.limit(max_bytes=0)  # No prefix cache, so every run prefills its text.
        print(f"Comparing {self.model} at {self.width}x{self.height} in {pipeline.dtype} on {pipeline.device}")
        tolerance = TOLERANCES[pipeline.dtype] if self.tolerance is None else self.tolerance

        def draw_here() -> torch.Tensor:
            return pipeline(**arguments, seed=0, recipe="diffusers", output_type="pt").images

        ours = [timed(draw_here) for _ in range(1 + self.repeats)][1:]  # the first run warms up
        dtype, device = pipeline.dtype, pipeline.device
        fits_whole = not pipeline.placement.streams_text
        pipeline.transformer = None
        gc.collect()
        transformer = Cosmos3OmniTransformer.from_pretrained(transformer_folder, dtype=dtype)
        if fits_whole or device.type == "cpu":
            transformer.to(device)
        else:
            print("The model does not fit whole, so diffusers runs with its group offload.")
            transformer.enable_group_offload(device, offload_type="leaf_level")
        peer = diffusers_twin(pipeline, transformer)

        def draw_there() -> torch.Tensor:
            return peer(**arguments, num_frames=1, generator=torch.Generator().manual_seed(0), output_type="pt")

        theirs = [timed(draw_there) for _ in range(1 + self.repeats)][1:]

        our_images, our_seconds = zip(*ours, strict=True)
        their_images, their_seconds = zip(*theirs, strict=True)
        error = relative_error(our_images[-1], their_images[-1])
        print(Comparison(list(our_seconds), list(their_seconds), error))
        agrees = error <= tolerance
        verdict = "Agrees" if agrees else "DIFFERS"
        print(f"{verdict}: the tolerance is {tolerance:g}")
        return 0 if agrees else 1

    def _transformer_folder(self) -> Path:
        estimator = omni_pipelines.Estimator.of(self.model, self.revision)
        if estimator.is_quantized:
            kind = "an FP8" if estimator.model.spec.quantization_config else "a ConvRot"
            raise ValueError(
                f"{self.model} is {kind} checkpoint, which diffusers does not run by itself, so there is "
                "nothing here to compare it with. Check the same model's bfloat16 checkpoint."
            )
        return estimator.folder / "transformer"
