"""What one visitor may ask for."""

from dataclasses import dataclass
from typing import Any

from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.limits import require_positive
from omni_pipelines.spec.tiers import most_frames, most_pixels

_EXTENDED_LENGTHS = 4  # An extended video may have this many times `max_frames`.


@dataclass(frozen=True)
class DemoLimits:
    """What one visitor may ask for. `suited_to` gives limits for a model and its machine."""

    max_pixels: int = 1024 * 1088
    max_frames: int = 401
    max_steps: int = 100
    max_images: int = 4
    max_prompt_characters: int = 30_000
    queue_size: int = 16

    def __post_init__(self) -> None:
        require_positive(vars(self))

    @classmethod
    def suited_to(cls, pipeline: Any) -> "DemoLimits":
        """On a GPU, what the checkpoint was trained for. On a CPU, a published model gets its smallest tier."""
        return cls.for_checkpoint(pipeline.checkpoint, pipeline._execution_device.type)

    @classmethod
    def for_checkpoint(cls, checkpoint: Checkpoint, device_type: str) -> "DemoLimits":
        """`suited_to`, before the weights are loaded."""
        if checkpoint.defaults.sizes:  # It knows only a few sizes, so there is just enough room to try another.
            pixels = max(width * height for width, height in checkpoint.defaults.sizes)
            frames = checkpoint.defaults.video.get("num_frames", 1)
            return cls(max_pixels=pixels * 9 // 4, max_frames=2 * frames - 1)
        if device_type == "cpu":
            return cls(max_pixels=most_pixels(256), max_frames=33, max_steps=50, max_images=2)
        is_edge = checkpoint.family == "edge"
        return cls(max_pixels=most_pixels(480 if is_edge else 768), max_frames=most_frames(checkpoint))

    def check(self, arguments: dict[str, Any]) -> None:
        width, height = arguments["width"], arguments["height"]
        if width * height > self.max_pixels:
            side = self.largest_square
            raise ValueError(
                f"{width}×{height} is {width * height:,} pixels, and this demo allows {self.max_pixels:,}, "
                f"such as {side}×{side}."
            )
        asked = {
            "frames": (arguments.get("num_frames", 1), self.max_frames),
            "steps": (arguments["num_inference_steps"], self.max_steps),
            "images": (arguments.get("num_images_per_prompt", 1), self.max_images),
            "characters in the prompt": (len(arguments["prompt"]), self.max_prompt_characters),
            "characters in the negative prompt": (
                len(arguments.get("negative_prompt", "")),
                self.max_prompt_characters,
            ),
        }
        for name, (amount, limit) in asked.items():
            if amount > limit:
                raise ValueError(f"That is {amount:,} {name}, and this demo allows {limit:,}.")

    def check_extended(self, frames: int) -> None:
        if frames > (most := _EXTENDED_LENGTHS * self.max_frames):
            raise ValueError(f"That would make {frames:,} frames, and this demo extends a video up to {most:,}.")

    def largest_calls(self, checkpoint: Checkpoint) -> list[tuple[str, dict[str, Any]]]:
        """The mode and arguments of the image call and the video call that need the most memory."""
        height = max(16, self.largest_square)
        size = {"height": height, "width": self.max_pixels // height // 16 * 16}
        images = size | {"num_images_per_prompt": self.max_images}
        return [("image", images), ("video", size | {"num_frames": self.most_frames(checkpoint)})]

    def most_frames(self, checkpoint: Checkpoint) -> int:
        """The longest video within `max_frames` that the VAE can decode."""
        stride = checkpoint.temporal_stride
        return (self.max_frames - 1) // stride * stride + 1

    @property
    def largest_square(self) -> int:
        return int(self.max_pixels**0.5) // 16 * 16
