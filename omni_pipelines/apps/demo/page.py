"""The page: a tab for each mode, wired to a `Studio`."""

import html
import logging
from collections.abc import Iterator
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from omni_models.runtime.memory import is_out_of_memory
from omni_pipelines.apps.demo.studio import DemoLimits, Progress, StoppedError, Studio
from omni_pipelines.apps.pipelines import ABOUT_MINI
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.modes import suffixes_of

if TYPE_CHECKING:
    import gradio as gr
else:
    gr = require("gradio", "demo")

_SYSTEM_FONTS = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # nothing to fetch
LAUNCH_OPTIONS = {"theme": gr.themes.Default(**_SYSTEM_FONTS), "ssr_mode": False, "footer_links": ["api"]}
EXAMPLES = {
    "image": [
        "A red cube on a white table, studio lighting.",
        "A blue sphere on the left and a yellow cone on the right of a wooden table",
        "A purple cylinder on a black table",
    ],
    "video": ["A blue sphere moving left on a wooden table", "An orange cube slides to the right on a black table"],
}
_KEEP_FILES = (600, 3600)  # seconds: the cleanup interval, and the age at which a file is deleted


def build_demo(
    pipeline: Any, *, limits: DemoLimits | None = None, step_cache: Any = "seacache", upsample: Any = True
) -> "gr.Blocks":
    """A Gradio app on a loaded pipeline's weights. Launch it, or call this inside your own `with gr.Blocks()`.

    Args:
        limits: What a visitor may ask for.
        step_cache: What the page's switch turns on, as `enable_cache` takes it.
        upsample: Who expands a prompt if the visitor asks, as the pipelines' argument takes it.
    """
    studio = Studio(pipeline, limits or DemoLimits(), step_cache, upsample)
    name = pipeline.name_or_path or "Cosmos3"
    if Path(name).expanduser().is_dir():  # Do not show the server's paths to visitors.
        name = f"./{Path(name).resolve().name}"

    def leave(request: gr.Request) -> None:
        studio.leave(request.session_hash)

    with gr.Blocks(title="Cosmos3", analytics_enabled=False, delete_cache=_KEEP_FILES) as page:
        about = ABOUT_MINI if name == "mini" else name
        gr.HTML(f"<h1>Cosmos3</h1><p>{html.escape(about)}</p>")
        with gr.Tabs():
            for mode in studio.pipelines:
                with gr.Tab(mode.title()):
                    _tab(studio, mode, name)
        gr.context.Context.root_block.unload(leave)  # Inside a caller's own Blocks, the root is not `page`.
    return page


def _tab(studio: Studio, mode: str, model_name: str) -> None:
    with gr.Row():
        with gr.Column():
            inputs, (start, stop) = _controls(studio, mode)
        with gr.Column():
            if mode == "image":
                results = [gr.Gallery(label="Images", format="jpeg", object_fit="contain", preview=True, height=480)]
            else:
                preview = gr.Image(label="Preview", format="jpeg", interactive=False, visible=False, height=480)
                results = [gr.Video(label="Clip", autoplay=True, loop=True, interactive=False, height=480), preview]
            status = gr.Textbox(label="Seed and timings", lines=2, max_lines=8, interactive=False)

    def generate(request: gr.Request, *values: Any) -> Iterator[list[Any]]:
        by_name = dict(zip(inputs, values, strict=True))
        yield from _updates(studio, request.session_hash, mode, by_name, model_name)

    # Gradio takes the API's parameter names from the signature.
    named = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("request", *inputs)]
    generate.__signature__ = Signature(named)  # type: ignore[attr-defined]

    # This is async so that it runs even when renders hold all of Gradio's threads.
    async def halt(request: gr.Request) -> None:
        studio.stop(request.session_hash)

    # The studio queues requests in place of Gradio, so that Stop also reaches a request that is still waiting.
    wiring = {"inputs": list(inputs.values()), "outputs": [*results, status], "concurrency_limit": None}
    gr.on([start.click, inputs["prompt"].submit], generate, **wiring, show_progress="hidden", api_name=mode)
    stop.click(halt, concurrency_limit=None, api_name=f"stop_{mode}")


def _controls(studio: Studio, mode: str) -> tuple[dict[str, Any], tuple[Any, Any]]:
    """The inputs by their argument's name, and the two buttons."""
    defaults, limits = studio.defaults[mode], studio.limits
    whole = partial(gr.Number, precision=0, min_width=90)
    inputs = {
        "prompt": gr.Textbox(label="Prompt", placeholder=EXAMPLES[mode][0], max_lines=12, elem_id=f"{mode}-prompt")
    }
    with gr.Row():
        buttons = gr.Button("Generate", variant="primary"), gr.Button("Stop")
    if mode == "video":
        inputs["image"] = gr.Image(
            label="First frame (optional)", type="pil", image_mode="RGBA", sources=["upload"], height=160
        )
    with gr.Row():
        inputs["seed"] = whole(-1, label="Seed (-1: any)", min_width=130)
        inputs["width"] = whole(defaults["width"], label="Width")
        inputs["height"] = whole(defaults["height"], label="Height")
        if mode == "image":
            inputs["num_images_per_prompt"] = whole(1, label="Images")
        else:
            inputs["num_frames"] = whole(defaults["num_frames"], label="Frames")
    with gr.Row():
        steps = min(defaults["num_inference_steps"], limits.max_steps)
        inputs["num_inference_steps"] = whole(steps, label="Steps")
        inputs["guidance_scale"] = gr.Number(defaults["guidance_scale"], label="Guidance", step=0.5, min_width=90)
    inputs["upsample"] = gr.Checkbox(label="Expand the prompt into a full caption first")
    inputs["cached"] = gr.Checkbox(label="Step cache: faster, and a little less exact")
    if mode == "video" and studio.pipelines[mode].sound_tokenizer is not None:
        inputs["enable_sound"] = gr.Checkbox(label="Sound")
    inputs["negative_prompt"] = gr.Textbox("", label="Negative prompt", placeholder="The model's own", max_lines=6)
    gr.Examples(EXAMPLES[mode], inputs["prompt"])
    return inputs, buttons


def _updates(studio: Studio, visitor: str, mode: str, values: dict[str, Any], model_name: str) -> Iterator[list[Any]]:
    cached = bool(values.pop("cached"))
    if values["seed"] == -1:
        values["seed"] = None
    unchanged = [gr.skip()] * (1 if mode == "image" else 2)
    try:
        for update in studio.render(visitor, mode, values, cached=cached):
            if isinstance(update, Progress):
                shown = _previews(mode, update.previews) if update.previews else unchanged
                yield [*shown, update.status]
            else:
                update.model = model_name
                with TemporaryDirectory() as folder:
                    yield [*_results(mode, update, Path(folder)), _summary(update)]
    except StoppedError:
        yield [*unchanged, "Stopped."]
    except Exception as error:
        raise gr.Error(html.escape(_readable(error)), print_exception=False) from None


def _previews(mode: str, pictures: list[Any]) -> list[Any]:
    if mode == "image":
        return [pictures]
    return [gr.update(visible=False), gr.update(value=pictures[0], visible=True)]


def _results(mode: str, output: Any, folder: Path) -> list[Any]:
    """Saves the results as files, so that they keep their settings. Gradio copies them to its own cache."""
    paths = output.save(folder / f"seed-{output.seeds[0]}{suffixes_of(mode)[0]}")
    if mode == "image":
        return [[(str(path), f"seed {seed}") for path, seed in zip(paths, output.seeds, strict=True)]]
    return [gr.update(value=str(paths[0]), visible=True), gr.update(visible=False)]


def _readable(error: Exception) -> str:
    if isinstance(error, ValueError | FloatingPointError):
        names = {
            "num_inference_steps": "steps",
            "num_images_per_prompt": "images",
            "num_frames": "frames",
            "guidance_scale": "guidance",
        }
        message = str(error)
        for argument, label in names.items():
            message = message.replace(f"`{argument}`", label)
        return message.replace("`", "")
    if is_out_of_memory(error):
        return "That does not fit in memory. Try a smaller size, or fewer frames."
    logging.getLogger(__name__).error("A render failed", exc_info=error)
    return "The render failed. The server's log has the cause."


def _summary(output: Any) -> str:
    stats = output.stats
    phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in stats.seconds.items())
    skipped = f"{stats.passes_skipped} of {stats.passes_run + stats.passes_skipped} passes skipped"
    captions = "".join(f"\n{caption}" for caption in output.captions or ())
    seeds = ", ".join(map(str, output.seeds))
    total_seconds = sum(stats.seconds.values())
    return f"Seed {seeds}\n{total_seconds:.2f} s ({phases}); {skipped}{captions}"
