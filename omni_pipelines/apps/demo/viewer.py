"""The part of a tab that starts renders, and shows previews and this visit's results. viewer.js is its other half.

The browser keeps the results, so they outlast the reload with which Gradio recovers from a lost connection.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import gradio as gr
from PIL import Image

from omni_pipelines.apps.demo.backend import Output
from omni_pipelines.apps.demo.widgets import data_url, message, widget


class Viewer:
    """Its methods make the messages that viewer.js takes.

    `component` has an event for each of `actions`, and the events `generate` and `say`, which is for a new status.
    """

    def __init__(self, mode: str, actions: Sequence[str]) -> None:
        self.mode = mode
        self.component = widget("viewer", {"mode": mode, "actions": actions}, elem_id=f"{mode}-viewer")

    def script_to(self, *commands: str) -> str:
        """A listener's JavaScript that runs some of viewer.js's `COMMANDS`."""
        event = f"new CustomEvent('omni-{self.mode}', {{detail: {json.dumps(commands)}}})"
        return f"() => {{ document.dispatchEvent({event}) }}"

    def script_for_status(self) -> str:
        """A listener's JavaScript that returns the text of the last `say`."""
        return f"() => document.querySelector('#{self.mode}-viewer .omni-viewer').dataset.status"

    def progress(self, previews: Sequence[Image.Image] | None) -> str:
        return message(previews=[data_url(preview) for preview in previews or ()])

    def ended(self) -> str:
        """The render gave no result, so the last one is shown again."""
        return message(isDone=True)

    def finished(self, files: Sequence[Path], output: Output, status: str) -> str:
        assert output.settings is not None
        width, height = (output.frames[0] if self.mode == "video" else output.images)[0].size
        captions: Sequence[str | None] = output.captions or [None] * len(files)
        results = [
            {
                "path": self.component.move_resource_to_block_cache(file),
                "name": file.name,
                "prompt": settings["prompt"],
                "seed": str(settings["seed"]),  # JavaScript's numbers end at 2**53.
                "caption": caption,
                "width": width,
                "height": height,
            }
            for file, settings, caption in zip(files, output.settings, captions, strict=True)
        ]
        return message(isDone=True, render={"results": results, "status": status})

    def chosen_file(self, event: gr.EventData) -> Path:
        """The result whose button was pressed. The browser names it, so it has to be one that we made."""
        path = event._data.get("path")
        if not isinstance(path, str) or path not in self.component.temp_files or not Path(path).is_file():
            raise ValueError("That result has expired. Generate it again, or upload a copy that you downloaded.")
        return Path(path)
