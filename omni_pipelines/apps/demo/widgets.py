"""What the page's own components have in common. Each is a script that takes JSON messages as its value."""

import base64
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import gradio as gr
from PIL import Image

_HERE = Path(__file__).parent


def widget(name: str, options: Mapping[str, Any], **settings: Any) -> gr.HTML:
    """A component that runs NAME.js, after widgets.js and with `options` defined."""
    scripts = [(_HERE / file).read_text(encoding="utf-8") for file in ("widgets.js", f"{name}.js")]
    script = "\n".join([f"const options = {json.dumps(options)};", *scripts])
    template = f'<div class="omni-{name}"></div>'
    return gr.HTML(html_template=template, js_on_load=script, apply_default_css=False, **settings)


def message(**content: Any) -> str:
    return json.dumps({"id": uuid4().hex, **content})  # Gradio passes on a value only if it has changed.


def data_url(image: Image.Image, longest_side: int = 512) -> str:
    small = image.copy()
    small.thumbnail((longest_side, longest_side))
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
