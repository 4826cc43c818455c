"""Every mode and option on CUDA, against the same call on the CPU. A host wait inside a denoising step is an error."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

import omni_kernels as kernels
from omni_models.vae import wan, wan_layers, wan_memory
from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    Estimator,
    SeaCacheConfig,
    render_batch,
)
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.suggestions import Suggestions
from omni_pipelines.diffusion import image_decoder
from tests.gpu import IS_PRETEND, pretend_only
from tests.gpu.counts import logged
from tests.gpu.formats import DYNAMIC_KINDS, needs_fp8
from tests.helpers.checkpoints import assert_close, assert_differs, load, make_vae, seeded, write_adapter, write_fp8
from tests.helpers.convrot import write_convrot
from tests.helpers.engine import decoded_at_once
from tests.helpers.media import read_clip, smooth_frames
from tests.pretend_cuda import memory
from tests.pretend_cuda.streams import LOG

pytestmark = pytest.mark.filterwarnings(
    "error:The Triton", "error:A CUDA graph", "error:`cuda_graphs`", "ignore:.*(is not made for|take effect)"
)

# Triton's interpreter is slow, so the texts are short.
TERSE = {"negative_prompt": "no", "use_system_prompt": False, "add_resolution_template": False}
BASE = {"prompt": "a cube", "num_inference_steps": 3, "seed": 0, "output_type": "pt"}
IMAGE = BASE | TERSE | {"height": 32, "width": 48}
VIDEO = IMAGE | {"num_frames": 5, "add_duration_template": False}
FRAMES = smooth_frames(5, 32, 48)
CONTROLS = {"depth": FRAMES, "edge": FRAMES[::-1]}
MASK = torch.arange(48).expand(32, -1) > 30
SOUND = torch.rand(2, 9000, generator=seeded()) - 0.5
WEIGHTS = {"depth": 1, "edge": 2}
ROBOT = BASE | {"domain_name": "umi", "chunk_size": 4, "resolution_tier": 256, "num_inference_steps": 2}
ROBOT |= {"prompt": '{"actions": "grip"}'}  # Plain words would be wrapped in a long caption.
TRANSFER = VIDEO | {"controls": CONTROLS, "num_video_frames_per_chunk": 5}
MODES = {
    "images": (Cosmos3ImagePipeline, IMAGE | {"prompt": ["a cube", "a red cone"]}),
    "image to video with sound": (Cosmos3VideoPipeline, VIDEO | {"image": FRAMES[0], "enable_sound": True}),
    "video to video": (Cosmos3VideoPipeline, VIDEO | {"video": FRAMES, "num_frames": 9}),
    "an instruction": (Cosmos3ImagePipeline, IMAGE | {"image": FRAMES[0], "normalize_cfg": True}),
    "inpainting": (Cosmos3ImagePipeline, IMAGE | {"image": FRAMES[0], "mask_image": MASK, "strength": 0.7}),
    "a redrawn video with its sound": (
        Cosmos3VideoPipeline,
        VIDEO | {"video": FRAMES, "strength": 0.7, "audio": SOUND},
    ),
    "a last image": (Cosmos3VideoPipeline, VIDEO | {"last_image": FRAMES[0]}),
    "a state row": (Cosmos3ActionPipeline, ROBOT | {"image": FRAMES[0], "state": [0.5] * 10}),
    "transfer": (Cosmos3TransferPipeline, TRANSFER | {"control_guidance": 1.5}),
    "weighted controls": (Cosmos3TransferPipeline, TRANSFER | {"control_weights": WEIGHTS}),
    "policy": (Cosmos3ActionPipeline, ROBOT | {"image": FRAMES[0]}),
    "forward dynamics": (Cosmos3ActionPipeline, ROBOT | {"image": FRAMES[0], "actions": torch.ones(4, 10)}),
    "inverse dynamics": (Cosmos3ActionPipeline, ROBOT | {"video": FRAMES}),
}


def never_waiting(pipe, **arguments):
    """The call's result. After its first step, which checks kernels and records graphs, no step may wait."""

    def watch(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if step < pipe.num_timesteps - 1 else "default")

    try:
        return pipe(**arguments, callback_on_step_end=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_output(actual, expected, tolerance=1e-4):
    for name in ("images", "frames", "audio", "actions"):
        if (wanted := getattr(expected, name, None)) is not None:
            assert_close(getattr(actual, name), wanted, tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode(ours, folder_of, mode):
    kind, arguments = MODES[mode]
    actual = never_waiting(load(folder_of("hearing-nano"), kind, device_map="cuda"), **arguments)
    assert_same_output(actual, ours("hearing-nano", kind)(**arguments))


def test_extending_and_latents(ours, folder_of):
    on_gpu = load(folder_of("hearing-nano"), Cosmos3VideoPipeline, device_map="cuda")
    on_cpu = ours("hearing-nano", Cosmos3VideoPipeline)
    video = {"frames": [FRAMES], "fps": 24, "audio": SOUND[None], "sample_rate": 48_000}
    arguments = VIDEO | {"num_frames": 4, "num_inference_steps": 1}
    assert_same_output(*(pipe.extend(video, **arguments) for pipe in (on_gpu, on_cpu)))
    assert_same_output(*(pipe.decode(pipe.encode(FRAMES), output_type="pt") for pipe in (on_gpu, on_cpu)))


def test_a_video_lays_out_each_vae_weight_once(monkeypatch):
    vae, latents, shapes = make_vae(), torch.randn(6, 6, 2, 3), []
    with torch.no_grad():
        expected = vae.decode(wan._denormalize(vae, latents[None])).sample[0].transpose(0, 1)
    monkeypatch.setattr(wan_memory, "PIXELS_PER_PASS", 1)  # Each latent frame is a chunk.
    for name in ("_channels_last", "_as_phases"):
        lay_out = getattr(wan_layers, name)
        monkeypatch.setattr(wan_layers, name, lambda weight, f=lay_out: shapes.append(weight.shape) or f(weight))
    chunks, counts = [], []
    for chunk in wan.decode_video(vae.cuda(), latents.cuda()):
        chunks.append(chunk)
        counts.append(len(shapes))
    assert_close(torch.cat(chunks), expected)
    assert counts[-1] == counts[3] > 0  # The first chunks see fewer frames than the kernels have taps.


@pytest.mark.parametrize(("family", "frames"), [("nano", 1), ("edge", 5)])
def test_kernels_and_graphs_match_diffusers(folder_of, stock, family, frames):
    pipe = load(folder_of(family), Cosmos3OmniPipeline, device_map="cuda", cuda_graphs=True)
    arguments = {name: value for name, value in VIDEO.items() if name != "seed"} | {"num_frames": frames}
    with logged() as launches:
        for prompt in ("a cube", "a longer prompt"):
            arguments["prompt"] = prompt
            actual = never_waiting(pipe, **arguments, generator=seeded())
            assert_close(actual.video, stock(family)(**arguments, generator=seeded()).video)
    assert kernels.attention.checked
    assert all(op.backend(pipe.device) == "triton" for op in kernels.TRITON_OPS)
    assert launches["graph"] == 6 or not IS_PRETEND  # One recording serves both prompts.


def test_a_distilled_checkpoint(ours, folder_of):
    arguments = IMAGE | {"num_inference_steps": None, "negative_prompt": None}
    actual = never_waiting(load(folder_of("distilled"), device_map="cuda"), **arguments)
    assert_same_output(actual, ours("distilled")(**arguments))


def test_half_precision(ours, folder_of):
    pipe = load(folder_of("nano"), Cosmos3VideoPipeline, device_map="cuda", dtype=torch.float16, cuda_graphs=True)
    assert_same_output(never_waiting(pipe, **VIDEO), ours("nano", Cosmos3VideoPipeline)(**VIDEO), 0.02)


def test_compiled_layers_keep_the_triton_kernels(ours, folder_of):
    pipe, traced = load(folder_of("nano"), device_map="cuda"), []
    if IS_PRETEND:  # Inductor needs a real GPU.
        pipe.compile(backend=lambda graph, _: traced.append(graph.code) or graph)
    else:
        pipe.compile()
    assert_same_output(never_waiting(pipe, **IMAGE), ours("nano")(**IMAGE))
    for name in ("qk_norm_rope", "attention", "add_rms_norm", "gated_silu") if IS_PRETEND else ():
        assert all(f"omni.{name}" in code for code in traced) and traced


def test_threads_record_graphs_side_by_side(ours, folder_of):
    pipes = [load(folder_of("nano"), device_map="cuda", cuda_graphs=True) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda pipe: pipe(**IMAGE), pipes):
            assert_same_output(result, ours("nano")(**IMAGE))


def test_only_calls_on_the_same_stream_share_a_decode(monkeypatch):
    vae, side_stream, batches = load("mini", device_map="cuda").vae, torch.cuda.Stream(), []
    all_latents = [torch.randn(1, 8, 1, 2, 2).cuda() for _ in range(3)]
    expected = [wan.decode_images(vae, latents) for latents in all_latents]
    torch.cuda.synchronize()

    def counted(vae, latents):
        batches.append(len(latents))
        return wan.decode_images(vae, latents)

    monkeypatch.setattr(image_decoder, "decode_images", counted)
    results = decoded_at_once(vae, all_latents, [nullcontext, nullcontext, lambda: torch.cuda.stream(side_stream)])
    side_stream.synchronize()
    assert sorted(batches) == [1, 2]
    for pixels, alone in zip(results, expected, strict=True):
        assert_close(pixels.cpu(), alone.cpu(), 1e-3)


def test_low_memory_fetches_the_text_tower_without_blocking_copies(ours, folder_of):
    pipe = load(folder_of("nano"), device_map="cuda", low_memory=True, cuda_graphs=True)
    with logged("waits") as waits:
        assert_same_output(never_waiting(pipe, **IMAGE), ours("nano")(**IMAGE))
    assert not [place for place in waits if "copy" in place and "streaming.py" in place]


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cuda"),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(device="cuda"),
    "leaves": lambda pipe: pipe.enable_group_offload(torch.device("cuda"), offload_type="leaf_level"),
    "blocks": lambda pipe: pipe.enable_group_offload(torch.device("cuda"), num_blocks_per_group=2),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloads(ours, folder_of, offload):
    """All but the first copy weights in every step, so they may wait."""
    pipe, arguments = load(folder_of("nano"), Cosmos3VideoPipeline), VIDEO | {"enable_sound": True, "image": FRAMES[0]}
    OFFLOADS[offload](pipe)
    actual = never_waiting(pipe, **arguments) if offload == "model" else pipe(**arguments)
    assert_same_output(actual, ours("nano", Cosmos3VideoPipeline)(**arguments))
    assert not any(weight.is_cuda for weight in pipe.transformer.gen_layers.parameters())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="This needs two GPUs.")
@pytest.mark.parametrize("device_map", ["cuda:1", "balanced"])
def test_a_second_device(ours, folder_of, device_map):
    pipe = load(folder_of("nano"), Cosmos3VideoPipeline, device_map=device_map, cuda_graphs=True)
    assert torch.device("cuda:1") in (pipe.transformer.device, pipe.vae.device)
    arguments = VIDEO | {"enable_sound": True, "image": FRAMES[0]}
    assert_same_output(never_waiting(pipe, **arguments), ours("nano", Cosmos3VideoPipeline)(**arguments))


def test_fused_matmuls_take_no_more_memory_and_save_as_published(ours, folder_of, tmp_path):
    pipe = load(folder_of("nano"), device_map="cuda")
    storages = {weight.untyped_storage() for weight in pipe.transformer.parameters()}
    weights = list(pipe.transformer.parameters())
    assert len(storages) == len(weights) - 3 * 6  # In each of six layers, five weights share two tensors.
    assert sum(storage.nbytes() for storage in storages) == sum(weight.nbytes for weight in weights)
    pipe.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(**IMAGE).images, ours("nano")(**IMAGE).images)


def test_layers_move_on_other_threads_to_the_callers_gpu(folder_of):
    layers, threads = load(folder_of("nano")).transformer.gen_layers, set()
    expected = [weight.clone() for weight in layers.parameters()]
    last = torch.device("cuda", torch.cuda.device_count() - 1)

    def move(weight):
        if weight.numel():
            threads.add(threading.current_thread())
        return weight.to(torch.device("cuda", torch.cuda.current_device()))

    with torch.cuda.device(last):
        layers._apply(move)
    assert threading.current_thread() not in threads
    for weight, wanted in zip(layers.parameters(), expected, strict=True):
        assert weight.device == last and torch.equal(weight.cpu(), wanted)


@pretend_only
def test_a_move_that_runs_out_of_memory_leaves_every_weight_on_the_cpu(folder_of):
    pipe = load(folder_of("nano"))
    room = pipe.transformer.embed_tokens.weight.nbytes + 200_000  # for one of the layers
    with memory.only_free(room), pytest.raises(torch.OutOfMemoryError):
        pipe.to("cuda")
    assert all(weight.is_cpu for weight in pipe.transformer.parameters())


def test_images_leave_the_sound_tokenizer_in_its_file(folder_of):
    pipe = load(folder_of("nano"), device_map="cuda")
    pipe(**IMAGE | {"num_inference_steps": 1})
    assert pipe.sound_tokenizer.device.type == "cuda"
    assert not any(weight.is_cuda for weight in pipe.sound_tokenizer.parameters())


def test_lora_with_fused_matmuls_and_graphs(folder_of, tmp_path):
    adapter = write_adapter(tmp_path, folder_of("nano"), ["add_q_proj", "to_v", "up_proj"])
    on_cpu, pipe = load(folder_of("nano")), load(folder_of("nano"), device_map="cuda", cuda_graphs=True)
    plain = never_waiting(pipe, **IMAGE).images
    for one in (on_cpu, pipe):
        one.load_lora_weights(adapter)
    expected = on_cpu(**IMAGE).images
    assert_differs(expected, plain)
    assert_close(never_waiting(pipe, **IMAGE).images, expected)

    pipe.fuse_lora()
    assert_close(never_waiting(pipe, **IMAGE).images, expected)
    layer = pipe.transformer.gen_layers[0].self_attn
    assert layer.q_proj.weight.untyped_storage() is layer.v_proj.weight.untyped_storage()
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert_close(never_waiting(pipe, **IMAGE).images, plain)


@needs_fp8
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_fp8_matmuls_need_no_pass_of_their_own(folder, cuda_graphs):
    write_fp8(folder, first_steps=0, last_steps=0)
    pipe = load(folder, device_map="cuda", dtype=torch.float16, cuda_graphs=cuda_graphs)
    with logged() as launches:
        actual = never_waiting(pipe, **IMAGE)
    assert_same_output(actual, load(folder)(**IMAGE), 0.05)
    if IS_PRETEND:
        assert launches["_scaled_mm"] >= 21
        assert not launches["to_fp8_kernel"]


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("quantize", DYNAMIC_KINDS)
def test_dynamic_matmuls_take_one_pass_of_their_own_after_attention(ours, folder_of, quantize, cuda_graphs):
    pipe = load(folder_of("nano"), device_map="cuda", dtype=torch.bfloat16, quantize=quantize, cuda_graphs=cuda_graphs)
    arguments = IMAGE | {"num_inference_steps": 4}  # The first and the last one are in full precision.
    first = pipe(**arguments)  # Each kind of step checks its kernels and records its graph.
    with logged() as launches:
        assert_same_output(never_waiting(pipe, **arguments), first, 0.02)
    assert_same_output(first, ours("nano")(**arguments), 0.05)
    assert all(op.backend(pipe.device) == "triton" for op in kernels.TRITON_OPS)
    if IS_PRETEND and cuda_graphs:
        assert launches["graph"] == 4
    elif IS_PRETEND:
        assert launches["quantize_rows_kernel"] == 2 * 3  # steps, layers
        assert launches["_scaled_mm"] + launches["scaled_linear_kernel"] == 4 * 3 * 4  # Q, K and V share one.


@pytest.mark.parametrize("way", ["compile", "lora", "low_memory", "sequential offload"])
def test_int8_dynamic_matches_the_cpu(folder_of, tmp_path, way):
    options = {"quantize": "int8-dynamic", "low_memory": way == "low_memory"}
    if way == "lora":
        options["lora"] = {write_adapter(tmp_path, folder_of("nano"), ["add_q_proj", "down_proj"]): 1.0}
    pipe = load(folder_of("nano"), **options)
    expected = pipe(**IMAGE)
    if way == "sequential offload":
        OFFLOADS["sequential"](pipe)
    else:
        pipe.to("cuda")
    if way == "compile":
        pipe.compile(backend="eager" if IS_PRETEND else "inductor")
    assert_same_output(pipe(**IMAGE), expected, 2e-3)  # A value near a tie may round the other way.


@needs_fp8
def test_fp8_dynamic_runs_once_it_is_on_a_gpu(ours, folder_of):
    pipe = load(folder_of("nano"), quantize="fp8-dynamic")
    with pytest.raises(ValueError, match="cannot be fp8-dynamic on cpu"):
        pipe(**IMAGE)
    assert_same_output(pipe.to("cuda")(**IMAGE), ours("nano")(**IMAGE), 0.05)


@pytest.mark.parametrize("options", [{"cuda_graphs": True}, {"low_memory": True}], ids=str)
def test_convrot(folder, options):
    write_convrot(folder, 4)  # Its attention is in int8.
    pipe = load(folder, device_map="cuda", dtype=torch.float16, **options)
    assert_same_output(never_waiting(pipe, **IMAGE), load(folder)(**IMAGE), 0.02)


def test_torchao(folder_of):
    pytest.importorskip("torchao")
    actual = never_waiting(load(folder_of("nano"), device_map="cuda", quantize="int8"), **IMAGE)
    assert_same_output(actual, load(folder_of("nano"), quantize="int8")(**IMAGE))


@pytest.mark.parametrize("name", ["seacache", "cache-dit"])
def test_a_step_cache_waits_only_for_its_decision(ours, folder_of, name):
    if name == "seacache":
        cache = SeaCacheConfig(threshold=9, retention_steps=1)
    else:
        settings = {"Fn_compute_blocks": 1, "max_warmup_steps": 1, "residual_diff_threshold": 0.9}
        cache = pytest.importorskip("cache_dit").DBCacheConfig(**settings)
    pipe, totals = load(folder_of("nano"), device_map="cuda", cuda_graphs=name == "seacache"), []
    arguments = IMAGE | {"step_cache": cache, "num_inference_steps": 5}
    actual = pipe(**arguments, callback_on_step_end=lambda *_: totals.append(LOG.waits.total()))
    expected = ours("nano")(**arguments)
    assert_same_output(actual, expected)
    assert actual.stats.passes_skipped == expected.stats.passes_skipped > 0
    assert max(np.diff(totals)) <= (1 if name == "seacache" else 2)  # cache-dit decides for each branch.


def test_a_session_never_waits_even_in_its_first_step(folder_of):
    pipe = load(folder_of("nano"), device_map="cuda")
    first = pipe(**IMAGE, session="alice")
    with logged("waits") as waits:
        again = pipe(**IMAGE, session="alice")
    assert torch.equal(first.images, again.images) and again.stats.text_tokens_computed == 0
    assert not [place for place in waits if "transformer.py" in place or "inputs.py" in place]


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_upsampler_replays_graphs(ours, folder_of, low_memory, monkeypatch):
    monkeypatch.setattr("omni_pipelines.cosmos3.upsampling.upsampler.INSTRUCTION", "{prompt}")
    pipe = load(folder_of("nano"), device_map="cuda", cuda_graphs=True, low_memory=low_memory)
    if IS_PRETEND:  # The engine's full-size trial pass would take the interpreter minutes.
        monkeypatch.setattr("omni_pipelines.text.engine.TextEngine._peak_forward_bytes", lambda *_: 0)
    monkeypatch.setattr("omni_pipelines.TextPipeline.max_positions", 40)
    monkeypatch.setattr("omni_pipelines.Upsampler._caption", lambda *_: IMAGE["prompt"])  # Random weights write none.
    with logged() as launches:
        actual = pipe(**IMAGE | {"num_inference_steps": 1}, upsample=True)
    assert_same_output(actual, ours("nano")(**IMAGE | {"num_inference_steps": 1}))
    assert launches["graph"] > 5 or not IS_PRETEND


def test_a_batch_of_images_and_a_video(ours, folder_of, tmp_path):
    image, video = ({name: value for name, value in job.items() if name != "output_type"} for job in (IMAGE, VIDEO))
    jobs = [image | {"name": "a"}, image | {"name": "b", "seed": 1}, video | {"name": "c"}]
    render_batch(jobs, tmp_path, load(folder_of("nano"), device_map="cuda"))
    expected = ours("nano")(**image | {"seed": 1}).images[0]
    assert abs(np.array(Image.open(tmp_path / "b.png"), int) - np.array(expected)).max() <= 1
    assert len(read_clip(tmp_path / "c.mp4")) == 5


@pretend_only
def test_running_out_of_memory_names_the_phase_and_leaves_the_pipeline_usable(ours, folder_of):
    pipe = load(folder_of("nano"), device_map="cuda")
    with memory.only_free(20_000), pytest.raises(torch.OutOfMemoryError, match="phase 'denoise'"):
        pipe(**IMAGE)
    assert_same_output(pipe(**IMAGE), ours("nano")(**IMAGE))


@pretend_only
@pytest.mark.parametrize("frames", [1, 5])
def test_a_decode_that_runs_out_of_memory_is_retried_in_tiles(folder_of, frames, monkeypatch):
    monkeypatch.setattr(wan_memory, "decode_bytes", lambda *_: 0)  # The estimate does not foresee it.
    pipe = load(folder_of("nano"), Cosmos3VideoPipeline, device_map="cuda")
    arguments = VIDEO | {"height": 128, "width": 128, "num_frames": frames, "num_inference_steps": 1}
    torch.cuda.reset_peak_memory_stats()
    whole = pipe(**arguments).frames.cpu()
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    monkeypatch.setattr("omni_models.vae.wan_tiles.TILE_SIDE", 64)
    with memory.only_free(peak * 9 // 10), pytest.warns(UserWarning, match="tiled"):
        assert_close(pipe(**arguments).frames, whole, 1e-5)


def test_omni_check_offloads_diffusers_where_the_model_does_not_fit(folder_of, capsys):
    model, size = str(folder_of("nano")), {"height": 32, "width": 32}
    suggestions = Suggestions(Estimator.of(model), torch.device("cuda"), 0, [])
    least, _ = suggestions.memory_range(suggestions.plan("image", size).workload)
    flags = f"--height 32 --width 32 --steps 1 --repeats 1 --prompt a --memory {least}"
    assert main(["check", model, *flags.split()]) == 0
    assert "group offload" in capsys.readouterr().out
