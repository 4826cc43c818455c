"""The editing tab's brush, with which a visitor marks what is to be redrawn."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
from PIL import Image

_PAINT = "#ff2d95"  # unlike any colour that is common in pictures


def brush_component() -> Any:
    """It only shows the picture. That is uploaded as a file, so that the package's own reader opens it."""
    return gr.ImageEditor(
        label="Paint what to redraw",
        type="pil",
        format="png",
        sources=(),
        transforms=(),
        layers=False,
        brush=gr.Brush(colors=[_PAINT], color_mode="fixed"),
        buttons=[],
        height=420,
        visible=False,
        elem_id="edit-brush",
    )


def painted_mask(value: Mapping[str, Any] | None, height: int, width: int) -> Image.Image | None:
    """White where the visitor has painted, or None if that is nowhere."""
    layers = (value or {}).get("layers")
    if not layers:
        return None
    mask = layers[0].getchannel("A").resize((width, height), Image.Resampling.BILINEAR)
    return mask if mask.getextrema() != (0, 0) else None
