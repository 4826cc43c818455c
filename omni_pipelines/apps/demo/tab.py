"""One mode's tab: the prompt on top, and below it the results beside the settings."""

import html
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
from PIL import Image

from omni_pipelines import read_metadata
from omni_pipelines.apps.demo import brush
from omni_pipelines.apps.demo.backend import DemoBackend, Progress
from omni_pipelines.apps.demo.form import Form
from omni_pipelines.apps.demo.results import readable, save_samples, summary
from omni_pipelines.apps.demo.routes import add_route
from omni_pipelines.apps.demo.uploads import Upload, first_frame, upload_component
from omni_pipelines.apps.demo.viewer import Viewer
from omni_pipelines.apps.pipelines import cautions
from omni_pipelines.media.pixels import to_pil

BROWSER_EVENT: dict[str, Any] = {"fn": None, "api_visibility": "private"}  # It runs only its `js`.
SERVER_EVENT: dict[str, Any] = {
    "concurrency_limit": None,  # The engine queues renders in place of Gradio, so that Stop and errors never wait.
    "show_progress": "hidden",
    "api_visibility": "private",
}
_LIMITED = ("width", "height", "num_images_per_prompt", "num_frames", "num_inference_steps")
_UNUSED_BY_EXTEND = ("image", "width", "height")


class Tab:
    def __init__(self, backend: DemoBackend, mode: str) -> None:
        self.backend = backend
        self.mode = mode
        self.form = Form(backend, mode)
        self.actions = ["reuse", "extend" if mode == "video" else "rework"]  # the buttons under a result
        if mode != "video" and "video" in backend.pipelines:
            self.actions.append("animate")
        with gr.Row(equal_height=True):
            self.form.add_prompt()
            with gr.Column(min_width=220, elem_classes="omni-buttons"), gr.Row():
                self.start = gr.Button("Generate", variant="primary", min_width=100, elem_id=f"{mode}-generate")
                self.stop = gr.Button("Stop", min_width=80, elem_id=f"{mode}-stop")
        with gr.Row():
            with gr.Column(scale=3, min_width=300):
                self.status = gr.Textbox(
                    label="Seed and timings", max_lines=6, interactive=False, elem_id=f"{mode}-status"
                )
                self.viewer = Viewer(mode, self.actions)
            with gr.Column(scale=2, min_width=300):
                self.form.add_settings()
                self.saved_file = upload_component("Restore the settings of a saved file")
        if mode != "edit":
            add_route(self.form)
        self._wire_renders()
        self._wire_settings()

    def _wire_renders(self) -> None:
        viewer = self.viewer
        inputs = self.form.inputs
        gr.on([self.start.click, inputs["prompt"].submit], js=viewer.script_to("generate"), **BROWSER_EVENT)
        viewer.component.say(outputs=self.status, js=viewer.script_for_status(), **BROWSER_EVENT)
        self.stop.click(self._halt, concurrency_limit=None, api_name=f"stop_{self.mode}")
        self._render_on(viewer.component.generate, inputs, lambda given, _: self.form.arguments(given))
        if "extend" in self.actions:
            used = {name: component for name, component in inputs.items() if name not in _UNUSED_BY_EXTEND}
            self._render_on(viewer.component.extend, used, self._extending)

    def _render_on(self, listen: Any, inputs: dict[str, Any], arguments_for: Callable[..., dict[str, Any]]) -> None:
        def render(request: gr.Request, event: gr.EventData, *values: Any) -> Iterator[list[Any]]:
            try:
                arguments = arguments_for(self.form.read(inputs, values), event)
                yield from self._updates(request.session_hash, arguments)
            except InterruptedError:
                yield [self.viewer.ended(), "Stopped."]
            except Exception as error:
                yield [self.viewer.ended(), tell(error)]

        outputs = [self.viewer.component, self.status]
        # The viewer lets one render through at a time, and waits for its end. So Gradio must not drop any.
        sent = listen(render, list(inputs.values()), outputs, preprocess=False, trigger_mode="multiple", **SERVER_EVENT)
        sent.failure(js=self.viewer.script_to("finish", "explainFailure"), **BROWSER_EVENT)

    def _wire_settings(self) -> None:
        inputs = self.form.inputs
        limited = [inputs[name] for name in _LIMITED if name in inputs]
        changes = [number.change for number in limited]
        gr.on(changes, self._notice, limited, self.form.notice, trigger_mode="always_last", **SERVER_EVENT)
        if upload := inputs.get("image"):
            upload.change(self._show_upload, upload, [self.form.frame, self.status], preprocess=False, **SERVER_EVENT)
            upload.clear(outputs=self.status, js="() => ''", **BROWSER_EVENT)  # It may be about that file.
        switches = [inputs[name] for name in ("cached", "is_instruction") if name in inputs]
        steps = inputs["num_inference_steps"]
        usual_steps = partial(self.backend.usual_steps, self.mode)
        usual_guidance = partial(self.backend.usual_guidance, self.mode)
        if "num_inference_steps" in self.backend.tuned:
            inputs["cached"].input(usual_steps, switches, steps, **SERVER_EVENT)
        if "guidance_scale" in self.backend.tuned:
            inputs["cached"].input(usual_guidance, switches, inputs["guidance_scale"], **SERVER_EVENT)
        if switch := inputs.get("is_instruction"):
            switch.input(usual_steps, switches, steps, **SERVER_EVENT)
            switch.input(usual_guidance, switches, inputs["guidance_scale"], **SERVER_EVENT)

    def _extending(self, given: dict[str, Any], event: gr.EventData) -> dict[str, Any]:
        video = self.viewer.chosen_file(event)
        return self.backend.extending(video, read_metadata(video)["settings"], self.form.arguments(given))

    def _updates(self, visitor: str, arguments: dict[str, Any]) -> Iterator[list[Any]]:
        """The viewer's and the status box's values, from the start of a render to its result."""
        plan = self.backend.plan(self.mode, arguments, visitor)
        for update in self.backend.render(self.mode, plan):
            if isinstance(update, Progress):
                yield [self.viewer.progress(update.previews), update.status]
            else:
                output = update
        status = "\n".join([summary(output), *cautions(plan)])
        with TemporaryDirectory() as folder:
            shown = self.viewer.finished(save_samples(self.mode, output, Path(folder)), output, status)
        yield [shown, status]

    async def _halt(self, request: gr.Request) -> None:
        """It is async so that it runs even when renders hold all of Gradio's threads."""
        self.backend.stop(request.session_hash, self.mode)

    def _notice(self, *numbers: int | None) -> str:
        """What is wrong with the size or the counts, as they are typed."""
        given = dict(zip((name for name in _LIMITED if name in self.form.inputs), numbers, strict=True))
        try:
            plan = self.backend.plan_of_numbers(self.mode, given)
        except ValueError as error:
            return readable(error)
        return " ".join(cautions(plan))

    def _show_upload(self, upload: Upload | None) -> list[Any]:
        if upload is None:
            return [self._showing(None), gr.skip()]
        try:
            frame = self.form.image_to_edit(upload) if self.mode == "edit" else first_frame(upload)
        except (ValueError, OSError) as error:
            return [self._showing(None), tell(error)]
        (image,) = to_pil(frame[None])
        return [self._showing(image), gr.skip()]

    def _showing(self, image: Image.Image | None) -> Any:
        if self.mode == "edit":
            return brush.with_image(image)
        if image is not None:
            image.thumbnail((512, 512))
        return gr.update(value=image, visible=image is not None)


def tell(error: Exception) -> str:
    """Shows the error as a toast, which screen readers announce, and returns its text."""
    message = readable(error)
    gr.Warning(html.escape(message), title="Not done")
    return message
