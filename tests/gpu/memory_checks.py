"""`device_map="auto"` within a budget, against the same call with all weights resident."""

import gc
import shutil
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import omni_kernels as kernels
from omni_models.cosmos3.residency import resident_layers
from omni_pipelines import (
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
    DoesNotFitError,
    Estimator,
    Loading,
    SeaCacheConfig,
)
from tests.gpu import IS_PRETEND, pretend_only
from tests.gpu.counts import logged
from tests.gpu.pipeline_checks import MODES, never_waiting
from tests.helpers.checkpoints import load, write_adapter
from tests.helpers.convrot import write_convrot
from tests.helpers.deep import LAYERS, SMALL, budget_for, write_deep
from tests.helpers.media import smooth_frames
from tests.pretend_cuda import memory

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:The decode", "ignore:.*is not made for")

VIDEO = SMALL | {"height": 128, "width": 128, "num_frames": 9, "add_duration_template": False}
VIDEO |= {"num_inference_steps": 1}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_deep(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def expected(deep):
    return resident(deep)(**SMALL).images


def resident(deep, kind=Cosmos3ImagePipeline, **options):
    return load(deep, kind, device_map="cuda", dtype=torch.float32, **options)


def within(deep, budget, kind=Cosmos3ImagePipeline, pinned=None, **options):
    return load(deep, kind, device_map="auto", max_memory={0: budget, "cpu": pinned}, dtype=torch.float32, **options)


@contextmanager
def capped(budget):
    """Yields a function that gives the peak. On pretend CUDA an allocation past the budget and its reserve fails."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with memory.only_free(int(budget / 0.95) + 1024) if IS_PRETEND else nullcontext():
        yield lambda: torch.cuda.max_memory_allocated() - before


@contextmanager
def arbitrary_values():
    """Triton's kernels allocate, but do not run."""
    from tests.pretend_cuda.operators import counting_only

    with counting_only(), mock.patch.object(torch.Tensor, "isfinite", lambda x: torch.ones_like(x, dtype=torch.bool)):
        yield


def differs_by(actual, wanted):
    return np.abs(actual - wanted).max()


def assert_estimated(way, peak, budget):
    """A real GPU's libraries take more for themselves than this whole model."""
    if IS_PRETEND:
        assert peak <= way.peak <= min(budget, 1.2 * peak)


@pytest.mark.parametrize("layers", [None, LAYERS, 3, 1, 0], ids=["all", "text streamed", "3 layers", "1", "0"])
def test_each_budget_is_exact_and_kept_without_a_wait(deep, expected, layers, record_property):
    budget = budget_for(deep, SMALL, layers)
    if layers == 0:  # The estimate allows for the kernels' first checks.
        for op in kernels.TRITON_OPS:
            op.checked.clear()
    with capped(budget) as peak:
        pipe = within(deep, budget)
        assert np.array_equal(never_waiting(pipe, **SMALL).images, expected)
        assert np.array_equal(pipe(**SMALL).images, expected)  # with cached text
    way = pipe.placement
    assert (way.streams_text, way.resident_layers) == (layers is not None, LAYERS if layers is None else layers)
    assert resident_layers(pipe.transformer) <= way.resident_layers
    record_property("estimate over peak", round(way.peak / peak(), 3))
    assert_estimated(way, peak(), budget)


@pretend_only
def test_streamed_layers_launch_the_same_matmuls(deep):
    counts = []
    for pipe in (resident(deep), within(deep, budget_for(deep, SMALL, 0))):
        pipe(**SMALL)
        with logged() as launches:
            pipe(**SMALL)
        counts.append(launches["mm"] + launches["addmm"])
    assert counts[0] == counts[1] > 0


def test_with_little_ram_layers_come_from_the_files(deep, expected):
    pinned = 2**21  # for two layers
    pipe = within(deep, budget_for(deep, SMALL, 0), pinned=pinned)
    assert np.array_equal(pipe(**SMALL).images, expected)
    stream = pipe.transformer.stream
    assert stream.pinned_bytes == pinned
    assert all(name.startswith("gen_layers") for name in stream._pinned)  # They have taken the text tower's place.


@pytest.mark.parametrize("quantize", ["int8-dynamic", "int8"])
def test_quantized_layers_stream(deep, quantize):
    if quantize == "int8":
        pytest.importorskip("torchao")
    arguments, options = SMALL | {"num_inference_steps": 4}, {"quantize": quantize, "low_memory": True}
    wanted = resident(deep, **options)(**arguments).images
    budget = budget_for(deep, arguments, 1, quantize=quantize)
    with capped(budget) as peak, torch.inference_mode():
        pipe = within(deep, budget, **options)
        assert np.array_equal(never_waiting(pipe, **arguments).images, wanted)
    assert pipe.placement.resident_layers < LAYERS - 2
    assert peak() <= pipe.placement.peak <= budget or not IS_PRETEND


@pytest.mark.parametrize("prefixes", [("layers.",), ("layers.1.", "layers.2.")], ids=["all layers", "some layers"])
def test_convrot_layers_stream(deep, tmp_path, prefixes):
    folder = write_convrot(shutil.copytree(deep, tmp_path / "copy"), 4, prefixes)
    wanted, budget = resident(folder)(**SMALL).images, budget_for(folder, SMALL, 0)
    with capped(budget) as peak:
        pipe = within(folder, budget)
        assert np.array_equal(never_waiting(pipe, **SMALL).images, wanted)
    assert pipe.placement.resident_layers < LAYERS
    assert peak() <= pipe.placement.peak <= budget or not IS_PRETEND


@pytest.mark.parametrize("name", ["seacache", "cache-dit"])
def test_step_caches_skip_streamed_layers(deep, name):
    cache = SeaCacheConfig(threshold=9, retention_steps=1)
    if name == "cache-dit":
        settings = {"Fn_compute_blocks": 1, "Bn_compute_blocks": 1, "max_warmup_steps": 1}
        cache = pytest.importorskip("cache_dit").DBCacheConfig(**settings, residual_diff_threshold=0.9)
    arguments = SMALL | {"step_cache": cache, "num_inference_steps": 4}
    wanted, budget = resident(deep)(**arguments), budget_for(deep, SMALL, 1)
    with capped(budget) as peak:
        pipe = within(deep, budget)
        actual = pipe(**arguments)
    assert np.array_equal(actual.images, wanted.images)
    assert actual.stats.passes_skipped == wanted.stats.passes_skipped > 0
    assert peak() <= pipe.placement.peak <= budget or not IS_PRETEND


def test_calls_share_streamed_passes_with_an_adapter(deep, expected, tmp_path):
    lora = {write_adapter(tmp_path, deep, ["add_q_proj", "to_v", "up_proj"]): 1.0}
    wanted, budget = resident(deep, lora=lora)(**SMALL).images, budget_for(deep, SMALL, LAYERS) + 2**19
    assert differs_by(wanted, expected) > 1e-3
    with capped(budget) as peak:
        pipe = within(deep, budget, lora=lora)
        plain = pipe(**SMALL, lora={})
        adapted = [future.result() for future in [pipe.submit(**SMALL) for _ in range(2)]]
    for result in adapted:
        assert differs_by(result.images, wanted) < 1e-5
        assert result.stats.steps_shared or not IS_PRETEND
    assert pipe.transformer.streams_gen_layers
    assert differs_by(plain.images, expected) < 1e-5
    assert peak() <= budget or not IS_PRETEND


def test_layers_move_aside_for_a_decode_and_come_back(deep):
    wanted = resident(deep, Cosmos3VideoPipeline)(**VIDEO).frames
    budget, seen = budget_for(deep, VIDEO, moves_aside=True), []
    with capped(budget) as peak:
        pipe = within(deep, budget, Cosmos3VideoPipeline)
        for _ in range(2):
            frames = pipe(
                **VIDEO, callback_on_step_end=lambda *_: seen.append(resident_layers(pipe.transformer))
            ).frames
            assert differs_by(frames, wanted) == 0
    way = pipe.placement
    assert set(seen) == {way.resident_layers} and resident_layers(pipe.transformer) == way.layers_in_decode
    assert way.moves_aside and not way.tiled
    assert peak() <= way.peak <= budget or not IS_PRETEND


def test_a_budget_that_has_no_room_for_a_whole_decode_tiles_it(deep, monkeypatch):
    monkeypatch.setattr("omni_models.vae.wan_tiles.TILE_SIDE", 64)
    pipe, latents = resident(deep, Cosmos3VideoPipeline), torch.randn(1, 4, 3, 20, 20)
    wanted, budget = pipe.decode(latents, output_type="np").frames, 12 * 2**20
    with capped(budget) as peak:
        frames = within(deep, budget, Cosmos3VideoPipeline).decode(latents, output_type="np").frames
    assert differs_by(frames, wanted) < 1e-5
    assert peak() <= budget or not IS_PRETEND


def test_moving_to_the_cpu_and_back_gives_the_memory_up(deep, expected):
    gc.collect()
    before = torch.cuda.memory_allocated()
    pipe = within(deep, budget_for(deep, SMALL, 3))
    pipe(**SMALL)
    pipe.to("cpu")
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert np.array_equal(pipe.to("cuda")(**SMALL).images, expected)
    assert resident_layers(pipe.transformer) == 3


@pretend_only
def test_a_call_adapts_to_what_other_programs_have_taken(deep, expected):
    pipe = within(deep, None)
    assert not pipe.placement.streams_text
    with memory.only_free(2**17):
        assert np.array_equal(pipe(**SMALL).images, expected)
        assert pipe.placement.streams_text
    pipe(**SMALL)
    assert pipe.transformer.text_source is None


def test_a_call_that_cannot_fit_is_refused_before_any_work(deep):
    pipe = within(deep, budget_for(deep, SMALL, 0))
    with logged() as launches, pytest.raises(DoesNotFitError, match="smaller size"):
        pipe(**SMALL | {"height": 1024, "width": 1024})
    assert not launches


@pretend_only
@pytest.mark.parametrize(
    "changes",
    [
        {"num_frames": 513, "output_type": "latent"},
        {"num_frames": 13, "height": 256, "width": 256},
        {"num_frames": 13},
        {"num_frames": 13, "height": 256, "width": 256, "video": smooth_frames(13, 256, 256)},
    ],
    ids=["steps", "decode", "decode in one pass", "encode"],
)
def test_the_estimate_holds_where_activations_outweigh_the_weights(deep, changes, monkeypatch, record_property):
    arguments = VIDEO | {"num_inference_steps": 3} | changes
    estimator = Estimator.of(deep)
    workload = estimator.plan("video", arguments).workload._replace(text_tokens=64)
    monkeypatch.setattr("omni_models.layers.decoder._GPU_MLP_TOKENS", 512)
    budget = estimator.choose(workload, Loading(torch.float32, low_memory=True), 2**30).peak
    way = estimator.choose(workload, Loading(torch.float32), budget)
    with arbitrary_values(), capped(budget) as peak:
        within(deep, budget, Cosmos3VideoPipeline)(**arguments)
    record_property("estimate over peak", round(way.peak / peak(), 3))
    assert_estimated(way, peak(), budget)


@pretend_only
@pytest.mark.parametrize("mode", ["image to video with sound", "inpainting", "weighted controls", "inverse dynamics"])
def test_the_estimate_covers_other_modes(folder_of, mode):
    kind, arguments = MODES[mode]
    with arbitrary_values(), capped(2**28) as peak:
        pipe = load(folder_of("hearing-nano"), kind, device_map="auto")
        pipe(**arguments)
    assert peak() <= pipe.placement.peak


def test_graphs_are_replayed_only_while_all_layers_are_resident(deep, expected):
    pipe = within(deep, 2**26, cuda_graphs=True)
    with logged() as launches:
        assert differs_by(pipe(**SMALL).images, expected) < 1e-5
    assert launches["graph"] or not IS_PRETEND
    with pytest.warns(UserWarning, match="While layers are streamed"):
        assert np.array_equal(within(deep, 7 * 2**20, cuda_graphs=True)(**SMALL).images, expected)


def test_the_mlp_runs_in_pieces(deep, expected, monkeypatch):
    monkeypatch.setattr("omni_models.layers.decoder._GPU_MLP_TOKENS", 5)
    pipe, lengths = resident(deep), []
    pipe.transformer.gen_layers[0].mlp.register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
    assert differs_by(pipe(**SMALL).images, expected) < 1e-5
    assert lengths[:3] == [4, 4, 4]  # of the 12 tokens of a guided step
