"""The API for `gradio_client`: /image and /video. They take the page's inputs, and return plain files."""

import html
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr

from omni_pipelines.apps.demo.backend import Progress
from omni_pipelines.apps.demo.form import Form
from omni_pipelines.apps.demo.results import readable, save_samples, summary


def add_route(form: Form) -> None:
    """Gradio describes a route by components, so it gets some that are never shown."""
    if form.mode == "image":
        media = [gr.Gallery(label="Images", format="jpeg", visible=False)]
    else:
        media = [gr.Video(label="Video", visible=False), gr.Image(label="Preview", format="jpeg", visible=False)]
    status = gr.Textbox(label="Seed and timings", visible=False)
    inputs = form.inputs | {
        "seed": gr.Number(-1, precision=0, label="Seed (-1: any)", visible=False),
        # A client sends a component's value for what its caller leaves out, and these two defaults depend on `cached`.
        "num_inference_steps": gr.Number(None, precision=0, label="Steps", visible=False),
        "guidance_scale": gr.Number(None, label="Guidance", visible=False),
    }

    def generate(request: gr.Request, *values: Any) -> Iterator[list[Any]]:
        try:
            yield from _updates(form, request.session_hash, form.arguments(form.read(inputs, values)))
        except InterruptedError:
            yield [*(None for _ in media), "Stopped."]
        except Exception as error:
            raise gr.Error(html.escape(readable(error)), print_exception=False) from None

    # Gradio takes the parameters' names from the signature, and which of the empty inputs may be left out.
    kind = Parameter.POSITIONAL_OR_KEYWORD
    required = [Parameter("request", kind), Parameter("prompt", kind)]
    optional = [Parameter(name, kind, default=None) for name in inputs if name != "prompt"]
    generate.__signature__ = Signature(required + optional)  # type: ignore[attr-defined]
    gr.Button(visible=False).click(
        generate, list(inputs.values()), [*media, status], preprocess=False, concurrency_limit=None, api_name=form.mode
    )


def _updates(form: Form, visitor: str, arguments: dict[str, Any]) -> Iterator[list[Any]]:
    is_image = form.mode == "image"
    plan = form.backend.plan(form.mode, arguments, visitor)
    for update in form.backend.render(form.mode, plan):
        if isinstance(update, Progress):
            first_preview = update.previews[0] if update.previews else None
            yield [update.previews, update.status] if is_image else [None, first_preview, update.status]
            continue
        assert update.seeds is not None
        text = "\n".join([summary(update), *(update.captions or ())])
        with TemporaryDirectory() as folder:  # Gradio copies the files to its own cache.
            files = [str(path) for path in save_samples(form.mode, update, Path(folder))]
            captioned = [(file, f"seed {seed}") for file, seed in zip(files, update.seeds, strict=True)]
            yield [captioned, text] if is_image else [files[0], None, text]
