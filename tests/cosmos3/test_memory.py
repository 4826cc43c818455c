"""Streaming, offload, half precision on a CPU, quantization, and the estimates."""

import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import cache_dit
import pytest
import torch

import omni_kernels as kernels
from benchmarks import configs
from omni_models.loading.files import CheckpointError
from omni_pipelines import Cosmos3VideoPipeline, SeaCacheConfig, TextPipeline
from omni_pipelines.apps.comparison import relative_error
from omni_pipelines.apps.pipelines import pipeline_class
from omni_pipelines.cosmos3.memory import Estimator, Loading
from omni_pipelines.cosmos3.plan import Workload
from tests.helpers.backends import use_torch_versions
from tests.helpers.checkpoints import assert_close, load, replace_weights, write_fp8
from tests.helpers.media import smooth_frames

SMALL = {"height": 32, "width": 48, "num_inference_steps": 8, "seed": 0, "output_type": "pt", "negative_prompt": "no"}


def draw(pipe, prompt="a cube", **changes):
    return pipe(prompt, **SMALL | changes)[0]


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_streamed_equals_resident_with_one_layer_alive_at_a_time(ours, folder_of, family, monkeypatch):
    pipe, alive = load(folder_of(family), low_memory=True), []
    source = pipe.transformer.text_source

    def filled(*arguments, fill=source.filled):
        assert not any(layer() for layer in alive)
        alive.append(weakref.ref(layer := fill(*arguments)))
        return layer

    monkeypatch.setattr(source, "filled", filled)
    assert torch.equal(draw(pipe, ["a cube", "a cone"]), draw(ours(family), ["a cube", "a cone"]))
    draw(pipe, seed=1)
    assert len(alive) == 3  # the layers came in once for all four texts, and not for the cached ones
    streamed = {name.split(".")[0] for name, weight in pipe.transformer.named_parameters() if weight.is_meta}
    assert streamed == {"embed_tokens", "text_layers", "norm", "lm_head"}


def test_a_streamed_model_moves_serves_threads_and_saves_whole(ours, folder_of, tmp_path):
    pipe, prompts = load(folder_of("nano"), low_memory=True), [f"cube {n}" for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for prompt, image in zip(prompts, pool.map(lambda prompt: draw(pipe, prompt), prompts), strict=True):
            assert_close(image, draw(ours("nano"), prompt), 1e-6)
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(load(tmp_path)), draw(ours("nano")))
    assert torch.equal(draw(pipe.to("cpu", torch.bfloat16)), draw(load(tmp_path).to(torch.bfloat16)))


def test_files_that_change_under_a_streamed_model_are_an_error(folder):
    pipe = load(folder, low_memory=True)
    load(folder, dtype=torch.float16).save_pretrained(folder)
    with pytest.raises(CheckpointError, match="has changed"):
        draw(pipe)


def write_short_captions(monkeypatch):
    monkeypatch.setattr("omni_pipelines.cosmos3.upsampling.upsampler.INSTRUCTION", "{prompt}")
    monkeypatch.setattr(TextPipeline, "max_positions", 60)
    monkeypatch.setattr("omni_pipelines.Upsampler._caption", lambda *_: "a cube")  # Random weights write none.


def test_upsampling_brings_a_streamed_tower_in_once(ours, folder_of, monkeypatch):
    pipe, asked = load(folder_of("nano"), low_memory=True), []
    expected = TextPipeline.from_pipe(ours("nano"))("a", max_new_tokens=9).token_ids
    assert TextPipeline.from_pipe(pipe)("a", max_new_tokens=9).token_ids == expected
    fill = pipe.transformer.text_source.filled
    monkeypatch.setattr(
        pipe.transformer.text_source, "filled", lambda name, *rest: asked.append(name) or fill(name, *rest)
    )
    write_short_captions(monkeypatch)
    draw(pipe, upsample=True)
    assert asked == ["embed_tokens", "text_layers", "norm", "lm_head", *(f"text_layers.{n}" for n in range(3))]


def test_a_stopped_caption_lets_go_of_the_text_tower_before_the_other_comes_back(folder_of, monkeypatch):
    pipe, towers, alive = load(folder_of("nano"), low_memory=True), weakref.WeakSet(), []

    def stop(self, *_):
        towers.add(self)
        raise KeyboardInterrupt

    monkeypatch.setattr("omni_models.llm.models.CausalLM.forward", stop)
    monkeypatch.setattr(pipe.transformer.gen_layers, "to", lambda device: alive.append(len(towers)))
    with pytest.raises(KeyboardInterrupt):
        draw(pipe, upsample=True)
    assert alive == [0, 0]


def test_model_offload_fetches_a_part_before_its_device_is_read(folder_of, monkeypatch):
    """Here every device is the CPU, so the order has to show it."""
    pipe, events = load(folder_of("nano"), Cosmos3VideoPipeline, low_memory=True), []
    pipe.enable_model_cpu_offload(device="cpu")
    for name in ("transformer", "sound_tokenizer"):
        hook = getattr(pipe, name)._hf_hook
        monkeypatch.setattr(hook, "pre_forward", lambda _, *given, n=name, **more: events.append(n) or (given, more))
    fill = pipe.transformer.text_source.filled
    monkeypatch.setattr(pipe.transformer.text_source, "filled", lambda *given: events.append("read") or fill(*given))
    monkeypatch.setattr(pipe.sound_tokenizer, "decode", lambda x: events.append("decode") or torch.zeros(1, 2, 9))
    write_short_captions(monkeypatch)
    draw(pipe, upsample=True, num_frames=1, enable_sound=True)
    assert (events[:2], events[-2:]) == (["transformer", "read"], ["sound_tokenizer", "decode"])


def test_group_offload_refuses_the_reasoner(pipe):
    pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(ValueError, match="group offload"):
        draw(pipe, upsample=True)


OFFLOADS = {
    "model": lambda pipe, _: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipe, _: pipe.enable_sequential_cpu_offload(device="cpu"),
    "leaves": lambda pipe, _: pipe.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
    "blocks on disk": lambda pipe, disk: pipe.enable_group_offload(
        torch.device("cpu"), num_blocks_per_group=2, offload_to_disk_path=str(disk)
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloaded_equals_resident_with_every_cache(ours, folder_of, offload, tmp_path):
    pipe, resident = load(folder_of("nano"), Cosmos3VideoPipeline), ours("nano", Cosmos3VideoPipeline)
    OFFLOADS[offload](pipe, tmp_path)
    clip = SMALL | {"num_frames": 5, "enable_sound": True, "image": torch.rand(3, 32, 48), "session": "alice"}
    for number, cache in enumerate([None, SeaCacheConfig(threshold=9), cache_dit.DBCacheConfig(Fn_compute_blocks=1)]):
        actual, expected = (one("a cube", **clip, step_cache=cache) for one in (pipe, resident))
        assert_close(actual.frames, expected.frames, 1e-6), assert_close(actual.audio, expected.audio, 1e-6)
        assert (actual.stats.text_tokens_computed > 0) == (number == 0)
    assert_close(draw(pipe, num_frames=1), draw(resident, num_frames=1), 1e-6)


@pytest.mark.parametrize("device_map", ["balanced", {"transformer": "cpu", "vae": torch.device("cpu")}])
def test_device_maps(ours, folder_of, device_map):
    assert_close(draw(load(folder_of("nano"), device_map=device_map)), draw(ours("nano")))
    assert load(folder_of("nano"), device_map={"vae": "meta"}).vae.device.type == "meta"


def test_a_decode_that_would_not_fit_is_tiled_and_gives_the_same_images(pipe, monkeypatch):
    large = {"height": 288, "width": 32, "num_inference_steps": 1, "num_images_per_prompt": 2}
    whole = draw(pipe, **large)
    monkeypatch.setattr("omni_models.vae.wan.free_bytes", lambda device: 1000)
    with pytest.warns(UserWarning, match="tiled"):
        assert_close(draw(pipe, **large), whole, 1e-6)


def operand_dtypes(profile, *operators):
    events = profile.profiler.kineto_results.events()
    return [event.dtypes()[0] for event in events if any(name in event.name() for name in operators)]


def test_emulated_bfloat16_is_computed_in_float32(folder_of, monkeypatch):
    use_torch_versions(monkeypatch)
    monkeypatch.setitem(kernels.precision._CPU_HAS, torch.bfloat16, False)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((5, 1024), (5000, 1024), (5000,)))
    assert_close(kernels.linear(x, weight, bias), x.double() @ weight.double().T + bias, 3e-3)
    pipe = load(folder_of("nano"), dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        image = draw(pipe)
    assert set(operand_dtypes(profile, "::mm", "::conv2d", "::scaled_dot")) == {"float"}
    assert pipe.dtype == pipe.vae.dtype == torch.bfloat16
    assert_close(image, draw(load(folder_of("nano"))), 0.1)


@pytest.mark.parametrize(("rows", "dtype"), [(1, "c10::BFloat16"), (64, "float")])
def test_slow_bfloat16_instructions_serve_only_matmuls_with_few_rows(rows, dtype, monkeypatch):
    use_torch_versions(monkeypatch)
    monkeypatch.setitem(kernels.precision._CPU_HAS, torch.bfloat16, True)
    monkeypatch.setattr(kernels.precision, "_HAS_SLOW_BFLOAT16", True)
    x, weight = torch.randn(rows, 64).bfloat16(), torch.randn(32, 64).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        out = kernels.linear(x, weight)
    assert operand_dtypes(profile, "aten::mm") == [dtype]
    assert out.dtype == torch.bfloat16
    assert_close(out, x.double() @ weight.double().T, 3e-3)


@pytest.fixture
def fp8(folder, tmp_path):
    """An FP8 checkpoint in ModelOpt's layout, and its dequantized twin."""
    twin = shutil.copytree(folder, tmp_path / "twin")
    replace_weights(twin, write_fp8(folder, first_steps=3, last_steps=2))
    return folder, twin


def test_an_fp8_checkpoint_equals_its_dequantized_twin(fp8, tmp_path, monkeypatch):
    pipe, twin = map(load, fp8)
    pipe.save_pretrained(tmp_path / "saved")
    for same in (pipe, load(fp8[0], low_memory=True), load(tmp_path / "saved")):
        assert_close(draw(same), draw(twin), 1e-6)
    use_torch_versions(monkeypatch)  # The native gate and up would round once where the FP8 layers round twice.
    assert torch.equal(draw(pipe.to(torch.bfloat16)), draw(twin.to(torch.bfloat16)))
    assert pipe.transformer.gen_layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    first, second = (TextPipeline.from_pretrained(folder)("a", max_new_tokens=9).token_ids for folder in fp8)
    assert first == second


@pytest.mark.parametrize("cache", [None, SeaCacheConfig(threshold=0)])
def test_native_fp8_matmuls_follow_the_checkpoints_policy(fp8, monkeypatch, cache):
    """On the CPU's own version of the product."""
    pipe, products, by_step = load(fp8[0]), [], []
    dequantized, product = draw(pipe), kernels.fp8_linear
    pipe.sessions.clear()
    monkeypatch.setattr(kernels, "has_fp8_matmul", lambda device: True)
    monkeypatch.setattr(kernels, "fp8_linear", lambda *arguments: products.append(1) or product(*arguments))
    image = draw(pipe, step_cache=cache, callback_on_step_end=lambda *_: by_step.append(len(products)))
    assert by_step == [0, 0, 0, 21, 42, 63, 63, 63]  # seven in each of the generation tower's three layers
    assert_close(image, dequantized, 0.05)
    assert not torch.equal(image, dequantized)


@pytest.mark.parametrize(("quantize", "low_memory"), [("int8", False), ("fp8", False), ("int8", True)])
def test_quantize(ours, folder_of, quantize, low_memory, tmp_path):
    pipe, exact = load(folder_of("nano"), quantize=quantize, low_memory=low_memory), draw(ours("nano"))
    assert pipe.transformer.gen_layers[2].mlp.up_proj.weight.qdata.dtype.itemsize == 1
    assert 1e-5 < relative_error(draw(pipe), exact) < 0.02
    assert pipe("a cube", **SMALL).stats.text_tokens_computed == 0
    with pytest.raises(ValueError, match="cannot be saved"):
        pipe.save_pretrained(tmp_path)


def configs_only(folder, transformer):
    for part, config in (("transformer", transformer), ("vae", configs.VAE)):
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(config))
    return folder


def test_the_estimate_counts_the_real_weights(ours, folder_of, tmp_path):
    pipe, small = ours("nano"), Workload(256, 256)
    real = sum(weight.nbytes for part in (pipe.transformer, pipe.vae) for weight in part.parameters())
    assert Estimator.of(folder_of("nano")).footprint(small, Loading(torch.float32)).weights == real

    footprint, plain = Estimator.of(configs_only(tmp_path, configs.NANO)).footprint, Loading(torch.bfloat16)
    whole, half = footprint(small, plain).weights, footprint(small, Loading(torch.bfloat16, low_memory=True)).weights
    assert 31e9 < whole < 33e9 and half < 0.51 * whole
    lean = Loading(torch.bfloat16, low_memory=True, quantize="int8")
    assert footprint(small, lean).weights < 10e9 < 17e9 < footprint(small, lean, uses_reasoner=True).weights
    assert footprint(Workload(960, 960, samples=64), plain).working > 3 * footprint(Workload(960, 960), plain).working


@pytest.mark.filterwarnings("ignore:.*(is not made for|asks for)")
@pytest.mark.parametrize(
    ("family", "mode", "arguments"),
    [
        ("distilled", "image", {"num_images_per_prompt": 2, "height": 32}),
        ("edge", "video", {"num_frames": 7, "height": 32}),
        ("nano", "video", {"num_frames": 7, "height": 32, "recipe": "diffusers"}),
        ("nano", "action", {"image": smooth_frames(1, 64, 96)[0], "domain_name": "umi"}),
        ("nano", "transfer", {"controls": {"seg": smooth_frames(9)}, "max_frames": 9999, "height": 32, "width": 64}),
    ],
)
def test_the_estimate_is_for_the_size_that_the_call_runs_at(ours, folder_of, family, mode, arguments):
    workload = Estimator.of(folder_of(family)).plan(mode, arguments).workload
    pipe, seen = ours(family, pipeline_class(mode)), []

    def note_and_stop(_, args):
        seen.extend(segment.latents.shape for segment in args[0][0].segments if segment.kind == "vision")
        raise InterruptedError

    with pipe.transformer.register_forward_pre_hook(note_and_stop), pytest.raises(InterruptedError):
        pipe("a", **arguments)
    shape = (workload.samples, 6, workload.frames // 4 + 1, workload.height // 16, workload.width // 16)
    assert seen == [shape] * workload.vision_segments


def test_the_plan_takes_the_dtype_of_weights_whose_config_states_none(folder_of):
    assert Estimator.of(folder_of("nano")).dtype == torch.float32
