"""The page: a tab for each mode, and what passes between the tabs."""

import html
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_pipelines.spec.extras import require

if TYPE_CHECKING:
    import gradio as gr
else:
    gr = require("gradio", "demo")  # before the other modules of the page import it

from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.demo.studio import Studio
from omni_pipelines.apps.demo.tab import PAGE_EVENT, Tab, tell
from omni_pipelines.apps.demo.uploads import saved_record
from omni_pipelines.apps.pipelines import ABOUT_MINI
from omni_pipelines.apps.visitors import public_name

_SYSTEM_FONTS = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # nothing to fetch
LAUNCH_OPTIONS = {"theme": gr.themes.Default(**_SYSTEM_FONTS), "ssr_mode": False, "footer_links": ["api"]}
_KEEP_FILES = (600, 3600)  # seconds: the cleanup interval, and the age at which a file is deleted
_STYLE = Path(__file__).with_name("page.css")
# Gradio recovers from a lost connection by reloading the page, so the browser tab remembers what was typed.
_REMEMBER = "(...values) => sessionStorage.setItem(`omni-inputs-${location.pathname}`, JSON.stringify(values))"
_RECALL = """(...values) => {
    const stored = JSON.parse(sessionStorage.getItem(`omni-inputs-${location.pathname}`));
    return stored?.length === values.length ? stored : values;
}"""


def build_demo(
    pipeline: Any, *, limits: DemoLimits | None = None, step_cache: Any = "seacache", upsample: Any = True
) -> "gr.Blocks":
    """A Gradio app on a loaded pipeline's weights. Launch it, or call this inside your own `with gr.Blocks()`.

    Args:
        limits: What a visitor may ask for. If left out, what suits the model and the machine.
        step_cache: What the page's switch turns on, as `enable_cache` takes it.
        upsample: Who expands a prompt if the visitor asks, as the pipelines' argument takes it.
    """
    studio = Studio(pipeline, limits or DemoLimits.suited_to(pipeline), step_cache, upsample)
    with gr.Blocks(title="Cosmos3", analytics_enabled=False, delete_cache=_KEEP_FILES) as blocks:
        _Page(studio, public_name(pipeline))
    return blocks


class _Page:
    def __init__(self, studio: Studio, model_name: str) -> None:
        self.studio, self.model_name = studio, model_name
        self.tabs: dict[str, Tab] = {}
        about = html.escape(ABOUT_MINI if model_name == "mini" else model_name)
        with gr.Column(elem_classes="omni-page"):
            style = f"<style>{_STYLE.read_text(encoding='utf-8')}</style>"
            gr.HTML(f'{style}<h1>Cosmos3</h1><p class="omni-about">{about}</p>', js_on_load=None)
            with gr.Tabs() as self.switch:
                for mode in studio.pipelines:
                    with gr.Tab(mode.title(), id=mode, render_children=True):
                        self.tabs[mode] = Tab(studio, mode, model_name)
        for tab in self.tabs.values():
            self._wire(tab)
        root = gr.context.Context.root_block  # Inside a caller's own Blocks, that is theirs.
        self._remember_inputs(root)
        root.unload(self._leave)

    def _wire(self, tab: Tab) -> None:
        def send_to(mode: str) -> Callable[[gr.EventData], Any]:
            def send(event: gr.EventData) -> Any:
                try:
                    file = tab.viewer.chosen_file(event)
                except ValueError as error:
                    return {tab.status: tell(error)}
                return {self.switch: gr.Tabs(selected=mode), self.tabs[mode].form.inputs["image"]: str(file)}

            return send

        def reuse(event: gr.EventData) -> Any:
            try:
                return self._restored(saved_record(tab.viewer.chosen_file(event).read_bytes()))
            except ValueError as error:
                return {tab.status: tell(error)}

        def restore(data: bytes) -> Any:
            try:
                return self._restored(saved_record(data)) | {tab.saved_file: None}
            except ValueError as error:
                return {tab.status: tell(error), tab.saved_file: None}

        everything = [self.switch, tab.saved_file]
        for other in self.tabs.values():
            everything += [other.status, *other.form.inputs.values()]
        tab.viewer.component.reuse(reuse, None, everything, **PAGE_EVENT)
        tab.saved_file.upload(restore, tab.saved_file, everything, **PAGE_EVENT)
        if "animate" in tab.actions:
            tab.viewer.component.animate(send_to("video"), None, everything, **PAGE_EVENT)
        if "rework" in tab.actions:
            tab.viewer.component.rework(send_to("edit"), None, everything, **PAGE_EVENT)

    def _restored(self, record: Mapping[str, Any]) -> dict[Any, Any]:
        """New values, by component, for the tab of the record's mode."""
        if record["pipeline"] not in self.tabs:
            raise ValueError(
                f"That file is from the {record['pipeline'][:20]} pipeline, which this page does not have."
            )
        is_edit = record["pipeline"] == "image" and "image" in record["settings"]
        tab = self.tabs["edit" if is_edit else record["pipeline"]]
        values, missing = tab.form.values_for(record)
        if record.get("model") != self.model_name:
            missing.append("model")
        status = "The settings are restored"
        if missing:
            status += f", except for these, so the result may differ: {', '.join(missing)}"
        updates = {tab.form.inputs[name]: value for name, value in values.items()}
        return updates | {self.switch: gr.Tabs(selected=tab.mode), tab.status: f"{status}."}

    def _remember_inputs(self, root: Any) -> None:
        named = [pair for tab in self.tabs.values() for pair in tab.form.inputs.items()]
        inputs = [component for name, component in named if name != "mask_image"]  # Paint is too large to keep.
        changes = [component.change for component in inputs]
        gr.on(changes, None, inputs, js=_REMEMBER, trigger_mode="always_last", api_visibility="private")
        root.load(None, inputs, inputs, js=_RECALL, api_visibility="private")

    def _leave(self, request: gr.Request) -> None:
        self.studio.leave(request.session_hash)
