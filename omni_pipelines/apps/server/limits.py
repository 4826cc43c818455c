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
    """In a request, a websocket message or a download."""
    max_pixels: int = 1536 * 1024
    """In a frame of a result."""
    max_input_pixels: int = 2**25
    """In an input image, and in all of a request's results that keep its size."""
    max_frames: int = 401
    max_steps: int = 200
    max_samples: int = 10
    """Images, videos or answers in a request."""
    max_media_tokens: int | None = None
    """In one request's forward pass, over all samples. On a CPU, `omni serve` sets it to what fits in memory."""
    max_new_tokens: int = 8192
    max_texts: int = 256
    """In a request for completions."""
    max_embeddings: int | None = None
    """Texts in a request for embeddings. OpenAI's 2,048, unless `max_texts` is changed, which then holds here too."""
    queue_size: int = 64
    """Requests that are running or waiting."""
    idle_seconds: int = 30
    """For which a client may stall while it sends a request or reads a reply."""
    max_worlds: int = 8
    """That are open at once. On a CPU, `omni serve` lowers it to what fits in memory."""
    world_idle_seconds: int = 60
    """For which a world runs on without a message from its client, or a script to follow."""
    keep_seconds: int = 3600
    """For which a finished job is kept."""
    max_stored_bytes: int = 4 * 2**30
    """Of all finished jobs. Past it, the caller that stores the most loses its oldest."""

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
