"""LoRA training: its loss against diffusers with peft, its data, and runs that are killed or split."""

import json
import math
import shutil
from functools import partial

import diffusers
import numpy as np
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from omni_models.cosmos3.prefill import TextTower
from omni_models.loading.files import CheckpointError
from omni_pipelines import Cosmos3Pipeline, load_jobs, render_batch, train_lora
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.training.adapter import Adapter
from omni_pipelines.apps.training.data_set import Sample, read_data_set
from omni_pipelines.apps.training.draws import Draw, draw_for, sample_at
from omni_pipelines.apps.training.objective import Item, Objective
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.spec.checkpoint import Checkpoint
from tests.helpers import hand_packed
from tests.helpers.caps import files_capped
from tests.helpers.checkpoints import assert_close, assert_differs, load, seeded
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.processes import omni, run_ranks, status_of
from tests.helpers.serving import until

pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")
QUICK = {"resolution": 48, "max_train_steps": 4, "lr_warmup_steps": 0, "num_validation_images": 0, "rank": 2}
QUICK |= {"train_batch_size": 2, "gradient_accumulation_steps": 1, "learning_rate": 0.01}
RESULT = "pytorch_lora_weights.safetensors"


@pytest.fixture
def data(tmp_path):
    """Two images of different shapes, and a video."""
    (folder := tmp_path / "data").mkdir()
    smooth_frames(1)[0].save(folder / "a.png")
    smooth_frames(1, 64, 64, seed=1)[0].save(folder / "b.jpg")
    write_clip(folder / "c.mp4", smooth_frames(10, seed=2), fps=12)
    (folder / "a.txt").write_text("A cube")
    (folder / "b.json").write_text(json.dumps({"subjects": ["a cone"]}))
    (folder / "c.txt").write_text("It moves", encoding="utf-16")
    return folder


def flags(settings):
    return [str(part) for name, value in settings.items() for part in (f"--{name}", value)]


def weights_in(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / RESULT).items())])


def samples_in(folder, **settings):
    checkpoint = Checkpoint(spatial_stride=16)
    return read_data_set(folder, folder / "out", checkpoint, TrainingSettings(**settings))


@pytest.mark.parametrize("family", ["nano", "edge"])
@pytest.mark.parametrize("lean", [False, True])
def test_loss_and_gradients_equal_diffusers_with_peft(folder_of, family, lean):
    """An image and a conditioned video, in one ragged batch. The second round reads its text from the cache."""
    generator = seeded()
    pipe = load(folder_of(family), low_memory=lean)
    if lean:
        pipe.transformer.enable_gradient_checkpointing()
    adapter = Adapter(pipe.transformer, TrainingSettings())
    adapter.assign({name: 0.1 * torch.randn(x.shape, generator=generator) for name, x in adapter.weights.items()})
    theirs = diffusers.Cosmos3OmniTransformer.from_pretrained(folder_of(family) / "transformer")
    targets = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
    theirs.add_adapter(peft.LoraConfig(target_modules=targets, r=16, lora_alpha=32))
    peft.set_peft_model_state_dict(theirs, adapter.weights)

    clip_text = "It moves. The video is 0.8 seconds long and is of 12 FPS. This video is of 32x48 resolution."
    cases = [
        (
            Sample(None, "A cube", 48, 80, None, None, ""),
            "A cube. This image is of 48x80 resolution.",
            (1, 3, 5),
            0.3,
            0,
        ),
        (Sample(None, "It moves", 32, 48, range(9), 12, ""), clip_text, (3, 2, 3), 0.8137, 1),
    ]
    items, losses = [], []
    for sample, text, grid, sigma, clean in cases:
        x, noise = torch.randn(2, 6, *grid, generator=generator)
        items.append(Item(sample, x[None], Draw(sigma, noise[None], clean, drops_caption=False)))
        is_noisy = (torch.arange(grid[0]) >= clean).view(1, -1, 1, 1)
        noisy = torch.where(is_noisy, sigma * noise + (1 - sigma) * x, x)
        item = hand_packed.Item("vision", noisy, [2 * n for n in range(grid[0])], list(range(clean, grid[0])))
        (velocity,) = hand_packed.velocities(
            theirs, hand_packed.token_ids(pipe.text_tokenizer, text), [item], 1000 * sigma
        )
        losses.append(((velocity - (noise - x)).square() * is_noisy).mean())
    expected = sum(losses) / 2 * (10 if family == "edge" else 1)
    expected.backward()

    objective = Objective(pipe)
    for _ in range(2):
        actual = objective.loss(items)
        assert_close(actual, expected)
        for name, gradient in zip(
            adapter.weights, torch.autograd.grad(actual, list(adapter.weights.values())), strict=True
        ):
            assert_close(gradient, theirs.get_parameter(name.replace(".weight", ".default.weight")).grad)


def test_the_draws_follow_nvidias_recipe():
    def draws(side, frames):
        sample = Sample(None, "", side, 2000, None, None, "")
        return [draw_for(sample, (1, 1, frames, 1, 1), TrainingSettings(), number) for number in range(4000)]

    def shifted(level, shift):
        return shift * level / (1 + (shift - 1) * level)

    pictures, clips = draws(480, 1), draws(256, 3)
    one_deviation_up = shifted(1 / (1 + math.exp(-1)), 5)
    assert np.mean([draw.sigma < one_deviation_up for draw in pictures]) == pytest.approx(0.841, abs=0.02)
    at_a_quarter = shifted(0.75 - 1.29 * (math.cos(math.pi / 8) ** 2 - 0.75), 3)
    assert np.mean([draw.sigma > at_a_quarter for draw in clips]) == pytest.approx(0.25, abs=0.02)
    assert np.bincount([draw.clean_frames for draw in clips]) / 4000 == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    assert np.mean([draw.drops_caption for draw in clips]) == pytest.approx(0.1, abs=0.02)
    assert not any(draw.clean_frames for draw in pictures)
    epochs = [[sample_at(range(9), 0, 9 * epoch + place) for place in range(9)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(9)) and epochs[0] != epochs[1]


def test_the_result_loads_here_and_in_stock_diffusers_with_its_alpha(folder_of, data, tmp_path):
    settings = QUICK | {"lora_alpha": 7, "num_validation_images": 1, "checkpointing_steps": 2}
    result = train_lora(folder_of("nano"), data, tmp_path / "out", **settings, checkpoints_total_limit=1)
    written = {path.relative_to(tmp_path / "out").as_posix() for path in (tmp_path / "out").glob("[!.]*/**/*")}
    assert {name for name in written if "/step" in name} == {f"validation/step-00000{n}.png" for n in (0, 2, 4)}
    assert [path.name for path in (tmp_path / "out").glob("checkpoint*")] == ["checkpoint-4"]

    ours, theirs = load(folder_of("nano")), diffusers.Cosmos3OmniPipeline.from_pretrained(folder_of("nano"))
    call = {"prompt": "a", "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
    before = ours(**call, seed=0, recipe="diffusers").images
    ours.load_lora_weights(tmp_path / "out")
    theirs.transformer.load_lora_adapter(result.path.parent, weight_name=RESULT)
    after = ours(**call, seed=0, recipe="diffusers").images
    assert_close(after, theirs(**call, num_frames=1, generator=seeded()).video)
    assert_differs(after, before)
    assert [config.lora_alpha for config in theirs.transformer.peft_config.values()] == [7]
    with safe_open(result.path, "pt") as file:
        record = json.loads(file.metadata()["omni_training"])
    assert (record["omni_training"], record["steps"], record["examples"], record["learning_rate"]) == (2, 4, 3, 0.01)


@pytest.mark.parametrize(("budget", "prefills"), [(2**30, 2), (0, 5)])
def test_latents_are_encoded_once_and_text_within_its_budget(folder_of, data, tmp_path, monkeypatch, budget, prefills):
    calls, encode, prefill = [], Cosmos3Pipeline.encode, TextTower.prefill
    monkeypatch.setattr(Cosmos3Pipeline, "encode", lambda *args: calls.append("encode") or encode(*args))
    monkeypatch.setattr(TextTower, "prefill", lambda *args: calls.append("prefill") or prefill(*args))
    train_lora(folder_of("nano"), data, tmp_path / "out", **QUICK, caption_dropout=0, text_cache_bytes=budget)
    assert (calls.count("encode"), calls.count("prefill")) == (3, prefills)


def test_ways_to_save_memory_give_the_same_adapter(folder_of, data, tmp_path):
    ways = {
        "plain": {"low_memory": False, "gradient_checkpointing": False},
        "lean": {"train_batch_size": 1, "gradient_accumulation_steps": 2, "text_cache_bytes": 0},
        "half": {"mixed_precision": "bf16"},
    }
    losses = {
        name: train_lora(folder_of("nano"), data, tmp_path / name, **QUICK | way).losses for name, way in ways.items()
    }
    assert_close(weights_in(tmp_path / "lean"), weights_in(tmp_path / "plain"))
    assert losses["half"] == pytest.approx(losses["plain"], rel=0.05) and losses["half"] != losses["plain"]
    assert weights_in(tmp_path / "half").dtype == torch.float32


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(folder_of, data, tmp_path):
    settings = QUICK | {"max_train_steps": 40, "checkpointing_steps": 10}
    command = ["train", data, "-m", folder_of("nano"), *flags(settings)]
    with omni(*command, "-o", tmp_path / "killed"):
        until((tmp_path / "killed/checkpoint-10").exists)
    assert not (tmp_path / "killed" / RESULT).exists()
    for name in ("killed", "unbroken"):
        with omni(*command, "-o", tmp_path / name) as process:
            assert status_of(process) == 0, process.said()
            assert (" 0/40" in process.said()) == (name == "unbroken")
    assert torch.equal(weights_in(tmp_path / "killed"), weights_in(tmp_path / "unbroken"))


def test_two_processes_equal_one_with_twice_the_batch(folder_of, data, tmp_path):
    run_ranks(
        2, "omni_pipelines.apps.cli", "train", data, "-m", folder_of("nano"), "-o", tmp_path / "two", *flags(QUICK)
    )
    train_lora(folder_of("nano"), data, tmp_path / "one", **QUICK | {"train_batch_size": 4})
    assert_close(weights_in(tmp_path / "two"), weights_in(tmp_path / "one"))


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_good_weights(folder_of, data, tmp_path):
    """The warm-up's first step changes nothing, and its second ruins the weights."""
    ruinous = QUICK | {"learning_rate": 1e29, "lr_warmup_steps": 1, "checkpointing_steps": 1}
    with pytest.raises(FloatingPointError, match=r"after 2 steps. The last good weights are in .*checkpoint-1\."):
        train_lora(folder_of("nano"), data, tmp_path / "out", **ruinous)
    assert weights_in(tmp_path / "out/checkpoint-1").abs().max() < 1 and not (tmp_path / "out" / RESULT).exists()


def test_a_folder_goes_on_only_with_its_own_run(folder_of, data, tmp_path):
    def train(**changes):
        return train_lora(folder_of("nano"), data, data / "out", **QUICK | {"num_validation_images": 1} | changes)

    first = train().losses
    assert train(max_train_steps=6).losses[:4] == first
    with pytest.raises(ValueError, match=r"differs in `rank` \(2 then\)"):
        train(rank=3)
    with pytest.raises(ValueError, match="has reached step 6"):
        train()
    (data / "a.txt").write_text("Another cube")
    with pytest.raises(ValueError, match="differs in `data`"):
        train(max_train_steps=8)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lora_layers": "to_q,to_k"}, "'to_q', which is not in the generation tower"),
        ({"learning_rte": 1}, "Did you mean `learning_rate`"),
        ({"mixed_precision": "fp16"}, "`mixed_precision`"),
        ({"report_to": "comet_ml"}, "not installed"),
        ({"caption_column": "words"}, "needs a metadata.jsonl"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(folder_of, data, tmp_path, settings, named):
    with pytest.raises(ValueError, match=named):
        train_lora(folder_of("nano"), data, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_sizes_are_bucketed_and_videos_cut_to_the_grid(data):
    described = [(x.caption, x.width, x.height, x.frames, x.fps) for x in samples_in(data)]
    assert described == [
        ("A cube", 832, 480, None, None),
        ('{"subjects": ["a cone"]}', 640, 640, None, None),
        ("It moves", 320, 192, range(9), 12),
    ]
    samples = samples_in(data, instance_prompt="one", resolution=512, max_frames=6)
    assert [(x.caption, x.width, x.frames) for x in samples] == [
        ("one", 688, None),
        ("one", 512, None),
        ("one", 688, range(5)),
    ]


def test_only_the_training_data_of_a_mixed_folder_is_used(tmp_path):
    for name in ("train/a", "train/listed/b", "train/listed/unlisted", "test/c", "earlier-run/loss"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        smooth_frames(1)[0].save(tmp_path / f"{name}.png")
    (tmp_path / "train/a.txt").write_text("beside")
    (tmp_path / "train/listed/metadata.jsonl").write_text('{"file_name": "b.png", "text": "listed"}')
    (tmp_path / "earlier-run/training.json").write_text('{"omni_training": 1}')
    assert [sample.caption for sample in samples_in(tmp_path)] == ["listed", "beside"]


def test_a_finished_folder_holds_no_latents_and_no_path_and_is_not_worked_on_again(
    folder_of, data, tmp_path, monkeypatch
):
    train = partial(train_lora, folder_of("nano"), data, tmp_path / "out", **QUICK | {"num_validation_images": 1})
    losses = train().losses
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {path.name for path in files if path.suffix == ".safetensors"} == {RESULT}
    for folder in (tmp_path, folder_of("nano").parent):
        assert not [path for path in files if bytes(folder) in path.read_bytes()]
    monkeypatch.delattr(Cosmos3Pipeline, "encode")
    assert train().losses == losses
    assert not (tmp_path / "out/kept").exists()


@pytest.mark.parametrize("name", ["training.json", "loss.png", "validation/step-000000.png", "checkpoint-9/notes.txt"])
def test_a_new_run_does_not_start_among_files_that_it_would_replace(folder_of, data, tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("[1]")
    with pytest.raises((FileExistsError, CheckpointError), match=r"No training run wrote|from another program"):
        train_lora(folder_of("nano"), data, tmp_path / "out", **QUICK)
    assert mine.read_text() == "[1]"


def test_what_the_user_edited_or_added_in_a_run_is_kept(folder_of, data, tmp_path):
    train = partial(train_lora, folder_of("nano"), data, out := tmp_path / "out", **QUICK, checkpoints_total_limit=1)
    train()
    mine = ["loss.png", "training.json", RESULT, "checkpoint-4/notes.txt"]
    for name in mine:
        (out / name).write_text(name)
    train(max_train_steps=5)
    train(max_train_steps=6)
    kept = {path.relative_to(out / "kept").as_posix(): path.read_text() for path in out.glob("kept/**/*.*")}
    assert kept == {"-1.".join(name.rsplit(".", 1)): name for name in mine}
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-6"]


@pytest.mark.parametrize("most_bytes", [900, 6000])
def test_a_full_disk_is_an_os_error_and_the_run_goes_on_afterwards(folder_of, data, tmp_path, most_bytes):
    train = partial(train_lora, folder_of("nano"), data, tmp_path / "out", **QUICK | {"resolution": 128})
    with files_capped(most_bytes), pytest.raises(OSError, match="Cannot write"):
        train()
    assert len(train().losses) == 4


def test_a_change_in_the_middle_of_large_weights_is_noticed(folder, data, tmp_path):
    save_file({"padding": torch.zeros(2**22)}, extra := folder / "vae/extra.safetensors")
    train_lora(folder, data, tmp_path / "out", **QUICK)
    with extra.open("r+b") as file:
        file.seek(2**23)
        file.write(b"1")
    with pytest.raises(ValueError, match="differs in `model_files`"):
        train_lora(folder, data, tmp_path / "out", **QUICK)


def test_the_output_cannot_be_the_data(folder_of, data):
    with pytest.raises(ValueError, match="holds the data"):
        train_lora(folder_of("nano"), data, data, **QUICK)


def test_a_run_does_not_go_on_with_another_model_of_the_same_name(folder_of, data, tmp_path):
    first, second = (shutil.copytree(folder_of(name), tmp_path / name / "model") for name in ("nano", "edge"))
    train_lora(first, data, tmp_path / "out", **QUICK)
    with pytest.raises(ValueError, match="differs in `model_files`"):
        train_lora(second, data, tmp_path / "out", **QUICK)


def test_each_kind_of_index(data):
    for caption in ("a.txt", "c.txt"):
        (data / caption).unlink()
    (data / "metadata.csv").write_text('sep=;\r\nfile_name;Words\r\nb.jpg;"one; two"\r\n;\r\n', encoding="utf-8-sig")
    assert [(x.path.name, x.caption) for x in samples_in(data, caption_column="Words")] == [("b.jpg", "one; two")]

    for file in ("metadata.csv", "b.json"):
        (data / file).unlink()
    windows = [{"start_frame": 1, "end_frame": 9, "temporal_interval": 2, "caption": "no", "caption_json": {"a": 1}}]
    (data / "train").mkdir()
    (data / "train/video_dataset_file.jsonl").write_text(
        json.dumps({"vision_path": "../c.mp4", "t2w_windows": windows})
    )
    ((_, caption, _, _, frames, fps, _),) = samples_in(data)
    assert (caption, list(frames), fps) == ('{"a": 1}', [1, 3, 5, 7, 9], 6)


def test_a_batchs_folder_trains_as_it_is(ours, tmp_path):
    jobs = load_jobs([{"prompt": "a red cube", "name": "cubes/a", "colour": "red"}, {"prompt": "a cone"}], steps=1)
    render_batch(jobs, tmp_path / "set", ours("mini"), progress=False)
    assert {x.caption for x in samples_in(tmp_path / "set")} == {"a red cube", "a cone"}
    settings = {"output_dir": tmp_path / "out", "num_train_epochs": 5, "num_validation_images": 0, "resolution": 32}
    assert main(["train", str(tmp_path / "set"), *flags(settings)]) == 0
    assert json.loads((tmp_path / "out/training.json").read_text())["steps"] == 2


def test_faults_are_reported_together_before_weights_load(folder, data, tmp_path):
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    (data / "a.txt").unlink()
    (data / "b.jpg").write_bytes((data / "b.jpg").read_bytes()[:700])
    (data / "c.txt").write_text(" ")
    (data / "._a.png").write_bytes(b"resource fork")
    with pytest.raises(
        ValueError, match=r"(?s)a.png has no caption.*c.txt should hold one.*b.jpg is damaged"
    ) as raised:
        train_lora(folder, data, tmp_path / "out")
    assert len(str(raised.value).splitlines()) == 3
