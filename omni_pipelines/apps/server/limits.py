"""What one request may ask for, and how much the server holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_positive

if TYPE_CHECKING:  # `omni --help` reads this module, and should not wait for torch.
    from omni_pipelines import Plan

_OPENAI_EMBEDDINGS = 2048  # Clients count on it: LangChain sends 1,000 texts at once.
_AREA = Message("The area of a frame of this `width`")


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """The defaults leave room for every size that the published checkpoints were trained on."""

    max_body_bytes: int = 64 * 2**20
    """The most bytes in a request, a websocket message or a download. A larger request gets 413."""
    max_pixels: int = 1536 * 1024
    """The most pixels in a frame of a result."""
    max_input_pixels: int = 2**25
    """The most pixels in an input image or in a frame of an input video. With a mask the results keep the input's size,
    and this counts all of them."""
    max_frames: int = 401
    """The most frames in a video, or in a world that has no window."""
    max_steps: int = 200
    """The most denoising steps."""
    max_samples: int = 10
    """The most images, videos or chat choices in a request."""
    max_media_tokens: int | None = None
    """The most tokens in one request's forward pass, over all samples. On a CPU, `omni serve` sets it to what fits in
    memory."""
    max_new_tokens: int = 8192
    """The most tokens in a reply."""
    max_texts: int = 256
    """The most prompts in a request for completions, times its `n`."""
    max_embeddings: int | None = None
    """The most texts in a request for embeddings. The default is OpenAI's 2,048, or `max_texts` if you change that."""
    queue_size: int = 64
    """The most requests that are running or waiting. A further one gets 429."""
    idle_seconds: int = 30
    """How long a client may stall while it sends a request or reads a reply. It then gets 408, or its connection is
    closed."""
    max_worlds: int = 8
    """The most worlds that are open at once. On a CPU, `omni serve` lowers it to what fits in memory."""
    world_idle_seconds: int = 60
    """How long a world runs on without a valid message from its client, or a script to follow."""
    keep_seconds: int = 3600
    """How long a finished video job is kept."""
    max_stored_bytes: int = 4 * 2**30
    """The most bytes in all finished jobs. Past it, the key that stores the most loses its oldest job."""

    def __post_init__(self) -> None:
        require_positive({name: value for name, value in vars(self).items() if value is not None})

    def require_texts(self, count: int, *, to_embed: bool) -> None:
        limits, limit = self, "max_texts"
        if to_embed and (self.max_embeddings or self.max_texts == ServerLimits.max_texts):
            limits, limit = replace(self, max_embeddings=self.max_embeddings or _OPENAI_EMBEDDINGS), "max_embeddings"
        limits.require(limit, count, "The number of texts")

    def require(self, limit: str, amount: int, subject: str | Message) -> None:
        most = getattr(self, limit)
        if most is not None and amount > most:
            raise ArgumentError("{} comes to {:,}, and this server allows {:,} ({}).", subject, amount, most, limit)

    def require_plannable(self, arguments: Mapping[str, Any]) -> None:
        """Planning fits the inputs to the stated size, so that is checked before it."""
        self.require("max_pixels", arguments.get("width", 1) * arguments.get("height", 1), _AREA)
        for name in ("num_images_per_prompt", "num_videos_per_prompt"):
            self.require("max_samples", arguments.get(name, 1), Message("`{}`", name))

    def require_room_for(self, plan: "Plan[Any]") -> None:
        request, workload = plan.request, plan.workload
        self.require("max_pixels", workload.width * workload.height, _AREA)
        self.require("max_frames", max(workload.frames, plan.total_frames), Message("`num_frames`"))
        self.require("max_steps", request.num_inference_steps, Message("`num_inference_steps`"))
        self.require("max_media_tokens", plan.tokens, "The number of tokens in all frames and samples")
        window = plan.checkpoint.world and plan.checkpoint.world.window_frames
        if window and request.window_frames > window:  # Memory is planned for the checkpoint's own.
            raise ArgumentError("`window_frames` can be at most {} on this server.", window)
        if request.keeps_size and request.kind == "image":
            self.require("max_input_pixels", plan.output_pixels, Message("`count` times the image's area"))
        elif request.keeps_size:
            subject = Message("Without `size` the result is as large as the input. The area of its frames")
            self.require("max_pixels", request.output_pixels, subject)
