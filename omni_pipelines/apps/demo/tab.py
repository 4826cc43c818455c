"""One mode's tab: the prompt on top, and below it the results beside the settings."""

import html
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr

from omni_pipelines.apps.demo.form import Form
from omni_pipelines.apps.demo.results import readable, save_samples, summary
from omni_pipelines.apps.demo.routes import add_route
from omni_pipelines.apps.demo.studio import Progress, Studio
from omni_pipelines.apps.demo.uploads import first_frame
from omni_pipelines.apps.demo.viewer import Viewer
from omni_pipelines.media.pixels import to_pil

# The studio queues renders in place of Gradio, so that Stop and error messages never wait.
PAGE_EVENT: dict[str, Any] = {"concurrency_limit": None, "show_progress": "hidden", "api_visibility": "private"}
_LIMITED = ("width", "height", "num_images_per_prompt", "num_frames", "num_inference_steps")
# With the prompt at the top of the window, the progress and the result fit below it, on a phone too.
_SCROLL_TO_PROMPT = "() => document.getElementById('{mode}-prompt').scrollIntoView({{behavior: 'smooth'}})"


class Tab:
    def __init__(self, studio: Studio, mode: str, model_name: str) -> None:
        self.studio, self.mode, self.model_name = studio, mode, model_name
        self.form = Form(studio, mode)
        self.actions = ["reuse", "extend" if mode == "video" else "rework"]  # the buttons under a result
        if mode != "video" and "video" in studio.pipelines:
            self.actions.append("animate")
        with gr.Row(equal_height=True):
            self.form.add_prompt()
            with gr.Column(min_width=220, elem_classes="omni-buttons"), gr.Row():
                self.start = gr.Button("Generate", variant="primary", min_width=100)
                self.stop = gr.Button("Stop", interactive=False, min_width=80)
        with gr.Row():
            with gr.Column(scale=3, min_width=300):
                self.status = gr.Textbox(
                    label="Seed and timings", max_lines=6, interactive=False, elem_id=f"{mode}-status"
                )
                self.viewer = Viewer(mode, self.actions)
            with gr.Column(scale=2, min_width=300):
                self.form.add_settings()
                self.saved_file = gr.File(
                    label="Restore the settings of a saved file", type="binary", height=130, elem_classes="omni-drop"
                )
        if mode != "edit":
            add_route(self.form, model_name)
        self._wire()

    def _wire(self) -> None:
        inputs = self.form.inputs
        asked = [self.start.click, inputs["prompt"].submit]
        outputs = [self.viewer.component, self.status, self.start, self.stop]
        # The listeners of one event run in turn, so the scroll has to come before the render.
        gr.on(asked, None, js=_SCROLL_TO_PROMPT.format(mode=self.mode), api_visibility="private")
        gr.on(asked, self._generate, list(inputs.values()), outputs, **PAGE_EVENT)
        if "extend" in self.actions:
            self.viewer.component.extend(self._extend, list(inputs.values()), outputs, **PAGE_EVENT)
        self.stop.click(self._halt, concurrency_limit=None, api_name=f"stop_{self.mode}")

        limited = [inputs[name] for name in _LIMITED if name in inputs]
        changes = [number.change for number in limited]
        gr.on(changes, self._notice, limited, self.form.notice, trigger_mode="always_last", **PAGE_EVENT)
        if "image" in inputs:
            inputs["image"].change(self._show_frame, inputs["image"], [self.form.frame, self.status], **PAGE_EVENT)
        if switch := inputs.get("is_instruction"):
            sampling = [inputs["num_inference_steps"], inputs["guidance_scale"]]
            switch.input(self.studio.edit_sampling, switch, sampling, **PAGE_EVENT)

    def _generate(self, request: gr.Request, *values: Any) -> Iterator[list[Any]]:
        yield from self._render(request, lambda: self.form.arguments(values))

    def _extend(self, request: gr.Request, event: gr.EventData, *values: Any) -> Iterator[list[Any]]:
        def read_arguments() -> dict[str, Any]:
            return self.studio.extending(self.viewer.chosen_file(event), self.form.arguments(values))

        yield from self._render(request, read_arguments)

    def _render(self, request: gr.Request, read_arguments: Callable[[], dict[str, Any]]) -> Iterator[list[Any]]:
        try:
            arguments = read_arguments()
            yield [gr.skip(), "Starting", *self._buttons(running=True)]
            for update in self.studio.render(request.session_hash, self.mode, arguments):
                if isinstance(update, Progress):
                    previews = self.viewer.previews(update.previews) if update.previews else gr.skip()
                    # Gradio's page patches each update into the one before, which it may not have shown yet.
                    # Skipping the buttons here could erase their change, and leave Stop disabled.
                    yield [previews, update.status, *self._buttons(running=True)]
                else:
                    output = update
            with TemporaryDirectory() as folder:
                shown = self.viewer.results(save_samples(self.mode, output, self.model_name, Path(folder)), output)
            status = "\n".join([summary(output), *self.studio.cautions(self.mode, arguments)])
        except InterruptedError:
            shown, status = self.viewer.previews(), "Stopped."
        except Exception as error:
            shown, status = self.viewer.previews(), tell(error)
        yield [shown, status, *self._buttons(running=False)]

    def _buttons(self, *, running: bool) -> list[Any]:
        return [gr.update(interactive=not running), gr.update(interactive=running)]

    async def _halt(self, request: gr.Request) -> None:
        """It is async so that it runs even when renders hold all of Gradio's threads."""
        self.studio.stop(request.session_hash, self.mode)

    def _notice(self, *numbers: int | None) -> str:
        """What is wrong with the size or the counts, as they are typed."""
        given = dict(zip((name for name in _LIMITED if name in self.form.inputs), numbers, strict=True))
        try:
            arguments = self.studio.checked(self.mode, given | {"prompt": "any"})
        except ValueError as error:
            return readable(error)
        return " ".join(self.studio.cautions(self.mode, arguments))

    def _show_frame(self, data: bytes | None) -> list[Any]:
        hidden = gr.update(value=None, visible=False)
        if data is None:
            return [hidden, gr.skip()]
        try:
            frame = self.form.picture_to_edit(data) if self.mode == "edit" else first_frame(data)
        except ValueError as error:
            return [hidden, tell(error)]
        (picture,) = to_pil(frame[None])
        if self.mode != "edit":
            picture.thumbnail((512, 512))
        return [gr.update(value=picture, visible=True), ""]


def tell(error: Exception) -> str:
    """Shows the error as a toast, which screen readers announce, and returns its text."""
    message = readable(error)
    gr.Warning(html.escape(message), title="Not done")
    return message
