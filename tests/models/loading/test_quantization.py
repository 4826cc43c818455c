"""`quantize="int8-dynamic"` on a CPU, against diffusers and transformers with rounded weights and inputs."""

import sys
import weakref

import diffusers
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import omni_kernels as kernels
from omni_models.loading.files import WeightFiles
from omni_pipelines import SeaCacheConfig, TextPipeline, read_metadata, render_batch
from omni_pipelines.apps import cli
from omni_pipelines.apps.cli.serve import Serve
from omni_pipelines.apps.comparison import relative_error
from omni_pipelines.cosmos3.memory import Estimator, Loading
from omni_pipelines.cosmos3.plan import Workload
from tests.helpers.checkpoints import assert_close, load, quiet, seeded, write_adapter, write_fp8

IMAGE = {"prompt": "a cube", "height": 32, "width": 48, "num_inference_steps": 4, "output_type": "latent"}
DYNAMIC = {"quantize": "int8-dynamic"}


def rounded(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


def emulate_int8(layers, rounds_input):
    for name, linear in layers.named_modules():
        if isinstance(linear, nn.Linear):
            linear.weight.data = rounded(linear.weight.data)
            if rounds_input(name):
                linear.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))


def assert_nearer(actual, emulated, exact):
    """A value near a tie may round the other way, so the two do not agree to float32's precision."""
    assert relative_error(actual, emulated) < 0.25 * relative_error(exact, emulated)


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_images_match_diffusers_with_rounded_matmuls(folder_of, family):
    def draw(pipeline, **options):
        return pipeline(**IMAGE | {"num_inference_steps": 1}, guidance_scale=1.0, generator=seeded(), **options)

    stock = quiet(diffusers.Cosmos3OmniPipeline.from_pretrained(folder_of(family)))
    emulate_int8(stock.transformer.layers, lambda name: False)
    weights_only = draw(stock, num_frames=1).video
    emulate_int8(stock.transformer.layers, lambda name: "_gen" in name or "add_" in name)
    actual = draw(load(folder_of(family), **DYNAMIC), recipe="diffusers").images
    assert_nearer(actual, draw(stock, num_frames=1).video, weights_only)


@pytest.mark.parametrize("compile", [False, True])
def test_text_matches_transformers_with_rounded_matmuls(llm_folder, compile):
    folder, prompt = llm_folder("qwen2"), list(range(9))
    llm = TextPipeline.from_pretrained(folder, **DYNAMIC)
    if compile:
        llm.compile(backend="aot_eager")
    result = llm([prompt], max_new_tokens=4, logprobs=1)
    (answer,) = result.token_ids
    stock = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def logprobs():
        logits = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(answer)), answer]

    emulate_int8(stock.model.layers, lambda name: False)
    weights_only = logprobs()
    emulate_int8(stock.model.layers, lambda name: True)
    assert_nearer(torch.tensor([token.logprob for token in result.logprobs[0]]), logprobs(), weights_only)


@pytest.mark.parametrize(
    ("edge", "cache", "expected"),
    [
        (3, None, "---++++++++++---"),
        (3, SeaCacheConfig(threshold=0), "--++++--"),
        (3, None, "-++-"),
        (3, None, "++"),
        (0, None, "++++"),
    ],
)
def test_the_first_and_last_steps_keep_their_activations(folder_of, monkeypatch, edge, cache, expected):
    pipe, calls, by_step = load(folder_of("nano"), **DYNAMIC), [], []
    pipe.transformer.full_precision_steps = edge
    monkeypatch.setattr(kernels.fused_layers, "uses_native", False)
    for op in (kernels.int8_linear, kernels.int8_gated_linear):
        monkeypatch.setattr(kernels, op.name, lambda *arguments, op=op: calls.append(arguments[-1]) or op(*arguments))

    def count(*_):
        by_step.append(sum(calls))
        calls.clear()

    pipe(**IMAGE | {"num_inference_steps": len(expected)}, step_cache=cache, callback_on_step_end=count)
    assert by_step == [18 if sign == "+" else 0 for sign in expected]  # six in each of three layers


@pytest.mark.parametrize("way", ["compile", "lora", "low_memory", "bfloat16", "cache-dit"])
def test_it_goes_with_the_other_options(folder_of, tmp_path, way):
    options = {"low_memory": way == "low_memory"}
    if way == "lora":
        options["lora"] = {write_adapter(tmp_path, folder_of("nano"), ["add_q_proj", "down_proj"]): 1.0}
    pipe = load(folder_of("nano"), **options, **DYNAMIC)
    if way == "compile":
        pipe.compile(backend="aot_eager")
    if way == "bfloat16":
        pipe.to(torch.bfloat16)
    if way == "cache-dit":
        pipe.enable_cache(pytest.importorskip("cache_dit").DBCacheConfig(Fn_compute_blocks=1))
    linear = pipe.transformer.gen_layers[0].mlp.up_proj
    assert (linear.weight.dtype, linear.weight_scale.dtype) == (torch.int8, torch.float32)
    assert_close(pipe(**IMAGE, seed=0).images, load(folder_of("nano"), **options)(**IMAGE, seed=0).images, 0.05)


def test_it_needs_no_torchao_and_the_estimate_counts_its_weights(folder_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    pipe = load(folder_of("nano"), **DYNAMIC)
    real = sum(weight.nbytes for part in (pipe.transformer, pipe.vae) for weight in part.parameters())
    estimate = Estimator.of(folder_of("nano")).footprint(Workload(64, 64), Loading(torch.float32, **DYNAMIC))
    assert estimate.weights == real


def test_a_saved_image_records_it_and_is_repeated(tmp_path):
    first, second, changed = (str(tmp_path / name) for name in ("first.png", "second.png", "changed.png"))
    size = ["--height", "32", "--width", "32", "--steps", "4"]
    assert cli.main(["generate", "a red cube", *size, "--quantize", "int8-dynamic", "-o", first]) == 0
    assert cli.main(["generate", "--from", first, "-o", second]) == 0
    assert read_metadata(second)["quantize"] == "int8-dynamic"
    assert "not_recorded" not in read_metadata(second)

    pipe = load("mini", **DYNAMIC)
    pipe.transformer.full_precision_steps = 0
    pipe(**IMAGE | {"output_type": "pil"}).save(changed)
    assert read_metadata(changed)["not_recorded"] == ["full_precision_steps = 0"]


def test_the_commands_pass_it_to_a_language_model(llm_folder, monkeypatch):
    folder, matmul, calls = str(llm_folder("qwen2")), kernels.int8_linear, []
    monkeypatch.setattr(kernels.fused_layers, "uses_native", False)
    monkeypatch.setattr(kernels, "int8_linear", lambda *arguments: calls.append(arguments[-1]) or matmul(*arguments))
    assert cli.main(["chat", "Hello", "-m", folder, "--max-new-tokens", "2", "--quantize", "int8-dynamic"]) == 0
    assert calls and all(calls)
    llm = Serve(model=folder, **DYNAMIC)._load().llm
    assert llm.model.quantization == "int8-dynamic"


def test_a_batch_is_rendered_again_when_the_kind_changes(folder_of, tmp_path):
    jobs = [{"name": "a", "prompt": "a cube", "height": 32, "width": 48, "num_inference_steps": 2, "seed": 0}]
    for kind in ("int8", "int8-dynamic"):
        render_batch(jobs, tmp_path, folder_of("nano"), quantize=kind)
        assert read_metadata(tmp_path / "a.png")["quantize"] == kind


def test_what_cannot_run_is_refused_by_name(folder, llm_folder, tmp_path):
    for read in (load, TextPipeline.from_pretrained):
        with pytest.raises(ValueError, match="cannot be fp8-dynamic on cpu"):  # before the model is looked for
            read("nowhere", quantize="fp8-dynamic", device_map="cpu")
        with pytest.raises(ValueError, match="should be one of int8, fp8, int8-dynamic, fp8-dynamic"):
            read("nowhere", quantize="int4")
    with pytest.raises(ValueError, match="mixture of experts"):
        TextPipeline.from_pretrained(llm_folder("qwen3-moe"), **DYNAMIC)
    with pytest.raises(ValueError, match="cannot be saved"):
        load(folder, **DYNAMIC).save_pretrained(tmp_path / "saved")
    write_fp8(folder, first_steps=0, last_steps=0)
    for read in (load, TextPipeline.from_pretrained):
        with pytest.raises(ValueError, match="this one is in FP8"):
            read(folder, **DYNAMIC)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize fp8-dynamic --device cpu", "FP8 matmuls need an NVIDIA GPU"),
        ("--revision fp8", "selects a version on the Hub, but 'mini' is on this machine"),
    ],
)
def test_the_command_says_why_it_cannot_load_the_model(flags, message, capsys):
    assert cli.main(["generate", "a cube", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"low_memory": True}, {"device_map": "auto"}], ids=str)
def test_loading_never_holds_two_layers_in_full_precision(folder_of, monkeypatch, options):
    read, matrices, most = WeightFiles.read, [], 0

    def watched(files, keys):
        nonlocal most
        tensors = read(files, keys)
        in_layers = {key: x for key, x in tensors.items() if key.startswith("layers.") and x.ndim == 2}
        matrices.extend(weakref.ref(x.untyped_storage()) for x in in_layers.values())
        most = max(most, sum(matrix() is not None for matrix in matrices))
        return tensors

    monkeypatch.setattr(WeightFiles, "read", watched)
    load(folder_of("nano"), **DYNAMIC, **options)
    assert len(matrices) >= 21 and most == 7  # A layer has seven.
