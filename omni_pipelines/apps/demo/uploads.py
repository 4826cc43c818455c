"""Reads visitors' files with the package's own readers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr
from torch import Tensor

from omni_pipelines.media.read import read_image

Upload = Mapping[str, Any]  # a file input's value, whose "path" Gradio has checked to be an upload's


def upload_component(label: str) -> gr.File:
    """Gradio's own image input fails silently on HEIC and damaged files, and turns 16 bits white.

    Listen with `preprocess=False`. Otherwise Gradio opens the file first, and fails without a word if it has expired.
    """
    return gr.File(label=label, height=130, elem_classes="omni-drop")


def uploaded_path(upload: Upload) -> Path:
    path = Path(upload["path"])
    if not path.is_file():
        raise ValueError("The uploaded file has expired. Upload it again, or remove it.")
    return path


def read_upload(upload: Upload) -> Tensor:
    """[3, height, width], from 0 to 255."""
    return read_image(uploaded_path(upload))


def first_frame(upload: Upload) -> Tensor:
    """[3, height, width], as uint8 or from 0 to 1."""
    frame = read_upload(upload)
    return frame / 255 if frame.is_floating_point() else frame
