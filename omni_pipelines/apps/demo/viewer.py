"""The part of a tab that shows previews, results and this visit's earlier results. viewer.js is its other half.

The browser keeps the results, so they outlast the reload with which Gradio recovers from a lost connection.
"""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import gradio as gr
from PIL import Image

_HERE = Path(__file__).parent
_TEMPLATE = '<div class="omni-viewer"></div>'


class Viewer:
    """Its methods make the messages that viewer.js takes. `component` has an event for each of `actions`."""

    def __init__(self, mode: str, actions: Sequence[str]) -> None:
        options = json.dumps({"mode": mode, "actions": actions})
        script = f"const options = {options};\n{(_HERE / 'viewer.js').read_text(encoding='utf-8')}"
        self.component = gr.HTML(html_template=_TEMPLATE, js_on_load=script, apply_default_css=False)

    def previews(self, pictures: Sequence[Image.Image] = ()) -> str:
        """Without pictures, the last result is shown again."""
        return _message(previews=[_data_address(picture) for picture in pictures])

    def results(self, files: Sequence[Path], output: Any) -> str:
        captions = output.captions or [None] * len(files)
        results = []
        for file, settings, caption in zip(files, output.settings, captions, strict=True):
            path = self.component.move_resource_to_block_cache(file)
            facts = {name: settings[name] for name in ("prompt", "seed", "width", "height")}
            results.append(facts | {"path": path, "name": file.name, "seed": str(facts["seed"]), "caption": caption})
        return _message(results=results)

    def chosen_file(self, event: gr.EventData) -> Path:
        """The result whose button was pressed. The browser names it, so it has to be one that we made."""
        path = event._data.get("path")
        if not isinstance(path, str) or path not in self.component.temp_files or not Path(path).is_file():
            raise ValueError("The server no longer has that result. Results are kept for an hour.")
        return Path(path)


def _message(**content: Any) -> str:
    return json.dumps({"id": uuid4().hex, **content})  # Gradio passes on a value only if it has changed.


def _data_address(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
