import gradio as gr
import pytest
from diffusers import AdaptiveProjectedGuidance

from omni_pipelines import DemoLimits
from omni_pipelines.apps.demo.backend import DemoBackend
from omni_pipelines.apps.demo.form import Form
from tests.helpers.checkpoints import load
from tests.helpers.media import smooth_frames, write_clip

ENDLESS = 10_000  # steps
SMALL = {"width": 32, "height": 32}
LARGE = {"width": 128, "height": 128}  # past the token budget of `backend`


@pytest.fixture
def backend(pipe):
    limits = DemoLimits(max_steps=ENDLESS, queue_size=2)
    built = DemoBackend(pipe.enable_pass_sharing(max_tokens=16), limits, "seacache")
    yield built
    for visitor in ("ann", "bob", "cy"):
        built.leave(visitor)


def plan(backend, mode, visitor=None, **given):
    return backend.plan(mode, backend.arguments(mode, {"prompt": "a"} | given), visitor)


def render(backend, visitor, steps, size):
    return backend.render("image", plan(backend, "image", visitor, num_inference_steps=steps, **size))


def result_of(updates):
    *_, output = updates
    return output


def test_large_renders_queue_while_small_ones_pass_and_stop_reaches_only_its_own_visitor(backend):
    steps = {"ann": ENDLESS, "bob": ENDLESS, "cy": 1, "di": 1}
    visits = {name: render(backend, name, count, LARGE) for name, count in steps.items()}
    statuses = [next(visits[name]).status for name in ("ann", "bob", "cy")]
    assert statuses[1:] == ["Waiting for 1 before you", "Waiting for 2 before you"]
    with pytest.raises(ValueError, match="queue is full"):
        next(visits["di"])
    assert result_of(render(backend, "ed", 2, SMALL)).stats.steps == 2

    backend.stop("bob", "image")
    with pytest.raises(InterruptedError):
        next(visits["bob"])
    assert next(visits["ann"]).status.startswith("Step")
    visits["ann"].close()
    assert result_of(visits["cy"]).stats.steps == 1
    assert {"bob", "di"}.isdisjoint(backend.sessions.names)


def test_small_renders_share_forward_passes_until_their_visitor_leaves(backend):
    endless = render(backend, "ann", ENDLESS, SMALL)
    next(update for update in endless if update.status.startswith("Step"))
    assert result_of(render(backend, "bob", 4, SMALL)).stats.steps_shared
    backend.leave("ann")
    assert not backend.transformer.weights_lock.in_use
    assert backend.sessions.names == ["bob"]


def test_the_limits_and_the_first_values_suit_the_model_and_the_machine(mini, ours):
    small, published = DemoLimits.suited_to(mini), DemoLimits.suited_to(ours("nano"))
    assert (small.max_pixels, small.max_frames) == (192 * 192, 17)
    assert (published.max_pixels, published.max_frames) == (320 * 256, 33)
    first = plan(DemoBackend(ours("nano"), published, "seacache"), "video", negative_prompt="b")
    assert first.workload[:3] == (320, 192, 33)


@pytest.mark.filterwarnings("ignore:.*asks for 11 frames")
def test_the_limits_count_the_frames_that_would_be_made(ours, tmp_path):
    backend = DemoBackend(ours("nano"), DemoLimits(max_frames=11), "seacache")
    given = {"prompt": "a", "negative_prompt": "b"} | SMALL
    with pytest.raises(ValueError, match="13 frames after rounding, and this demo allows 11"):
        plan(backend, "video", **given, num_frames=11)

    write_clip(video := tmp_path / "long.mp4", smooth_frames(41, 32, 32))
    longer = backend.extending(video, SMALL | {"fps": 24}, backend.arguments("video", given))
    with pytest.raises(ValueError, match="45 frames in an extended video, and this demo allows 44"):
        backend.plan("video", longer)


def test_an_instruction_takes_its_own_size_and_guidance(ours):
    backend = DemoBackend(ours("nano"), DemoLimits(), "seacache")
    assert backend.instruction_size(480, 832) == (288, 512)
    for is_instruction, steps, guidance in [(True, 35, 6), (False, 50, 4)]:
        assert backend.usual_steps("edit", cached=False, is_instruction=is_instruction) == steps
        assert backend.usual_guidance("edit", False, is_instruction) == guidance


def test_an_empty_negative_prompt_never_stands_in_for_one_that_could_not_be_fetched(folder, tmp_path):
    published = folder.rename(tmp_path / "Cosmos3-Super-Image2Video")
    backend = DemoBackend(load(published, cache_dir=tmp_path, local_files_only=True), DemoLimits(), "seacache")
    with pytest.raises(ValueError, match="could not be fetched"):
        plan(backend, "video", negative_prompt="")
    assert plan(backend, "video", negative_prompt="blur").request.negative_prompt == ["blur"]
    assert backend.plan_of_numbers("video", {"num_frames": 5}).total_frames == 5  # The notice is not about that.


@pytest.mark.parametrize("mode", ["image", "video"])
def test_a_pipelines_guider_takes_the_place_of_the_guidance_field(pipe, mode, monkeypatch):
    monkeypatch.setattr(pipe, "guider", AdaptiveProjectedGuidance(guidance_scale=3))
    form = Form(DemoBackend(pipe, DemoLimits(), "seacache"), mode)
    with gr.Blocks():
        form.add_prompt()
        form.add_settings()
    field = form.inputs["guidance_scale"]
    assert not field.visible
    assert plan(form.backend, mode, guidance_scale=field.value, **SMALL).request.guider is not None
