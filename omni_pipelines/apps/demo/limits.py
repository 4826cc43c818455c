"""What one visitor may ask for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.limits import require_positive
from omni_pipelines.spec.tiers import most_frames, most_pixels

if TYPE_CHECKING:
    from omni_pipelines import Cosmos3Pipeline, Plan

_EXTENDED_LENGTHS = 4  # An extended video may have this many times `max_frames`.


@dataclass(frozen=True)
class DemoLimits:
    """What one visitor may ask for. `suited_to` gives limits for a model and its machine."""

    max_pixels: int = 1024 * 1088
    """Pixels in a frame. An image to edit is scaled down to it. `suited_to` allows 192×192 for `mini`, and for a
    published model 320×256 on a CPU and its largest trained size on a GPU."""
    max_frames: int = 401
    """Frames in a video, which may be extended to four times as many. `suited_to` allows 17 for `mini`, and for a
    published model 33 on a CPU and its longest trained video on a GPU."""
    max_steps: int = 100
    """Denoising steps. `suited_to` allows 50 for a published model on a CPU."""
    max_images: int = 4
    """Images in one render. `suited_to` allows 2 for a published model on a CPU."""
    max_prompt_characters: int = 30_000
    """Characters in a prompt or a negative prompt."""
    queue_size: int = 16
    """Renders that are waiting, over all visitors."""
    max_worlds: int = 16
    """Visitors who use the Play tab at once. `suited_to` allows 2 for a published world model."""
    max_world_frames: int = 2000
    """Frames in a world."""
    max_rewind_steps: int = 24
    """Steps by which a world can be rewound. `suited_to` allows 2 for a published world model."""
    world_idle_seconds: int = 300
    """Seconds without a move, after which a visitor's world is closed."""

    def __post_init__(self) -> None:
        require_positive(vars(self))

    @classmethod
    def suited_to(cls, pipeline: "Cosmos3Pipeline") -> "DemoLimits":
        """On a GPU, what the checkpoint was trained for. On a CPU, a published model gets its smallest tier."""
        return cls.for_checkpoint(pipeline.checkpoint, pipeline.execution_device.type)

    @classmethod
    def for_checkpoint(cls, checkpoint: Checkpoint, device_type: str) -> "DemoLimits":
        """`suited_to`, before the weights are loaded."""
        if checkpoint.defaults.sizes:  # It knows only a few sizes, so there is just enough room to try another.
            pixels = max(width * height for width, height in checkpoint.defaults.sizes)
            frames = checkpoint.defaults.video.get("num_frames", 1)
            return cls(max_pixels=pixels * 9 // 4, max_frames=2 * frames - 1)
        if checkpoint.world is not None:  # A world takes gigabytes, and so does each step that it can rewind.
            pixels = most_pixels(256 if device_type == "cpu" else 480)
            return cls(max_pixels=pixels, max_worlds=2, max_rewind_steps=2)
        if device_type == "cpu":
            return cls(max_pixels=most_pixels(256), max_frames=33, max_steps=50, max_images=2)
        is_edge = checkpoint.family == "edge"
        return cls(max_pixels=most_pixels(480 if is_edge else 768), max_frames=most_frames(checkpoint))

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """This comes before planning, which resizes images and would name the package's own, looser limits."""
        width, height = arguments["width"], arguments["height"]
        if width * height > self.max_pixels:
            side = self.largest_square
            raise ValueError(
                f"{width}×{height} is {width * height:,} pixels, and this demo allows {self.max_pixels:,}, "
                f"such as {side}×{side}."
            )
        _require("frames", arguments.get("num_frames", 1), self.max_frames)
        _require("steps", arguments["num_inference_steps"], self.max_steps)
        _require("images", arguments.get("num_images_per_prompt", 1), self.max_images)
        self.check_prompt(arguments["prompt"])
        self.check_prompt(arguments.get("negative_prompt", ""), "negative prompt")

    def check_prompt(self, text: str, kind: str = "prompt") -> None:
        _require(f"characters in the {kind}", len(text), self.max_prompt_characters)

    def check_plan(self, plan: "Plan[Any]") -> None:
        """Only a plan knows how the frames are rounded for the VAE, and how long an extended video gets."""
        _require("frames after rounding", plan.workload.frames, self.max_frames)
        _require("frames in an extended video", plan.total_frames, _EXTENDED_LENGTHS * self.max_frames)

    def largest_calls(self, checkpoint: Checkpoint) -> list[tuple[str, dict[str, Any]]]:
        """The mode and arguments of the image call and the video call that need the most memory."""
        height = max(16, self.largest_square)
        size = {"height": height, "width": self.max_pixels // height // 16 * 16}
        if checkpoint.world is not None:
            worlds = {"num_videos_per_prompt": self.max_worlds, "num_frames": self.max_world_frames}
            return [("world", size | worlds | {"save_to": "rollout.mp4"})]
        images = size | {"num_images_per_prompt": self.max_images}
        return [("image", images), ("video", size | {"num_frames": self.most_frames(checkpoint)})]

    def size_within(self, height: int, width: int, stride: int) -> tuple[int, int]:
        """This size, or the largest of its shape within `max_pixels`, in multiples of `stride`."""
        scale = min(1.0, math.sqrt(self.max_pixels / (height * width)))
        rows, columns = (max(1, int(side * scale / stride + 1e-9)) for side in (height, width))
        return rows * stride, columns * stride

    def most_frames(self, checkpoint: Checkpoint) -> int:
        """The longest video within `max_frames` that the VAE can decode."""
        return checkpoint.whole_frames(self.max_frames, round_up=False)

    @property
    def largest_square(self) -> int:
        return int(self.max_pixels**0.5) // 16 * 16


def _require(what: str, amount: int, most: int) -> None:
    if amount > most:
        raise ValueError(f"That is {amount:,} {what}, and this demo allows {most:,}.")
