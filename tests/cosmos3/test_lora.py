import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from omni_pipelines.apps.cli import main
from tests.helpers.adapters import GENERATION_TOWER, TEXT_TOWER, random_adapter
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
FRAMEWORK = {"to_k": "k_proj", "to_v": "v_proj", "add_q_proj": "q_proj_moe_gen"}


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
    assert_close(draw(pipe, lora={}), plain, 1e-5)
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
    assert_close(draw(pipe, lora={}), plain, 1e-5)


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


@pytest.fixture
def stock_pipe(folder_of):
    return quiet(diffusers.Cosmos3OmniPipeline.from_pretrained(folder_of("nano")))


def draw_with(folder_of, tensors, weight=1.0):
    pipe = load(folder_of("nano"))
    pipe.load_lora_weights(tensors, "only")
    pipe.set_adapters("only", weight)
    return draw(pipe)


def test_kohyas_and_cosmos_frameworks_keys(folder_of):
    kohya, framework = {}, {}
    for key, tensor in random_adapter(0).items():
        layer, role, _ = key.rsplit(".", 2)
        flat = "lora_unet_" + layer.replace(".", "_")
        kohya[f"{flat}.{'lora_down' if role == 'lora_A' else 'lora_up'}.weight"] = tensor
        kohya[f"{flat}.alpha"] = torch.tensor(4.0)
        parent, _, last = layer.rpartition(".")
        framework[f"net.language_model.model.{parent}.{FRAMEWORK.get(last, last)}.{role}.weight"] = tensor
    expected = draw_with(folder_of, random_adapter(0), 2.0)
    assert_close(draw_with(folder_of, kohya), expected)
    with pytest.warns(UserWarning, match="twice the rank"):
        assert_close(draw_with(folder_of, framework), expected)


@pytest.mark.parametrize("options", [{"r": 2}, {"r": 1, "decompose_both": True}, {"r": 16}])
def test_lokr_matches_pefts(pipe, stock_pipe, options):
    torch.manual_seed(0)
    config = peft.LoKrConfig(target_modules=["add_q_proj", "to_v"], alpha=3, init_weights=False, **options)
    peft.inject_adapter_in_model(config, stock_pipe.transformer)
    expected = stock_pipe(**SMALL, num_frames=1, generator=seeded()).video
    tensors = peft.get_peft_model_state_dict(stock_pipe.transformer)
    assert_differs(draw(pipe), expected)
    pipe.load_lora_weights(tensors, "peft", metadata=config.to_dict())
    assert_close(draw(pipe), expected)

    lycoris = {f"lycoris_{key.rpartition('.')[0].replace('.', '_')}.alpha": torch.tensor(3.0) for key in tensors}
    lycoris |= {"lycoris_" + key.replace(".", "_", key.count(".") - 1): tensor for key, tensor in tensors.items()}
    pipe.load_lora_weights(lycoris, "lycoris")
    is_split = any(key.endswith("_b") for key in tensors)
    pipe.set_adapters("lycoris", 1.0 if is_split else 3 / options["r"])  # Unsplit, LyCORIS ignores alpha.
    assert_close(draw(pipe), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("layers.0.self_attn.to_q.hada_w1_a", "LoHa"),
        ("layers.0.self_attn.to_k.dora_scale", "DoRA"),
        ("layers.0.self_attn.to_q.lokr_w1", "LoKr adapter's .* do not fit together"),
        ("layers.0.self_attn.to_k.lora_A.other.weight", "there twice"),
        ("text_encoder.layers.0.self_attn.to_k.lora_A.weight", "matches no weight"),
    ],
)
def test_never_a_part_of_an_adapter(pipe, extra, message):
    with pytest.raises(ValueError, match=message):
        pipe.transformer.load_lora_adapter(random_adapter(0) | {extra: torch.ones(2, 64)})
    assert pipe.get_list_adapters() == {}


def test_listing_disabling_swapping_and_deleting(pipe, folder_of):
    plain = draw(pipe)
    text, media, other = random_adapter(0, TEXT_TOWER), random_adapter(1, GENERATION_TOWER), random_adapter(2)
    pipe.load_lora_weights(text, "text_v1.5")
    pipe.disable_lora()
    assert_close(draw(pipe), plain, 1e-5)
    pipe.enable_lora()
    assert_close(draw(pipe), draw_with(folder_of, text))
    assert_close(draw(pipe, lora={"text_v1.5": 0.3}), draw_with(folder_of, text, 0.3))

    pipe.load_lora_weights(media, "media")
    pipe.set_adapters(["text_v1.5", "media"], [{"transformer": 0.0}, 0.5])
    pipe.load_lora_weights(other, "media", hotswap=True)
    assert pipe.get_list_adapters() == {"transformer": ["text_v1.5", "media"]}
    assert_close(draw(pipe), draw_with(folder_of, other, 0.5))

    pipe.set_adapters("media")
    pipe.delete_adapters("media")
    assert pipe.get_active_adapters() == []
    assert_close(draw(pipe), plain, 1e-5)
    pipe.delete_adapters(["text_v1.5"])
    assert pipe.get_list_adapters() == {}


def test_a_weight_for_some_layers(pipe, folder_of):
    tensors = random_adapter(0)
    pipe.load_lora_weights(tensors, "a")
    pipe.set_adapters("a", {"transformer": {"to_k": 0.0, "to_v": 0.0}})
    assert_close(draw(pipe), draw_with(folder_of, {key: x for key, x in tensors.items() if ".to_" not in key}))
    for wrong, message in [({"unet": 1}, "Only the component"), ({"transformer": {"down": 1}}, "no layer")]:
        with pytest.raises(ValueError, match=message):
            pipe.set_adapters("a", wrong)


def test_an_adapter_beside_a_fused_one_is_refused_until_it_is_fused_too(pipe):
    for seed, name in enumerate("ab"):
        pipe.load_lora_weights(random_adapter(seed), name)
    pipe.set_adapters(["a", "b"])
    expected = draw(pipe)
    pipe.fuse_lora(adapter_names=["a"], components=["transformer"], safe_fusing=True)
    with pytest.raises(ValueError, match="'b' shares layers with a fused one"):
        draw(pipe)
    pipe.fuse_lora(adapter_names=["b"])
    assert (pipe.fused_loras, pipe.num_fused_loras) == ({"a", "b"}, 2)
    assert_close(draw(pipe), expected)


def test_an_adapter_made_and_saved_here_loads_in_diffusers(pipe, stock_pipe, folder_of, tmp_path):
    plain = draw(pipe)
    targets = {"target_modules": ["to_v", "add_q_proj", "proj_out"], "rank_pattern": {"to_v": 2}}
    pipe.transformer.add_adapter(peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **targets))
    expected = draw(pipe)
    pipe.transformer.save_lora_adapter(tmp_path / "model")
    stock_pipe.transformer.load_lora_adapter(
        tmp_path / "model", prefix=None, weight_name="pytorch_lora_weights.safetensors"
    )
    assert_close(stock_pipe(**SMALL, num_frames=1, generator=seeded()).video, expected)
    assert_differs(expected, plain)

    tensors, config = pipe.lora_state_dict(tmp_path / "model", return_lora_metadata=True)
    assert len(tensors) == 2 * (3 + 3 + 1)
    inner = peft.get_peft_model_state_dict(pipe.transformer)
    pipe.save_lora_weights(tmp_path / "pipeline", inner, transformer_lora_adapter_metadata=config)
    assert_close(draw_with(folder_of, tmp_path / "pipeline"), expected)


@pytest.mark.parametrize("options", [{"lora_alpha": 9}, {"use_rslora": True, "alpha_pattern": {"to_v": 1}}])
def test_a_bare_state_dict_has_the_strength_of_its_file(pipe, folder_of, tmp_path, options):
    config = peft.LoraConfig(r=3, target_modules=["add_q_proj", "to_v"], init_lora_weights=False, **options)
    pipe.transformer.add_adapter(config)
    pipe.transformer.save_lora_adapter(tmp_path)
    assert_close(draw_with(folder_of, pipe.lora_state_dict(tmp_path)), draw(pipe))


@pytest.mark.filterwarnings("error:Already found")
def test_a_second_adapter_loads_without_a_warning(pipe):
    pipe.load_lora_weights(random_adapter(0), "first")
    pipe.load_lora_weights(random_adapter(1), "second")
    assert pipe.get_active_adapters() == ["second"]


def test_fusing_twice_and_changes_while_disabled(pipe, folder_of):
    plain = draw(pipe)
    pipe.load_lora_weights(random_adapter(0), "a")
    pipe.fuse_lora()
    with pytest.raises(ValueError, match="fused already"):
        pipe.fuse_lora(0.5)
    pipe.fuse_lora()
    pipe.unfuse_lora()
    pipe.disable_lora()
    pipe.set_adapters("a", 0.5)
    pipe.load_lora_weights(random_adapter(1), "a", hotswap=True)
    assert_close(draw(pipe), plain, 1e-5)
    pipe.enable_lora()
    assert_close(draw(pipe), draw_with(folder_of, random_adapter(1), 0.5))
    with pytest.raises(TypeError, match="`scale` is not an option"):
        pipe.load_lora_weights(random_adapter(1), scale=0.3)


def test_loading_an_adapter_does_not_empty_the_modules_of_another_thread(pipe):
    adapter, loader, devices = random_adapter(0), threading.current_thread(), []

    def build_elsewhere(*_):
        if threading.current_thread() is loader:
            devices.append(pool.submit(torch.nn.Linear, 1, 1).result().weight.device.type)

    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with ThreadPoolExecutor(1) as pool, hook(build_elsewhere):
        pipe.load_lora_weights(adapter)
    assert set(devices) == {"cpu"}
