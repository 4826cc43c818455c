import diffusers
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from omni_pipelines.apps.cli import main
from tests.helpers.adapters import GENERATION_TOWER, random_adapter
from tests.helpers.checkpoints import assert_close, assert_differs, load, quiet, seeded

SMALL = {"prompt": "a cube", "height": 32, "width": 48, "num_inference_steps": 3, "output_type": "latent"}
CONFIGS = {
    "both": {
        "target_modules": ["to_v", "add_q_proj", "to_add_out", "down_proj", "proj_in", "linear_1"],
        "r": 4,
        "lora_alpha": 2,
    }
    | {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"mlp.down_proj": 7}},
    "text": {"target_modules": ["to_k", "to_v"], "r": 3, "lora_alpha": 3, "use_rslora": True},
}


def draw(pipe, **arguments):
    return pipe(**SMALL, seed=0, recipe="diffusers", session="alice", **arguments).images


@pytest.fixture(scope="module")
def adapted(folder_of, tmp_path_factory):
    """The folder of two adapters that diffusers saved, and its result for any weights of them."""
    folder, stock = (
        tmp_path_factory.mktemp("lora"),
        quiet(diffusers.Cosmos3OmniPipeline.from_pretrained(folder_of("nano"))),
    )
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        stock.transformer.add_adapter(peft.LoraConfig(**config, init_lora_weights=False), name)
        stock.transformer.save_lora_adapter(folder / name, name)

    def theirs(**weights):
        stock.transformer.set_adapters(list(weights), list(weights.values()))
        return stock(**SMALL, num_frames=1, generator=seeded()).video

    return folder, theirs


@pytest.mark.parametrize("low_memory", [False, True])
def test_every_change_of_adapter_matches_diffusers(folder_of, adapted, low_memory):
    (folder, theirs), pipe = adapted, load(folder_of("nano"), low_memory=low_memory)
    plain = draw(pipe)
    pipe.load_lora_weights(folder / "both", "both")
    assert_close(draw(pipe), theirs(both=1.0)), assert_differs(draw(pipe), plain)
    pipe.load_lora_weights(next((folder / "text").iterdir()), "text")
    for weights in ({"text": 1.0}, {"text": 0.3}, {"both": 0.5, "text": 2.0}):
        pipe.set_adapters(list(weights), list(weights.values()))
        assert_close(draw(pipe), theirs(**weights))
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), plain)


def test_fusing_and_saving(pipe, adapted, tmp_path):
    (folder, theirs), plain = adapted, draw(pipe)
    pipe.load_lora_weights(folder / "both")
    pipe.fuse_lora(0.5)
    assert_close(draw(pipe), theirs(both=0.5))
    with pytest.raises(ValueError, match="unfuse"):
        pipe.set_adapters("default_0", 1.0)
    with pytest.raises(ValueError, match="LoRA is loaded"):
        pipe.save_pretrained(tmp_path)
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path)
    assert_close(draw(load(tmp_path)), theirs(both=0.5)), assert_differs(draw(pipe), plain)


def test_unfusing_gives_the_base_model_and_a_free_choice_back(pipe, adapted):
    (folder, theirs), plain = adapted, draw(pipe)
    pipe.load_lora_weights(folder / "both", "both")
    pipe.fuse_lora()
    pipe.unfuse_lora()
    assert_close(draw(pipe), theirs(both=1.0))
    pipe.set_adapters("both", 0.3)
    assert_close(draw(pipe), theirs(both=0.3))
    pipe.unload_lora_weights()
    assert_close(draw(pipe), plain, 1e-5)


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_call_chooses_its_own_adapters_and_leaves_the_pipelines_alone(folder_of, adapted, low_memory):
    (folder, theirs), pipe = adapted, load(folder_of("nano"), low_memory=low_memory)
    plain = draw(pipe)
    pipe.load_lora_weights(folder / "both", "both")
    pipe.load_lora_weights(folder / "text", "text")
    pipe.set_adapters("both", 0.7)
    usual = draw(pipe)
    choices = [{"text": 1.0}, {"text": 0.3}, {"text": 2.0, "both": 0.5}]
    for weights in choices:
        assert_close(draw(pipe, lora=weights), theirs(**weights))
    assert_close(draw(pipe, lora={}), plain, 1e-6)
    assert torch.equal(draw(pipe), usual)

    again = pipe(**SMALL, seed=0, recipe="diffusers", lora=choices[0])
    assert again.stats.text_tokens_computed == 0  # Each choice has kept its own text K/V.
    assert again.settings[0]["lora"] == choices[0]
    assert_close(again.images, theirs(**choices[0]))


def test_choices_that_differ_only_in_the_generation_tower_share_their_text(pipe):
    pipe.load_lora_weights(random_adapter(0, GENERATION_TOWER), "style")
    first, second = (pipe(**SMALL, seed=0, lora=weights) for weights in (None, {"style": 0.2}))
    assert second.stats.text_tokens_computed == 0
    assert_differs(first.images, second.images)


def test_a_choice_holds_after_hooks_were_added_and_removed(pipe):
    plain = draw(pipe)
    pipe.load_lora_weights(random_adapter(0), "style")
    pipe.enable_model_cpu_offload(device="cpu")
    pipe.remove_all_hooks()
    assert_close(draw(pipe, lora={}), plain, 1e-6)


def test_a_choice_that_cannot_be_met_is_refused(pipe):
    with pytest.raises(ValueError, match="no adapter 'style'"):
        draw(pipe, lora={"style": 1})
    pipe.load_lora_weights(random_adapter(0), "style")
    for wrong in ("style", {"style": "strong"}, {"style": float("nan")}):
        with pytest.raises(ValueError, match="`lora`"):
            draw(pipe, lora=wrong)
    pipe.fuse_lora()
    with pytest.raises(ValueError, match="unfuse"):
        draw(pipe, lora={})
    pipe.unfuse_lora()
    pipe.enable_model_cpu_offload(device="cpu")
    with pytest.raises(ValueError, match="offload"):
        draw(pipe, lora={"style": 1})


def test_on_quantized_weights_it_works_unfused(folder_of, adapted):
    pipe = load(folder_of("nano"), quantize="int8", lora={adapted[0] / "both": 1.0})
    assert_close(draw(pipe), adapted[1](both=1.0), 0.05)
    with pytest.raises(ValueError, match="cannot be fused"):
        pipe.fuse_lora()


def test_an_adapter_that_does_not_fit_changes_nothing(pipe, adapted):
    tensors, plain = load_file(next((adapted[0] / "text").iterdir())), draw(pipe)
    key = next(key for key in tensors if "lora_A" in key)
    for wrong, message in [
        ({f"blocks.{name}": x for name, x in tensors.items()}, "matches no weight"),
        (tensors | {key: tensors[key][:, 1:]}, "do not fit"),
        ({key: tensors[key]}, "do not fit"),
        ({}, "no weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe.load_lora_weights(wrong)
    with pytest.raises(ValueError, match="no adapter 'a'"):
        pipe.set_adapters("a")
    assert torch.equal(draw(pipe), plain)


def test_the_flag(folder_of, adapted, tmp_path):
    flags = f"--lora {adapted[0] / 'both'}=0.5 --width 32 --height 32 --steps 2 --seed 0 -o {tmp_path / 'a.png'}"
    assert main(["generate", "a", "-m", str(folder_of("nano")), *flags.split()]) == 0
    pipe = load(folder_of("nano"))
    pipe.load_lora_weights(adapted[0] / "both", "mine")
    pipe.set_adapters("mine", 0.5)
    assert (
        Image.open(tmp_path / "a.png").tobytes()
        == pipe("a", width=32, height=32, num_inference_steps=2, seed=0).images[0].tobytes()
    )
