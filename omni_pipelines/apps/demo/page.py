"""The page: a tab for each mode, and what passes between the tabs."""

import html
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_pipelines.spec.extras import require

if TYPE_CHECKING:
    import gradio as gr
else:
    gr = require("gradio", "demo")  # before the other modules of the page import it

from omni_pipelines import Cosmos3Pipeline, Cosmos3WorldPipeline, read_metadata
from omni_pipelines.apps.demo.backend import DemoBackend
from omni_pipelines.apps.demo.games import Games
from omni_pipelines.apps.demo.hosting import GuardedBlocks
from omni_pipelines.apps.demo.limits import DemoLimits
from omni_pipelines.apps.demo.play import PlayTab
from omni_pipelines.apps.demo.restoring import Restored
from omni_pipelines.apps.demo.tab import BROWSER_EVENT, SERVER_EVENT, Tab, tell
from omni_pipelines.apps.demo.uploads import Upload, uploaded_path
from omni_pipelines.apps.pipelines import ABOUT, public_name
from omni_pipelines.apps.sites import Sites
from omni_pipelines.spec.errors import ArgumentError

Updates = dict[Any, Any]  # new values, by component
_SYSTEM_FONTS = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # nothing to fetch
LAUNCH_OPTIONS = {"theme": gr.themes.Default(**_SYSTEM_FONTS), "ssr_mode": False, "footer_links": ["api"]}
_CLEANUP_INTERVAL, _FILE_LIFETIME = 600, 3600  # seconds
_STYLE = Path(__file__).with_name("page.css")
# Gradio recovers from a lost connection by reloading the page, so the browser tab remembers what was typed.
_REMEMBER = "(...values) => sessionStorage.setItem(`omni-inputs-${location.pathname}`, JSON.stringify(values))"
_RECALL = """(...values) => {
    const stored = JSON.parse(sessionStorage.getItem(`omni-inputs-${location.pathname}`));
    return stored?.length === values.length ? stored : values;
}"""
# viewer.js keeps this list, and says in that tab that its render was stopped.
_OPEN_INTERRUPTED_TAB = """() => {
    const [selected] = JSON.parse(sessionStorage.getItem(`omni-unanswered-${location.pathname}`)) ?? [];
    return selected ? {__type__: 'update', selected} : undefined;
}"""
# A button may act on a part of the page that is off screen, or leave the keyboard's focus in a hidden tab.
_SHOW_OPEN_TAB = """async () => {
    await new Promise(requestAnimationFrame);
    const prompt = [...document.querySelectorAll('.omni-page [id$=-prompt]')].find(box => box.offsetParent);
    const hasFocus = document.activeElement.offsetParent;
    if (!hasFocus) document.getElementById(prompt.id.replace('prompt', 'generate')).focus({preventScroll: true});
    prompt.scrollIntoView({behavior: 'smooth'});
}"""


def build_demo(
    pipeline: Cosmos3Pipeline,
    *,
    world: Cosmos3WorldPipeline | None = None,
    limits: DemoLimits | None = None,
    step_cache: Any = "seacache",
    upsample: Any = True,
    allow_hosts: Sequence[str] = (),
    allow_origins: Sequence[str] = (),
    no_auth: bool = False,
) -> "gr.Blocks":
    """A Gradio app on a loaded pipeline's weights. Launch it, or call this inside your own `with gr.Blocks()`.

    Its `launch` refuses requests from other sites and hosts, and limits uploads to 30 MB unless it is given a
    `max_file_size`. To open it to others, with `share=True`, with `server_name` or from a hosted notebook, it needs
    `auth=(user, password)` or `no_auth`.

    Args:
        pipeline: Any Cosmos3 pipeline. A world model gets the Play tab alone.
        world: A world model for a Play tab beside the other tabs.
        limits: What a visitor may ask for. If left out, what suits the model and the machine.
        step_cache: What the page's switch turns on, as `enable_cache` takes it. The switch also fills in a tuned
            file's steps and guidance. A step plan has the switch only on the tab of its mode.
        upsample: Who expands a prompt if the visitor asks, as the pipelines' argument takes it.
        allow_hosts: Names under which a reverse proxy serves the app that you launch.
        allow_origins: Other sites whose pages may send it requests, such as "http://localhost:3000".
        no_auth: Let `launch` open up to others without a password, because your own gateway checks who gets in.
    """
    sites = Sites(allow_hosts, allow_origins)
    if (sites.hosts or sites.origins or no_auth) and gr.context.Context.root_block is not None:
        raise ArgumentError("`allow_hosts`, `allow_origins` and `no_auth` do not apply inside your own Blocks.")
    models = [pipeline] if world is None else [pipeline, world]
    backend = games = None
    for model in models:
        own_limits = limits or DemoLimits.suited_to(model)
        if games is None and model.checkpoint.supports("world"):
            games = Games(Cosmos3WorldPipeline.from_pipe(model), own_limits)
        elif backend is None and games is None:
            backend = DemoBackend(model, own_limits, step_cache, upsample)
        else:
            raise ArgumentError("`world` should be a world model, beside a `pipeline` that is none.")
    blocks = GuardedBlocks(
        sites,
        no_auth=no_auth,
        lacks_guardrail=any(model.config.enable_safety_checker and model.safety_checker is None for model in models),
        title="Cosmos3",
        analytics_enabled=False,
        delete_cache=(_CLEANUP_INTERVAL, _FILE_LIFETIME),
    )
    with blocks:
        _Page(backend, games, public_name(pipeline))
    return blocks


class _Page:
    def __init__(self, backend: DemoBackend | None, games: Games | None, model_name: str) -> None:
        self.backend, self.games = backend, games
        self.tabs: dict[str, Tab] = {}
        about = html.escape(ABOUT.get(model_name, model_name))
        with gr.Column(elem_classes="omni-page"):
            style = f"<style>{_STYLE.read_text(encoding='utf-8')}</style>"
            gr.HTML(f'{style}<h1>Cosmos3</h1><p class="omni-about">{about}</p>', js_on_load=None)
            with gr.Tabs() as self.switch:
                if backend is not None:
                    self._add_tabs(backend)
                if games is not None:
                    with gr.Tab("Play", id="play"):
                        PlayTab(games)
        root = gr.context.Context.root_block  # Inside a caller's own Blocks, that is theirs.
        for tab in self.tabs.values():
            self._wire(tab)
        if self.tabs:
            root.load(outputs=self.switch, js=_OPEN_INTERRUPTED_TAB, **BROWSER_EVENT)
            self._remember_inputs(root)
        root.unload(self._leave)

    def _add_tabs(self, backend: DemoBackend) -> None:
        for mode in backend.pipelines:
            with gr.Tab(mode.title(), id=mode):
                self.tabs[mode] = Tab(backend, mode)

    def _wire(self, tab: Tab) -> None:
        viewer = tab.viewer

        def send_to(mode: str, event: gr.EventData) -> Updates:
            target = self.tabs[mode]
            file = str(viewer.chosen_file(event))
            hint = "Describe the result in the prompt, and press Generate."
            return {self.switch: gr.Tabs(selected=mode), target.form.inputs["image"]: file, target.status: hint}

        self._listen(tab, viewer.component.reuse, lambda event: self._restored(viewer.chosen_file(event)))
        self._listen(tab, tab.saved_file.upload, lambda _, file: self._restored(uploaded_path(file)), tab.saved_file)
        for action, mode in (("animate", "video"), ("rework", "edit")):
            if action in tab.actions:
                self._listen(tab, getattr(viewer.component, action), partial(send_to, mode))

    def _listen(self, tab: Tab, listen: Any, handle: Callable[..., Updates], *uploads: gr.File) -> None:
        """`handle` may set any tab's inputs and status, and open that tab. The `uploads` are cleared afterwards."""

        def handler(event: gr.EventData, *files: Upload) -> Updates:
            try:
                updates = handle(event, *files)
            except (ValueError, OSError) as error:
                updates = {tab.status: tell(error)}
            return updates | dict.fromkeys(uploads)

        outputs = [self.switch, *uploads]
        for other in self.tabs.values():
            outputs += [other.status, *other.form.inputs.values()]
        sent = listen(handler, list(uploads), outputs, preprocess=False, **SERVER_EVENT)
        sent.success(js=_SHOW_OPEN_TAB, **BROWSER_EVENT)
        sent.failure(js=tab.viewer.script_to("explainFailure"), **BROWSER_EVENT)

    def _restored(self, file: Path) -> Updates:
        """For the tab of the mode that made the file."""
        record = read_metadata(file)
        mode = record["pipeline"]
        if mode not in self.tabs:
            raise ValueError(f"That file is from the {mode[:20]} pipeline, which this page does not have.")
        is_edit = mode == "image" and "image" in record["settings"]
        tab = self.tabs["edit" if is_edit else mode]
        restored = Restored(tab.form, record)
        updates = {tab.form.inputs[name]: value for name, value in restored.values.items()}
        return updates | {self.switch: gr.Tabs(selected=tab.mode), tab.status: restored.status()}

    def _remember_inputs(self, root: gr.Blocks) -> None:
        named = [pair for tab in self.tabs.values() for pair in tab.form.inputs.items()]
        inputs = [component for name, component in named if name != "mask_image"]  # Paint is too large to keep.
        changes = [component.change for component in inputs]
        gr.on(changes, inputs=inputs, js=_REMEMBER, trigger_mode="always_last", **BROWSER_EVENT)
        root.load(inputs=inputs, outputs=inputs, js=_RECALL, **BROWSER_EVENT)

    def _leave(self, request: gr.Request) -> None:
        for holder in (self.backend, self.games):
            if holder is not None:
                holder.leave(request.session_hash)
