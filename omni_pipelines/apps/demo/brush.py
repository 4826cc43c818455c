"""The editing tab's brush, with which a visitor marks what is to be redrawn. brush.js is its other half.

Gradio's own editor treats the image as one more layer, which its Undo and its bin remove.
"""

import base64
import io
import json

import gradio as gr
from PIL import Image

from omni_pipelines.apps.demo.widgets import data_url, message, widget

_LONGEST_SIDE = 1024  # of the canvas, in pixels


def brush_component() -> gr.HTML:
    return widget("brush", {"longestSide": _LONGEST_SIDE}, elem_id="edit-brush")


def with_image(image: Image.Image | None) -> str:
    """The brush's value that shows another image, or none, without any paint."""
    return message(image=image and data_url(image, _LONGEST_SIDE))


def without_paint() -> str:
    """The brush's value that clears the paint and keeps the image."""
    return message()


def painted_mask(value: str | None, height: int, width: int) -> Image.Image | None:
    """An opaque mask: white where the visitor has painted, and black elsewhere. None if nothing is painted."""
    paint = json.loads(value or "{}").get("paint")
    if not paint:
        return None
    with Image.open(io.BytesIO(base64.b64decode(paint)), formats=["PNG"]) as layer:
        if max(layer.size) > _LONGEST_SIDE:
            raise ValueError(f"The painted part should be at most {_LONGEST_SIDE} pixels wide and high.")
        coverage = layer.getchannel("A").resize((width, height), Image.Resampling.BILINEAR)
    mask = coverage.point(lambda alpha: 255 if alpha >= 128 else 0)
    return mask if mask.getbbox() else None
