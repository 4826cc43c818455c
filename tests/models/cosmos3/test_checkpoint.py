"""Loading the published layout, saving it, and refusing what is damaged."""

import fnmatch
import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.configs import DISTILLED_SIGMAS, EDGE, NANO, SUPER
from omni_models.loading import files as checkpoint
from omni_models.loading.keys import COSMOS3_KEYS
from omni_pipelines import CheckpointError, Cosmos3ImagePipeline, Cosmos3VFMTransformer, TextPipeline
from tests.helpers.checkpoints import assert_close, edit_json, quiet, seeded
from tests.helpers.seeing import chat_about, noise_picture, write_seeing_cosmos3

SETTINGS = {"prompt": "a cone", "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def render(pipe):
    return quiet(pipe)(**SETTINGS, seed=0, recipe="diffusers").images


def assert_same_image(actual, expected):
    assert_close(actual, expected, 1e-6)  # where mapped weights lie in their file decides the last bit


def edit_weights(path, change):
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("config", "tensors", "billions"), [(NANO, 814, 15.17), (SUPER, 1430, 64.02), (EDGE, 549, 3.37)]
)
def test_full_size_models_take_exactly_the_published_tensors(config, tensors, billions):
    with torch.device("meta"):
        ours, theirs = Cosmos3VFMTransformer(**config), diffusers.Cosmos3OmniTransformer(**config)
    shapes = {COSMOS3_KEYS.published(key): tensor.shape for key, tensor in ours.state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in theirs.state_dict().items()}
    assert (len(ours.state_dict()), round(ours.num_parameters() / 1e9, 2)) == (tensors, billions)


@pytest.fixture
def published(folder, stock):
    """The oddities of NVIDIA's repositories."""
    stock("nano").transformer.save_pretrained(folder / "transformer", max_shard_size="200KB")
    (folder / WEIGHTS).unlink()
    edit_json(
        folder / "model_index.json",
        _class_name="Cosmos3OmniDiffusersPipeline",
        vision_encoder=["transformers", "Qwen3VLVisionModel"],
    )
    edit_json(
        folder / "transformer/config.json", rope_axes_dim=None, rope_scaling={"mrope_section": [4, 2, 2]}, use_moe=True
    )
    (folder / "config.json").write_text('{"model_type": "qwen3_vl", "hidden_size": 7}')
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"layers.layers.0.x": "gone.safetensors"}}')
    for unneeded in ("vision_encoder/model.safetensors", "assets/example.mp4", "model.safetensors"):
        (folder / unneeded).parent.mkdir(exist_ok=True)
        (folder / unneeded).write_text("not needed")
    return folder


def test_published_layout(published, ours):
    assert len(list(published.glob("transformer/*.safetensors"))) > 2
    assert_same_image(render(Cosmos3ImagePipeline.from_pretrained(published)), render(ours("nano")))


def test_only_the_needed_files_are_downloaded(published, ours, tmp_path, monkeypatch):
    def download(repository, allow_patterns, revision):
        assert (repository, revision) == ("nvidia/Cosmos3-Nano", "main")
        for name in (str(file.relative_to(published)) for file in published.rglob("*") if file.is_file()):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "hub" / name).symlink_to(published / name)
        return tmp_path / "hub"

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    pipe = Cosmos3ImagePipeline.from_pretrained("nvidia/Cosmos3-Nano", revision="main", sound_tokenizer=None)
    assert_same_image(render(pipe), render(ours("nano")))
    assert {path.name for path in (tmp_path / "hub").iterdir()} == {
        "config.json",
        "model_index.json",
        "scheduler",
        "text_tokenizer",
        "transformer",
        "vae",
    }


def test_keys_may_start_with_model(folder, ours):
    edit_weights(folder / WEIGHTS, lambda weights: {f"model.{key}": tensor for key, tensor in weights.items()})
    assert_same_image(render(Cosmos3ImagePipeline.from_pretrained(folder)), render(ours("nano")))


@pytest.mark.parametrize("family", ["nano", "edge", "mini"])
def test_a_saved_folder_loads_here_and_in_stock_diffusers(ours, family, tmp_path):
    ours(family).save_pretrained(tmp_path, max_shard_size="1MB")
    again = Cosmos3ImagePipeline.from_pretrained(tmp_path)
    assert_same_image(render(again), render(ours(family)))
    assert again.defaults == ours(family).defaults
    theirs = quiet(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    assert type(theirs) is diffusers.Cosmos3OmniPipeline
    assert_close(theirs(**SETTINGS, num_frames=1, generator=seeded()).video, render(again))


def test_a_saved_checkpoint_sees_as_its_source_does(folder_of, tmp_path):
    source = Cosmos3ImagePipeline.from_pretrained(write_seeing_cosmos3(folder_of("edge"), tmp_path / "seeing", "edge"))
    chat = chat_about(noise_picture(16, 16), "What?")
    source.save_pretrained(tmp_path / "saved")
    saved = Cosmos3ImagePipeline.from_pretrained(tmp_path / "saved")
    first, second = (TextPipeline.from_pipe(pipe)(chat, max_new_tokens=4) for pipe in (source, saved))
    assert first.token_ids == second.token_ids


def test_saving_over_the_folder_it_came_from(published):
    pipe = Cosmos3ImagePipeline.from_pretrained(published)
    expected = render(pipe)
    for _ in range(2):
        pipe.save_pretrained(published)
        assert_same_image(render(pipe), expected)
        pipe = Cosmos3ImagePipeline.from_pretrained(published)
    assert len(list(published.glob("transformer/*"))) == 2
    assert_same_image(render(pipe), expected)


def test_distilled_sigmas_from_the_modular_index_survive_saving(folder, tmp_path):
    (folder / "model_index.json").rename(folder / "modular_model_index.json")
    edit_json(folder / "modular_model_index.json", is_distilled=True, distilled_sigmas=DISTILLED_SIGMAS)
    diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True).save_pretrained(folder / "scheduler")
    Cosmos3ImagePipeline.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert quiet(Cosmos3ImagePipeline.from_pretrained(tmp_path / "saved"))("a", height=16, width=16).stats.steps == 4


def test_dtype_is_the_checkpoints_own_and_from_pipe_keeps_it(pipe, tmp_path):
    pipe.to(torch.bfloat16).save_pretrained(tmp_path)
    loaded = Cosmos3ImagePipeline.from_pretrained(tmp_path)
    shared = Cosmos3ImagePipeline.from_pipe(loaded)
    assert shared.transformer is loaded.transformer
    assert shared.dtype == shared.vae.dtype == torch.bfloat16
    assert shared.transformer.time_embedder.linear_1.weight.dtype == torch.float32
    assert Cosmos3ImagePipeline.from_pretrained(tmp_path, torch_dtype=torch.float32).dtype == torch.float32


def without(name):
    return lambda weights: {key: tensor for key, tensor in weights.items() if key != name}


DAMAGE = {
    "missing .layers.1.mlp.up_proj.weight": lambda f: edit_weights(f / WEIGHTS, without("layers.1.mlp.up_proj.weight")),
    "misshapen .norm.weight is .3.": lambda f: edit_weights(f / WEIGHTS, lambda w: w | {"norm.weight": torch.ones(3)}),
    "unexpected .extra": lambda f: edit_weights(f / WEIGHTS, lambda w: w | {"extra": torch.ones(3)}),
    "safetensors is cut short": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-100]),
    "LFS pointer": lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "transformer lacks": lambda f: (f / WEIGHTS).unlink(),
    "vae lack 1 tensors": lambda f: edit_weights(f / WEIGHTS.replace("transformer", "vae"), without("quant_conv.bias")),
    "vae do not fit": lambda f: edit_json(f / "vae/config.json", base_dim=16),
    "vae/config.json is missing": lambda f: (f / "vae").rename(f / "elsewhere"),
    "tokenizer.json is missing": lambda f: (f / "text_tokenizer/tokenizer.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "transformer/config.json").write_text("{"),
    "quantized": lambda f: edit_json(f / "transformer/config.json", quantization_config={"quant_algo": "NVFP4"}),
    "not a Cosmos3 pipeline": lambda f: edit_json(f / "model_index.json", _class_name="FluxPipeline"),
    "newer version": lambda f: (f / "omni_defaults.json").write_text('{"format_version": 2}'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(CheckpointError, match=message):
        Cosmos3ImagePipeline.from_pretrained(folder)


@pytest.mark.parametrize(
    ("file", "tensor", "named"),
    [
        (WEIGHTS, "layers.0.mlp.up_proj.weight_quantizer._scale", "blockwise FP8"),
        ("transformer/model.safetensors", "layers.0.mlp.up_proj.weight_global_scale", "blockwise NVFP4"),
        ("transformer/nano.gguf", "any", "GGUF"),
    ],
)
def test_community_quantizations_are_refused_by_name(folder, file, tensor, named):
    (folder / WEIGHTS).unlink()
    save_file({tensor: torch.ones(2)}, folder / file)
    with pytest.raises(OSError, match=f"quantized in .*{named}"):
        Cosmos3ImagePipeline.from_pretrained(folder)


def test_the_transformer_alone_takes_a_dtype_and_no_unknown_option(folder):
    assert (
        Cosmos3VFMTransformer.from_pretrained(folder, subfolder="transformer", dtype=torch.float16).dtype
        == torch.float16
    )
    with pytest.raises(TypeError, match="`nonsense`"):
        Cosmos3VFMTransformer.from_pretrained(folder / "transformer", nonsense=1)


def test_json_saved_by_a_windows_editor(folder, ours):
    for name, encoding in (("model_index.json", "utf-8-sig"), ("transformer/config.json", "utf-16")):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text())), encoding=encoding)
    assert_same_image(render(Cosmos3ImagePipeline.from_pretrained(folder)), render(ours("nano")))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("minni", {}, r"built-in model \(mini, mini-judge, mini-text, mini-world\)"),
        ("./no/such/folder", {}, "not a folder"),
        ("mini", {"use_safetensors": False}, "cannot be turned off"),
        ("mini", {"variant": "fp16"}, "`variant` is not an option"),
        ("mini", {"torch_dtype": "bf16"}, "torch.bfloat16"),
        ("mini", {"device_map": "sequential"}, "one device"),
        ("mini", {"revision": "fp8"}, "`revision`"),
    ],
)
def test_bad_loading_arguments(name, options, message):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        Cosmos3ImagePipeline.from_pretrained(name, **options)
