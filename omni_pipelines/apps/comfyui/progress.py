"""ComfyUI's progress bar, previews and Cancel button, for one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy import model_management
from comfy.cli_args import LatentPreviewMethod, args
from comfy.utils import ProgressBar
from torch import Tensor

from omni_pipelines import Cosmos3Pipeline
from omni_pipelines.apps.previews import Previewer


class _Interrupt:
    """ComfyUI's flag, in the place of a `threading.Event`."""

    def is_set(self) -> bool:
        return model_management.processing_interrupted()


@contextmanager
def cancellable() -> Iterator[_Interrupt]:
    """Yields a call's `cancel`. ComfyUI tells an interrupt from a failure by its own exception."""
    try:
        yield _Interrupt()
    except InterruptedError:
        model_management.throw_exception_if_processing_interrupted()
        raise


def progress_arguments(pipeline: Cosmos3Pipeline, steps: int) -> dict[str, Any]:
    """The arguments with which a call reports each step. Previews follow ComfyUI's own setting."""
    bar, previewer = ProgressBar(steps), Previewer(pipeline)
    shows_previews = args.preview_method != LatentPreviewMethod.NoPreviews

    def on_step(pipeline: Any, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> None:
        images = previewer(tensors["denoised"][:1]) if shows_previews else None
        preview = ("JPEG", images[0], args.preview_size) if images else None
        bar.update_absolute(bar.current + 1, preview=preview)  # `step` starts again with each chunk of a long video.

    return {
        "callback_on_step_end": on_step,
        "callback_on_step_end_tensor_inputs": ["denoised"] if shows_previews else [],
    }
