"""Each node gives what the library gives for the same arguments."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from omni_pipelines import ArgumentError, Cosmos3TransferPipeline, Cosmos3VideoPipeline, VideoOutput
from omni_pipelines.apps.comfyui.widgets import WRITABLE
from omni_pipelines.spec.modes import SETTINGS
from tests.helpers.adapters import random_adapter
from tests.helpers.comfy import as_image, as_prompt, library_results, read_workflow, saved_pixels
from tests.helpers.media import smooth_frames

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"prompt": "a cube", "seed": 0, "num_inference_steps": 2, "height": 32, "width": 48}
CLIP = SMALL | {"negative_prompt": "blur", "num_frames": 9}
FRAMES = [frame.resize((48, 32)) for frame in smooth_frames(9)]
TONE = {"waveform": 0.5 * torch.sin(torch.arange(22050) / 9)[None, None], "sample_rate": 44100}


def assert_same(image, expected):
    assert image.dtype == torch.float32
    assert np.array_equal(saved_pixels(image), np.stack(expected))


def assert_same_video(outputs, expected):
    frames, audio, fps = outputs
    assert_same(frames, expected.frames[0])
    assert fps == expected.fps
    assert (audio is None) == (expected.audio is None)
    if audio is not None:
        assert torch.equal(audio["waveform"], expected.audio) and audio["sample_rate"] == expected.sample_rate


def chain(comfy, **texts):
    settings = None
    for name, value in texts.items():
        settings = comfy.run("Setting", name=name, value=value, settings=settings)
    return settings


@pytest.fixture
def videos(ours):
    return ours("nano", Cosmos3VideoPipeline)


def test_a_batch_of_images_with_chained_settings(comfy, nano, ours):
    settings = chain(comfy, flow_shift="2,5", guidance_interval="400, 1000", use_system_prompt="true")
    expected = ours("nano")(
        **SMALL, num_images_per_prompt=2, flow_shift=2.5, guidance_interval=(400, 1000), use_system_prompt=True
    )
    assert_same(comfy.run("Image", model=nano, **SMALL, batch_size=2, settings=settings), expected.images)


@pytest.mark.parametrize("arguments", [{}, {"strength": 0.5}], ids=["instruction", "redraw"])
def test_each_image_of_a_batch_is_edited(comfy, nano, ours, arguments):
    expected = ours("nano")(**SMALL | {"prompt": ["a cube"] * 2}, image=FRAMES[:2], **arguments)
    assert_same(comfy.run("Edit", model=nano, image=as_image(FRAMES[:2]), **SMALL, **arguments), expected.images)


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_mask_marks_what_is_redrawn_and_overshooting_pixels_are_clipped(comfy, nano, batch):
    image, mask = as_image(FRAMES[:1]) * 2 - 0.5, torch.zeros(*batch, 32, 48)
    mask[..., 24:] = 1
    edited = comfy.run("Edit", model=nano, image=image.half(), mask=mask, prompt="a", num_inference_steps=2)
    change = (edited - image.clamp(0, 1)).abs()
    assert change[:, :, :24].max() < 1 / 255 and change[:, :, 24:].mean() > 0.05


def test_a_video_with_audio_between_two_frames(comfy, nano, videos):
    ends = {"image": FRAMES[0], "last_image": FRAMES[-1]}
    given = {name: as_image([frame]) for name, frame in ends.items()}
    expected = videos(**CLIP, **ends, enable_sound=True)
    assert expected.audio is not None
    assert_same_video(comfy.run("Video", model=nano, **CLIP, **given, enable_sound=True), expected)


def test_a_video_is_redrawn_to_audio(comfy, ours, folder_of, tmp_path):
    (tmp_path / "cosmos3/hearing").symlink_to(folder_of("hearing-nano"))
    videos, model = ours("hearing-nano", Cosmos3VideoPipeline), comfy.run("Loader", name="hearing")
    expected = videos(**CLIP, video=FRAMES, strength=0.5, audio=(TONE["waveform"][0], 44100))
    outputs = comfy.run("Video", model=model, **CLIP, video=as_image(FRAMES), strength=0.5, audio=TONE)
    assert_same_video(outputs, expected)


def test_an_extension_continues_the_audio_and_counts_the_steps_of_all_chunks(comfy, nano, videos):
    source = VideoOutput([FRAMES], TONE["waveform"], fps=18, sample_rate=44100)
    common = SMALL | {"negative_prompt": "blur"}
    expected = videos.extend(source, **common, num_frames=8, chunk_frames=9)
    inputs = {"video": as_image(FRAMES), "audio": TONE, "fps": 18, "settings": chain(comfy, num_frames="9")}
    assert_same_video(comfy.run("Extend", model=nano, **common, **inputs, extend_by=8), expected)
    assert comfy.updates == [(step, 4, None) for step in (1, 2, 3, 4)]


def test_transfer_with_a_given_and_a_derived_control(comfy, nano, ours):
    settings = chain(comfy, control_weights="edge=1; depth=3", num_video_frames_per_chunk="9")
    expected = ours("nano", Cosmos3TransferPipeline)(
        **CLIP,
        controls={"edge": None, "depth": FRAMES[::-1]},
        video=FRAMES,
        control_weights={"edge": 1, "depth": 3},
        num_video_frames_per_chunk=9,
    )
    inputs = {"depth": as_image(FRAMES[::-1]), "video": as_image(FRAMES), "derive": "edge", "settings": settings}
    assert_same_video(comfy.run("Transfer", model=nano, **CLIP, **inputs), expected)


def test_loras_belong_to_their_branch_and_follow_their_files(comfy, nano, pipe, tmp_path):
    def expected(*weighted):
        pipe.unload_lora_weights()
        for seed, _ in weighted:
            pipe.load_lora_weights(random_adapter(seed), f"n{seed}")
        if weighted:
            pipe.set_adapters([f"n{seed}" for seed, _ in weighted], [weight for _, weight in weighted])
        return pipe(**SMALL).images

    for seed in (1, 2):
        save_file(random_adapter(seed), tmp_path / f"loras/{seed}.safetensors")
    one = comfy.run("Lora", model=nano, name="1.safetensors", weight=0.5)
    both = comfy.run("Lora", model=one, name="2.safetensors")
    twice = comfy.run("Lora", model=one, name="1.safetensors")
    for model, weighted in [(both, [(1, 0.5), (2, 1)]), (nano, []), (one, [(1, 0.5)]), (twice, [(1, 1.5)])]:
        assert_same(comfy.run("Image", model=model, **SMALL), expected(*weighted))

    before = comfy.node("Lora").IS_CHANGED(name="1.safetensors", weight=1)
    (tmp_path / "loras/1.safetensors").unlink()
    save_file(random_adapter(3), tmp_path / "loras/1.safetensors")
    assert comfy.node("Lora").IS_CHANGED(name="1.safetensors", weight=1) != before
    assert_same(comfy.run("Image", model=one, **SMALL), expected((3, 0.5)))

    (tmp_path / "loras/damaged.safetensors").write_text("no tensors")
    with pytest.raises((OSError, ValueError), match="damaged"):
        comfy.run("Image", model=comfy.run("Lora", model=one, name="damaged.safetensors"), **SMALL)
    assert_same(comfy.run("Image", model=nano, **SMALL), expected())


def test_a_step_cache_brings_its_own_defaults(comfy, nano, ours, tmp_path):
    file = tmp_path / "cosmos3/fast.json"
    file.write_text(json.dumps({"omni_cache": 2, "method": "steps", "settings": {"num_inference_steps": 3}}))
    cached = comfy.run("StepCache", model=nano, name="fast.json")
    image = comfy.run("Image", model=cached, **SMALL | {"num_inference_steps": 0})
    assert_same(image, ours("nano")(**SMALL | {"num_inference_steps": 3}).images)
    assert comfy.updates[-1] == (3, 3, None)
    with pytest.raises(ValueError, match="only one"):
        comfy.run("StepCache", model=cached)


def test_the_loader_passes_its_options_on(comfy, nano, folder_of, pipe):
    model = comfy.run("Loader", name="tiny", dtype="bfloat16", quantize="int8")
    expected = pipe.from_pretrained(folder_of("nano"), torch_dtype=torch.bfloat16, quantize="int8")(**SMALL)
    assert_same(comfy.run("Image", model=model, **SMALL), expected.images)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"hub_id": "someone/model"}, "go together"),
        ({"name": "another Hub id"}, "go together"),
        ({"name": "another Hub id", "hub_id": "../some/folder"}, "Repo id"),
        ({"revision": "fp8"}, "on this machine"),
    ],
)
def test_the_loader_refuses(comfy, inputs, message):
    with pytest.raises(ValueError, match=message):
        comfy.run("Loader", **inputs)


def test_faults_are_named_before_any_weight_is_loaded(comfy, nano):
    frames = as_image(FRAMES)
    faults = [
        ("Image", {"width": 50}, "`width` should be a multiple"),
        ("Image", {"settings": chain(comfy, fps="8")}, "`fps` is not a setting of the mode image"),
        ("Image", {"width": 48, "settings": chain(comfy, width="64")}, "`width` is set both"),
        ("Edit", {"image": frames[:1], "mask": torch.zeros(1, 64, 64)}, "`mask_image`"),
        ("Video", {"image": frames}, "`image` should be one for all"),
        ("Extend", {"video": frames, "audio": TONE | {"waveform": torch.zeros(2, 1, 9)}}, "one track"),
        ("Transfer", {}, "Connect one of"),
        ("Transfer", {"edge": frames, "video": frames, "derive": "edge+blur"}, "cannot be derived"),
        ("Upsample", {"num_frames": 9}, "go with the `medium` video"),
    ]
    for name, inputs, message in faults:
        with pytest.raises(ValueError, match=message):
            comfy.run(name, model=nano, **inputs)
    assert not comfy.loaded


def test_the_setting_node_takes_every_declared_setting_but_files(comfy):
    assert {"sigmas", "recipe", "aspect_ratio", "edge_threshold", "upsample"} <= set(WRITABLE) <= SETTINGS.keys()
    with pytest.raises(ArgumentError, match="not a setting that can be written"):
        comfy.node("Setting")().run("image", "photo.png")  # A link can bring a name that the widget does not offer.
    with pytest.raises(ArgumentError, match=r"`flow_shift` should be a number \(got 'high'\)"):
        chain(comfy, flow_shift="high")
    with pytest.raises(ValueError, match="two Setting nodes"):
        comfy.run("Setting", value="2", settings=chain(comfy, flow_shift="3"))


def test_saved_workflows_keep_their_widgets_positions(comfy):
    """A node may gain widgets at its end. Never edit these lists otherwise."""
    usual = "prompt negative_prompt seed num_inference_steps guidance_scale width height"
    saved = {
        "Loader": "name hub_id revision dtype quantize safety_checker",
        "Lora": "model name weight",
        "StepCache": "model name",
        "Setting": "name value",
        "Image": f"model {usual} batch_size",
        "Edit": f"model image {usual} strength",
        "Video": f"model {usual} num_frames fps enable_sound strength",
        "Extend": f"model video {usual} extend_by fps",
        "Transfer": f"model {usual} num_frames fps control_guidance derive",
        "Upsample": "model prompt seed medium num_frames fps",
    }
    for name, inputs in saved.items():
        assert " ".join(comfy.node(name).INPUT_TYPES()["required"]).startswith(inputs)


def added_masks(destination, source, x, y, operation):
    assert operation == "add"
    result = destination.clone()
    result[:, y : y + source.shape[1], x : x + source.shape[2]] += source
    return (result,)


@pytest.mark.parametrize("name", ["image", "video"])
def test_an_example_workflow_gives_the_librarys_pixels(comfy, name):
    workflow, outputs = read_workflow(name), {}
    built_in = {"SolidMask": lambda value, width, height: (torch.full((1, height, width), float(value)),)}
    built_in |= {"MaskComposite": added_masks, "GetImageSize": lambda image: (image.shape[2], image.shape[1])}
    for key, node in as_prompt(workflow).items():
        kind = node["class_type"]
        if kind not in built_in and not kind.startswith("OmniCosmos3"):
            continue
        inputs = dict(node["inputs"])
        inputs |= {socket: outputs[link[0]][link[1]] for socket, link in inputs.items() if isinstance(link, list)}
        result = built_in[kind](**inputs) if kind in built_in else comfy.run(kind.removeprefix("OmniCosmos3"), **inputs)
        outputs[key] = result if isinstance(result, tuple) else (result,)

    for key, expected in library_results(name).items():
        assert_same(outputs[key][0], expected)
    assert all(node["widgets_values"] == [*node["widgets_values_named"].values()] for node in workflow["nodes"])
