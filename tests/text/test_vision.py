"""Models that see, against transformers with its own processors and positions."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.configs import EDGE_VISION, NANO_VISION
from omni_models.vision.spec import VisionSpec, family_of
from omni_models.vision.tower import VisionTower, stored_names
from omni_pipelines import CheckpointError, Cosmos3VideoPipeline, KVCacheConfig, TextPipeline, Upsampler
from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import quiet
from tests.helpers.llms import (
    SEEING,
    SEEING_HYBRIDS,
    assert_logits_match,
    force_suspensions,
    oracle_logits,
    poison_new_pages,
)
from tests.helpers.seeing import chat_about, noise_picture, oracle_inputs, stock_seer

GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 20, "temperature": 0}
VIDEO = [noise_picture(8, 12, seed) for seed in range(7)]
CHATS = [
    chat_about(noise_picture(30, 41), "What is this?"),
    chat_about("Compare", noise_picture(9, 5), noise_picture(16, 16, 1), "with care."),
    chat_about(VIDEO, "What happens?", noise_picture(12, 20)),
    chat_about("No image here."),
]


@pytest.fixture
def llm(seeing_folder):
    return TextPipeline.from_pretrained(seeing_folder("qwen3-vl"))


@pytest.fixture
def tower_calls(monkeypatch):
    calls, forward = [], VisionTower.forward
    monkeypatch.setattr(VisionTower, "forward", lambda tower, x, how: calls.append(x) or forward(tower, x, how))
    return calls


@pytest.mark.parametrize("family", [*SEEING, *SEEING_HYBRIDS, "nano", "edge"])
def test_logits_equal_transformers(seeing_folder, family, monkeypatch):
    if family.startswith("qwen2") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("Before 5.27, transformers gives the text after a long video positions that lie inside the video.")
    poison_new_pages(monkeypatch)
    folder = seeing_folder(family)
    inputs = [oracle_inputs(folder, family, chat) for chat in CHATS]
    expected = [oracle_logits(stock_seer(folder), one, 6) for one in inputs]

    def check(llm, chats=CHATS):
        output = llm(chats, **GREEDY)
        for steps, logits in zip(output.logprobs, expected, strict=False):
            assert_logits_match(steps, logits)
        return output

    def load(**options):
        return TextPipeline.from_pretrained(folder, kv_cache_config=KVCacheConfig(tokens_per_block=8), **options)

    llm = load()
    assert [llm.encode(chat) for chat in CHATS] == [one["input_ids"][0].tolist() for one in inputs]
    check(llm, CHATS[:1])
    recomputed = 5 if family in SEEING_HYBRIDS else 1  # Their snapshot is from before the assistant's header.
    assert check(llm).reused_tokens[0] == inputs[0]["input_ids"].shape[1] - recomputed
    check(load(max_batch_tokens=7))
    force_suspensions(monkeypatch, evict=True)
    suspended = load(max_batch_tokens=11)
    check(suspended)
    assert suspended.kv_cache_stats.suspensions > 10


def test_a_second_question_reuses_the_image_and_another_image_does_not(llm, seeing_folder, tower_calls):
    image = noise_picture(20, 24)
    nearly = image.copy()
    nearly.putpixel((23, 19), (0, 0, 0))
    chats = [chat_about(image, "What?"), chat_about(image.copy(), "Why?"), chat_about(nearly, "Why?")]
    _, second, third = (llm(chat, **GREEDY) for chat in chats)
    before_image = llm.encode(chats[0]).index(llm.tokenizer.convert_tokens_to_ids("<|image_pad|>"))
    assert second.reused_tokens[0] > before_image + 30 and third.reused_tokens == [before_image]
    assert len(tower_calls) == 2
    folder = seeing_folder("qwen3-vl")
    assert_logits_match(
        second.logprobs[0], oracle_logits(stock_seer(folder), oracle_inputs(folder, "qwen3-vl", chats[1]), 6)
    )


def test_chunks_and_neighbours_share_one_run_of_the_tower(seeing_folder, tower_calls):
    llm = TextPipeline.from_pretrained(seeing_folder("qwen2-vl"), max_batch_tokens=4).compile(backend="eager")
    expected = TextPipeline.from_pretrained(seeing_folder("qwen2-vl"))([CHATS[0]] * 3, **GREEDY).token_ids[:1]
    assert llm(CHATS[0], **GREEDY).token_ids == expected
    assert len(tower_calls) == 2


def test_every_form_of_a_part_is_the_same_image(llm, tmp_path):
    image, buffer = noise_picture(20, 24), io.BytesIO()
    image.save(buffer, "PNG"), image.save(path := tmp_path / "a b.png")
    encoded = base64.b64encode(buffer.getvalue()).decode()
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "path": str(path)},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "base64": encoded},
        {"image": np.array(image)},
        {"type": "image", "image": buffer.getvalue()},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}", "detail": "high"}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{encoded}"},
    ]
    reused = [llm([{"role": "user", "content": [part]}], max_new_tokens=1).reused_tokens[0] for part in parts]
    assert reused == [0] + [len(llm.encode(chat_about(image))) - 1] * 7


def test_a_video_file_is_sampled_at_two_frames_a_second(llm, tmp_path, tower_calls):
    frames = [Image.new("RGB", (8, 8), (6 * n,) * 3) for n in range(31)]
    frames[0].save(path := tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=100)
    chat = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": str(path)}}]}]
    llm(chat, max_new_tokens=1)
    assert (tower_calls[0][:, 0, 0, 0] // 6).tolist() == [0, 6, 12, 18, 24, 30]
    assert "<0.3 seconds><1.5 seconds><2.7 seconds>" in llm.tokenizer.decode(llm.encode(chat), skip_special_tokens=True)


def test_a_typed_placeholder_stays_text(llm):
    chat = chat_about("<|vision_start|><|image", "_pad|>", noise_picture(8, 8), "<|video_pad|>")
    tokens = llm.tokenizer.convert_ids_to_tokens(llm.encode(chat))
    assert [tokens.count(mark) for mark in ("<|vision_start|>", "<|image_pad|>", "<|video_pad|>")] == [1, 4, 0]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image"}], "exactly one of"),
        ([{"type": "image", "image": VIDEO[0], "max_pixel": 5}], "Did you mean `max_pixels`"),
        ([{"type": "image", "image": VIDEO[0], "fps": 5}], "`fps` is not an argument"),
        ([{"type": "image", "image": noise_picture(1, 300)}], "too thin"),
        ([{"type": "image", "url": "data:image/png;base64,!!"}], "not valid base64"),
        ([{"type": "image", "url": "data:image/png;base64,AAAA"}], "the data"),
        ([{"type": "image", "url": "https://example.com/a.png"}], "Download a URL first"),
        ([{"type": "image", "image": VIDEO[0], "min_pixels": 6000}], "OMNI_MAX_CHAT_PIXELS"),
        ([{"type": "image", "image": VIDEO[0], "min_pixels": 10**4}], "`max_pixels` gives it fewer"),
        ([{"type": "image", "image": VIDEO[0]}] * 65, "OMNI_MAX_CHAT_MEDIA"),
        ([{"type": "video", "video": VIDEO[:1] * 11}], "OMNI_MAX_CHAT_FRAMES"),
        ([{"type": "audio", "audio": "a.wav"}], "text, image and video parts"),
    ],
)
def test_faulty_parts(llm, parts, message, monkeypatch):
    monkeypatch.setenv("OMNI_MAX_CHAT_FRAMES", "10")
    monkeypatch.setenv("OMNI_MAX_CHAT_PIXELS", "10000")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        llm([{"role": "user", "content": parts}])


def test_the_tower_loads_at_first_use_and_follows_the_model(seeing_folder, tmp_path):
    folder = shutil.copytree(seeing_folder("nano"), tmp_path / "copy")
    weights = load_file(path := folder / "vision_encoder/model.safetensors")
    path.unlink()
    llm = TextPipeline.from_pretrained(folder)
    assert llm("a", max_new_tokens=1).token_ids
    with pytest.raises(CheckpointError, match="vision_encoder lacks"):
        llm(CHATS[0])
    save_file(weights, path)
    full = llm(CHATS[0], **GREEDY).logprobs[0][0]
    half = llm.to(torch.bfloat16)(CHATS[0], **GREEDY).logprobs[0][0]
    assert half.logprob != full.logprob and half.logprob == pytest.approx(full.logprob, abs=0.2)


@pytest.mark.parametrize("config", [NANO_VISION, EDGE_VISION], ids=["nano", "edge"])
def test_the_published_towers_build_and_consume_their_keys(config, tmp_path):
    """transformers' whole model, under the names that its loader maps the published ones to, is the oracle."""
    family = family_of(config)
    is_edge = family.name == "cosmos3_edge"
    kind = getattr(transformers, f"Cosmos3{'Edge' if is_edge else 'Omni'}ForConditionalGeneration")
    with torch.device("meta"):
        tower = VisionTower(VisionSpec.read(tmp_path, config, family), config)
        whole = kind(kind.config_class(**{key: value for key, value in config.items() if key != "model_type"}))
    published = {key: x.shape for key, x in whole.state_dict().items() if ".visual." in key or ".projector." in key}
    if not is_edge:
        published = {key.removeprefix("model.visual."): shape for key, shape in published.items()}
    ours = {name: weight.shape for name, weight in tower.named_parameters()}
    assert {name: published[key] for name, key in stored_names(published).items()} == ours
    assert len(ours) == len(published) > 300


def test_upsampling_shows_the_reasoner_the_input(seeing_folder, tower_calls):
    pipe = quiet(Cosmos3VideoPipeline.from_pretrained(seeing_folder("edge")))
    small = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 1, "seed": 0, "negative_prompt": ""}
    one_line = {"type": "string", "minLength": 60, "maxLength": 60}
    short = Upsampler(TextPipeline.from_pipe(pipe), "{prompt}", plain_text=True, json_schema=one_line, temperature=0)
    images = [noise_picture(40, 50), Image.new("RGB", (32, 32))]
    captions = pipe(["a", "a"], image=images, upsample=short, **small).captions
    assert captions[0] != captions[1]
    pipe("a", video=VIDEO, upsample=short, **small)
    assert [len(frames) for frames in tower_calls] == [1, 1, 4]

    pipe.defaults = pipe.defaults.model_copy(update={"upsampler": None})
    pipe.transformer.lm_head.weight[pipe.text_tokenizer.convert_tokens_to_ids('"')] *= 30  # so that it soon ends
    pipe("a", image=images[0], upsample=True, **small)
    assert len(tower_calls) == 4
    with pytest.raises(ValueError, match="no vision tower"):
        pipe("a", image=images[0], upsample="mini-text", **small)


def test_chat_takes_images_and_a_schema(llm, seeing_folder, tmp_path, monkeypatch, capsys):
    noise_picture(30, 41).save(path := tmp_path / "a b.png")
    command = ["chat", "-m", str(seeing_folder("qwen3-vl")), "--max-new-tokens", "6"]
    expected = llm(CHATS[0], max_new_tokens=6).texts[0]
    assert main([*command, "What is this?", "--image", str(path)]) == 0
    assert capsys.readouterr().out == f"{expected}\n"

    (tmp_path / "schema.json").write_text('{"type": "boolean"}')
    assert main([*command, "Well?", "--json-schema", str(tmp_path / "schema.json")]) == 0
    assert isinstance(json.loads(capsys.readouterr().out), bool)

    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image none.png\n/image '{path}'\nWhat is this?\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    assert main(command) == 0
    printed = capsys.readouterr()
    assert expected in printed.out and "no file 'none.png'" in printed.err
