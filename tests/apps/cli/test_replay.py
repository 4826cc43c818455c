"""`omni generate --from` makes the same file, or says what it cannot repeat. The file may be a stranger's."""

import copy
import json
import os
import shlex
import shutil
from pathlib import Path
from random import Random
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file

from omni_pipelines import Cosmos3TransferPipeline, Cosmos3VideoPipeline, read_metadata
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.replay import Replay
from omni_pipelines.media.files import file_digest
from omni_pipelines.media.migrate import two_ends_digest
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import WEIGHTS, load, replace_weights
from tests.helpers.guiders import GUIDERS
from tests.helpers.media import smooth_frames, write_clip

SMALL = {"prompt": "a", "seed": 1, "height": 32, "width": 32, "num_inference_steps": 4}


@pytest.fixture(autouse=True)
def adapters_in_the_folder(in_empty_folder):
    for seed, name in enumerate("ab"):
        save_file(random_adapter(seed), f"{name}.safetensors")


def stop_after_two(pipe, step, *_):
    pipe._interrupt = step == 1


def two_adapters(pipe):
    for name in "ab":
        pipe.load_lora_weights(f"{name}.safetensors", name)
    pipe.set_adapters(["a", "b"], [0.5, 2.0])


def fused_and_unloaded(pipe):
    pipe.load_lora_weights("a.safetensors")
    pipe.fuse_lora(0.7)
    pipe.unload_lora_weights()
    pipe.load_lora_weights("b.safetensors")


def another_scheduler(pipe):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)


@pytest.mark.parametrize(
    ("options", "change", "arguments", "key"),
    [
        ({}, two_adapters, {}, "adapters"),
        ({}, two_adapters, {"lora": {"b": 0.3}}, "adapters"),
        ({}, fused_and_unloaded, {}, "adapters"),
        ({}, another_scheduler, {"flow_shift": "scheduler"}, "scheduler"),
        ({}, None, {"callback_on_step_end": stop_after_two}, "stopped_after"),
        ({"quantize": "int8"}, None, {}, "quantize"),
        ({"torch_dtype": torch.bfloat16}, None, {}, "dtype"),
    ],
)
def test_it_is_made_again(folder_of, options, change, arguments, key, capsys):
    pipe = load(shutil.copytree(folder_of("nano"), "models/mine"), **options)
    if change:
        change(pipe)
    pipe(**SMALL, **arguments).save("first.png")
    assert read_metadata("first.png").keys() == {"omni_pipelines", "pipeline", "model", "model_digest", "settings", key}
    assert main(["generate", "--from", "first.png", "-o", "again.png"]) == 0
    assert "will differ" not in capsys.readouterr().err
    assert np.abs(np.asarray(Image.open("again.png"), int) - Image.open("first.png")).max() <= 1
    assert key in read_metadata("again.png")


@pytest.fixture(scope="module")
def mini():
    return load("mini")


@pytest.fixture
def refusal(capsys):
    def message_of(*flags):
        assert main(["generate", "--from", *flags, "-o", "refused.png"]) == 1
        assert not Path("refused.png").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return message_of


def forge(settings=(), **others):
    record = {"omni_pipelines": 2, "pipeline": "image", "model": "mini", "settings": SMALL | dict(settings)}
    return saved_with(record | others)


def saved_with(record):
    text = PngImagePlugin.PngInfo()
    text.add_text("omni", json.dumps(record))
    Image.new("RGB", (8, 8)).save("forged.png", pnginfo=text)
    return "forged.png"


def is_made_again(source, *flags):
    assert main(["generate", "--from", str(source), *flags, "-o", "again.png"]) == 0
    difference = np.abs(np.asarray(Image.open("again.png"), int) - Image.open(source)).max()
    Path("again.png").unlink()
    return difference <= 1


def test_what_cannot_be_repeated_is_refused_unless_differences_are_allowed(refusal, capsys):
    def brighten(pipe, step, timestep, tensors):
        tensors["latents"].add_(0.1)

    pipe = load("mini")
    pipe.vae.enable_tiling()
    pipe(**SMALL, callback_on_step_end=brighten).save("first.png")
    assert "Pass --allow-differences" in refusal("first.png")
    assert not is_made_again("first.png", "--allow-differences")
    said = capsys.readouterr().err
    assert "enable_tiling" in said and "callback_on_step_end" in said
    assert "came from no file" in refusal(forge(adapters=[{"name": "in memory", "weight": 1}]))


def test_a_component_that_is_assigned_later_is_not_repeated(refusal):
    pipe = load("mini")
    pipe.vae = pipe.vae.to("cpu")
    assert "not_recorded" not in pipe(**SMALL).stats.changes
    pipe.vae = copy.deepcopy(pipe.vae)
    pipe(**SMALL).save("first.png")
    assert "vae in Python" in refusal("first.png")


@pytest.mark.parametrize(("opaque", "status"), [("black", 0), ("yellow", 1)])
def test_a_mask_of_version_1_is_used_only_if_it_still_means_the_same(opaque, status):
    mask = Image.new("RGBA", (32, 32), opaque)
    mask.paste((0, 0, 0, 0), (0, 0, 16, 16))
    mask.save("mask.png")
    digests = dict.fromkeys(("image", "mask_image"), two_ends_digest("mask.png"))
    source = forge(dict.fromkeys(digests, "mask.png"), omni_pipelines=1, input_digests=digests)
    assert main(["generate", "--from", source]) == status


def test_version_1s_lengths_keep_their_meaning():
    Path("moves.json").write_text(json.dumps([[0.0] * 10] * 6))
    write_clip("seen.mp4", smooth_frames(8, 32, 32))

    def arguments(pipeline, settings, **typed):
        record = {"omni_pipelines": 1, "pipeline": pipeline, "settings": {"prompt": "a", "seed": 1} | settings}
        return Replay(Path(saved_with(record))).arguments(typed)

    assert arguments("transfer", {"num_frames": 12}) == {"prompt": "a", "seed": 1, "max_frames": 12}
    assert arguments("action", {"mode": "forward_dynamics"}, actions="moves.json")["chunk_size"] == 6
    assert arguments("action", {"mode": "inverse_dynamics"}, video="seen.mp4")["chunk_size"] == 7
    assert "chunk_size" not in arguments("action", {"mode": "policy"}, video="seen.mp4")


def test_no_format_names_a_folder(folder_of, tmp_path):
    secret = tmp_path / "Acme Inc"
    model = shutil.copytree(folder_of("nano"), secret / "tuned")
    shutil.copy("a.safetensors", secret)
    write_clip(secret / "depth.mp4", smooth_frames(5, 32, 32))
    smooth_frames(1, 32, 32)[0].save(secret / "start.png")
    pipe = load(model)
    pipe.load_lora_weights(secret, weight_name=str(secret / "a.safetensors"))
    pipe.load_lora_weights("Acme Inc/a.safetensors")
    pipe.delete_adapters("default_0")

    image = pipe(**SMALL, image="Acme Inc/start.png", mask_image=secret / "start.png")
    video = Cosmos3VideoPipeline.from_pipe(pipe)(**SMALL, image=secret / "start.png", num_frames=5)
    controls = {"controls": {"depth": secret / "depth.mp4"}, "num_video_frames_per_chunk": 5}
    Cosmos3TransferPipeline.from_pipe(pipe)(**SMALL, **controls, save_to="transfer.mp4")
    paths = [*(image.save(f"i.{kind}")[0] for kind in ("png", "jpg")), video.save("v.gif")[0], Path("transfer.mp4")]
    for path in paths:
        record = read_metadata(path)
        assert b"Acme" not in path.read_bytes() and "Acme" not in json.dumps(record)
        assert (record["model"], record["adapters"][0]["source"]) == ("tuned", "a.safetensors")
    assert record["settings"]["controls"] == {"depth": "depth.mp4"}
    assert image.settings[0]["mask_image"] == str(secret / "start.png")  # so that `pipe(**settings)` still works


def test_only_saving_reads_the_weights(folder_of):
    with mock.patch("omni_pipelines.media.weights.file_digest", wraps=file_digest) as read:
        result = load(folder_of("nano"))(**SMALL)
        assert not read.called
        result.save("first.png")
        assert read.called


def test_an_input_is_found_by_its_content_nearby_and_nowhere_else(mini, refusal, tmp_path, monkeypatch):
    for folder in ("work/a", "work/b/deep", "elsewhere", "downloads"):
        Path(folder).mkdir(parents=True)
    photo, namesake = (smooth_frames(1, 32, 32, seed=seed)[0] for seed in (0, 1))
    photo.save("elsewhere/my photo.png")
    namesake.save("work/a/my photo.png")
    (source,) = mini(**SMALL, image="elsewhere/my photo.png", strength=0.5).save(tmp_path / "downloads/edit.png")
    monkeypatch.chdir("work")

    Path("my photo.png").symlink_to("../elsewhere/my photo.png")
    assert refusal(str(source)).endswith("pass: --image 'my photo.png'")
    assert is_made_again(source, "--image", "my photo.png")
    for place in ("b/deep/my photo.png", "../downloads/my photo.png"):
        photo.save(place)
        assert is_made_again(source)
        Path(place).unlink()


@pytest.mark.parametrize("version", [1, 2])
def test_a_forged_record_reaches_no_file_without_its_digest(refusal, version):
    smooth_frames(1, 32, 32)[0].save("private.png")
    for image in ("private.png", str(Path.cwd() / "private.png"), "~nobody-at-all/a", "x" * 5000, "\0"):
        assert "pass: --image" in refusal(forge({"image": image}, omni_pipelines=version))
    assert "damaged" in refusal(forge({"image": ["private.png"]}, omni_pipelines=version))
    transfer = {"controls": {"edge": None, "depth": "private.png"}, "recipe": "diffusers"}
    assert refusal(forge(transfer, pipeline="transfer")).endswith("--control edge --control depth=private.png")


def test_an_adapter_is_found_among_its_namesakes(folder_of, refusal):
    for run, seed in (("first", 1), ("second", 0)):
        Path(run).mkdir()
        save_file(random_adapter(seed), f"{run}/style.safetensors")
    Path("style.safetensors").write_text("no adapter")
    load(folder_of("nano"), lora={"second/style.safetensors": 0.7})(**SMALL).save("first.png")
    model = ["-m", str(folder_of("nano"))]
    assert is_made_again("first.png", *model)
    Path("second/style.safetensors").unlink()
    assert refusal("first.png", *model).endswith("pass: --lora style.safetensors=0.7")


def test_a_model_counts_by_its_weights(folder_of, refusal):
    model = shutil.copytree(folder_of("nano"), Path("tuned"))
    load(model)(**SMALL).save("first.png")
    replace_weights(model, {key: 2 * tensor for key, tensor in load_file(model / WEIGHTS).items()})
    assert refusal("first.png").endswith("pass: --model tuned")
    assert "other weights of tuned" in refusal("first.png", "-m", "tuned")
    assert is_made_again("first.png", "-m", str(folder_of("nano")))


def test_nothing_that_only_the_file_names_is_downloaded(refusal):
    adapters = [{"name": "a", "weight": 2, "source": "them/style; rm -r ~\x1b"}]
    source = forge(model="them/model", revision="refs/pr/7", adapters=adapters, attention_backend="sage_hub")
    with mock.patch("omni_models.loading.files.snapshot_download", side_effect=AssertionError):
        assert shlex.split(refusal(source).partition("pass: ")[2]) == [
            *("--attention-backend", "sage_hub", "--model", "them/model", "--revision", "refs/pr/7"),
            *("--lora", "them/style; rm -r ~=2"),
        ]
        assert "--revision refs/pr/7" in refusal(source, "-m", "them/model")


def test_the_memory_plan_may_not_change_the_dtype(refusal):
    with mock.patch("omni_pipelines.apps.cli.fitting.fitted", return_value={"torch_dtype": torch.bfloat16}):
        assert "Pass --dtype bfloat16" in refusal(forge())


def test_a_record_cannot_ask_for_much_memory(mini, refusal):
    config = json.loads(mini.scheduler.to_json_string())
    for name in ("num_train_timesteps", "solver_order"):
        assert f"{name} above" in refusal(forge(scheduler=config | {name: 10**6}))
    cache = {"omni_cache": 1, "method": "cache-dit"}
    assert "at most" in refusal(forge(cache=cache | {"settings": {"max_warmup_steps": 10**6}}))
    assert "at most" in refusal(forge(cache=cache | {"calibrator": {"taylorseer_order": 10**6}}))
    assert "damaged" in refusal(forge({"prompt": ["a"] * 1000}))


ODD_VALUES = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", "/", "..", [], [1], ["x"], {}, {"a": {"b": 1}}]


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_records(mini):
    """Any value in any place gives an image or a message, and never a traceback."""
    smooth_frames(1, 32, 32)[0].save("start.png")
    result = mini(**SMALL, image="start.png", strength=0.5, step_cache="seacache")
    whole = read_metadata(result.save("first.png")[0]) | {"scheduler": json.loads(mini.scheduler.to_json_string())}
    rng = Random(0)
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 300)) // 10):
        record = json.loads(json.dumps(whole))
        adapter = {"name": "a", "source": "a.safetensors", "weight": 1, "digest": "0"}
        record["adapters"] = [adapter] * (rng.random() < 0.15)
        places = [record, record["settings"], record["scheduler"], record["cache"]["settings"], *record["adapters"]]
        place = rng.choice(places)
        others = ["subfolder", "weight_name", "stopped_after", "not_recorded", "revision", "dtype", "attention_backend"]
        place[rng.choice([*place, *others] if place is record or place is adapter else [*place])] = rng.choice(
            ODD_VALUES
        )
        assert main(["generate", "--from", saved_with(record), "-o", "out/a.png"]) in (0, 1), record


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "clip.mp4", "clip.gif"])
def test_generate_from_a_file_makes_it_again(tmp_path, monkeypatch, folder_of, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of("nano"), "models/nano")
    flags = ["-m", "models/nano", "--width", "32", "--height", "48", "--cache", "seacache", "--steps", "9"]
    assert main(["generate", "a café", *flags, *["--frames", "5"] * name.startswith("clip"), "-o", name]) == 0
    assert main(["generate", "--from", name, "-o", f"again-{name}"]) == 0
    assert (tmp_path / f"again-{name}").read_bytes() == (tmp_path / name).read_bytes()
    assert main(["generate", "--from", name, "--seed", "5", "--cache", "none", "-o", f"other-{name}"]) == 0
    first, other = read_metadata(name), read_metadata(f"other-{name}")
    assert other["settings"] == first["settings"] | {"seed": 5} and "cache" in first and "cache" not in other


def test_generate_from_refuses_what_it_cannot_make_again(ours, tmp_path, capsys):
    result = ours("nano")("a", width=32, height=32, num_inference_steps=1, generator=torch.Generator())
    result.save(tmp_path / "no-seed.png")
    result.save(tmp_path / "bare.png", metadata=False)
    result.settings[0] |= {"seed": 1, "session": "x"}
    result.save(tmp_path / "foreign.png")
    (tmp_path / "junk.png").write_text("junk")
    assert Image.open(tmp_path / "bare.png").text == {}
    for name, message in {
        "no-seed": "Give --seed",
        "bare": "no settings",
        "foreign": "'session'",
        "junk": "damaged",
    }.items():
        assert main(["generate", "--from", str(tmp_path / f"{name}.png"), "-o", str(tmp_path / "out.png")]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["projected by frame", "skip-layer"])
def test_one_of_diffusers_guiders_is_replayed_unless_a_scale_is_given(mini, name):
    guider = GUIDERS[name]()
    guider.guidance_scale = 2.5  # Its config misses this.
    mini(**SMALL, guider=guider).save("first.png")
    assert read_metadata("first.png")["settings"]["guider"]["guidance_scale"] == 2.5
    assert is_made_again("first.png")
    assert main(["generate", "--from", "first.png", "--guidance", "3", "-o", "plain.png"]) == 0
    assert "guider" not in read_metadata("plain.png")["settings"]


def test_a_function_as_guider_cannot_be_repeated(mini, refusal):
    mini(**SMALL, guider=lambda cond, uncond, step: cond).save("first.png")
    assert "made with guider in Python" in refusal("first.png")


@pytest.mark.parametrize(
    ("guider", "message"),
    [
        ({"_class_name": "DiffusionPipeline"}, "cannot be 'DiffusionPipeline'"),
        ({"_class_name": ["ClassifierFreeGuidance"]}, "cannot be"),
        ({"_class_name": "ClassifierFreeGuidance", "guidance_scale": "6"}, "finite number"),
        ({"_class_name": "ClassifierFreeGuidance", "start": 2}, "no valid"),
        ({"_class_name": "SkipLayerGuidance", "skip_layer_guidance_layers": [10**9]}, "should skip some"),
        ("ClassifierFreeGuidance", "damaged"),
    ],
)
def test_a_damaged_guider_is_refused(refusal, guider, message):
    assert message in refusal(forge({"guider": guider}))
