"""`device_map="auto"` on a CPU, and its choice from the configs. tests/gpu/memory_checks.py has the GPU's side."""

import copy
import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest
import torch

from benchmarks import configs
from omni_models.cosmos3 import residency
from omni_pipelines import (
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
    Cosmos3WorldPipeline,
    DoesNotFitError,
    Estimator,
    Loading,
    TextPipeline,
    Workload,
)
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_bytes
from tests.cosmos3.test_memory import configs_only, write_short_captions
from tests.helpers.checkpoints import load, write_adapter
from tests.helpers.deep import LAYERS, SMALL, budget_for, write_deep

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")
GIB = 2**30
BFLOAT16 = Loading(torch.bfloat16)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_deep(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def plain(deep):
    return load(deep, dtype=torch.float32)


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    return Estimator.of(configs_only(tmp_path_factory.mktemp("nano"), configs.NANO))


def within(folder, budget, kind=Cosmos3ImagePipeline, **options):
    return load(folder, kind, device_map="auto", max_memory={"cpu": budget}, dtype=torch.float32, **options)


def keeping(deep, layers, **options):
    return within(deep, budget_for(deep, SMALL, layers, device="cpu"), **options)


def assert_same(pipe, other, **changes):
    np.testing.assert_allclose(pipe(**SMALL | changes).images, other(**SMALL | changes).images, atol=1e-5)


def workload_of(estimator, mode, **arguments):
    return estimator.plan(mode, {"negative_prompt": "", **arguments}).workload


@pytest.mark.parametrize(
    ("mode", "arguments", "gib"),
    [("image", {}, 8), ("video", {"width": 832, "height": 480}, 12)],
    ids=["image", "video"],
)
def test_nano_fits_small_cards_exactly(nano, mode, arguments, gib):
    budget = (gib - 1) * GIB  # CUDA itself and a desktop take some of the card.
    way = nano.choose(workload_of(nano, mode, **arguments), BFLOAT16, budget)
    assert way.peak <= budget and way.resident_layers > 0 and not way.tiled


def test_more_memory_never_gives_a_slower_way(nano):
    workload = workload_of(nano, "video")
    ways = [nano.choose(workload, BFLOAT16, gib * GIB) for gib in range(16, 60)]
    speeds = [(not way.streams_text, way.resident_layers) for way in ways]
    assert speeds == sorted(speeds) and ways[0].resident_layers < 20 and not ways[-1].streams_text
    assert all(way.peak <= gib * GIB for gib, way in enumerate(ways, 16))
    assert any(way.moves_aside for way in ways)


def test_where_only_quantizing_would_fit_the_error_says_so(nano):
    workload, float32 = Workload(256, 256, text_tokens=100), Loading(torch.float32)
    least = nano.fastest_way(workload, float32, 2 * GIB, torch.device("cuda")).peak
    with pytest.raises(DoesNotFitError, match="smaller size") as caught:
        nano.choose(workload, float32, 2 * GIB)
    assert pickle.loads(pickle.dumps(caught.value)).needed == least

    workload = Workload(256, 256, samples=32, text_tokens=100)
    least = nano.fastest_way(workload, float32, 2 * GIB, torch.device("cuda")).peak
    with pytest.raises(DoesNotFitError, match="--quantize int8"):
        nano.choose(workload, float32, least - 2**20)


def test_upsampling_needs_room_for_the_text_tower(nano):
    workload = workload_of(nano, "image")
    assert nano.choose(workload, BFLOAT16, 22 * GIB, uses_reasoner=True).streams_text
    with pytest.raises(DoesNotFitError, match="smaller language model"):
        nano.choose(workload, BFLOAT16, 12 * GIB, uses_reasoner=True)


@pytest.mark.parametrize("layers", [None, 3, 0])
def test_each_budget_gives_the_same_image_and_says_its_way_once(deep, plain, layers, capsys):
    pipe = keeping(deep, layers)
    for _ in range(2):
        assert_same(pipe, plain)
    assert residency.resident_layers(pipe.transformer) <= (LAYERS if layers is None else layers + 1)
    assert (pipe.transformer.text_source is None) == (layers is None)
    assert capsys.readouterr().err.count(f"omni: running on cpu in float32, {pipe.placement}: ") == 1


def test_the_way_follows_the_calls_of_all_pipelines_on_the_weights(deep, plain):
    pipe = within(deep, 15 * 2**20)
    pipe(**SMALL)
    assert not pipe.placement.streams_text
    video = Cosmos3VideoPipeline.from_pipe(pipe)
    video(**SMALL | {"height": 128, "width": 128, "num_frames": 9, "num_inference_steps": 1})
    assert pipe.placement.streams_text and pipe.transformer.text_layers[0].input_norm.weight.is_meta
    assert_same(pipe, plain)
    assert not any(weight.is_meta for weight in pipe.transformer.parameters())


def test_fused_and_edited_weights_survive_being_streamed(deep, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", deep, ["add_q_proj", "to_v"])
    pipe, other = within(deep, GIB), load(deep, dtype=torch.float32)
    for one in (pipe, other):
        one.load_lora_weights(adapter)
        one.fuse_lora()
        one.transformer.gen_layers[1].mlp.up_proj.weight.data.mul_(3)
    residency.release_towers(pipe.transformer)
    with pytest.raises(ValueError, match="cannot be unfused"):
        pipe.unfuse_lora()
    assert_same(pipe, other)

    pipe.unload_lora_weights()
    residency.release_towers(pipe.transformer)
    pipe.save_pretrained(tmp_path / "saved")
    assert_same(load(tmp_path / "saved"), other)


def test_a_save_is_whole_although_a_call_loads_layers_meanwhile(deep, plain, tmp_path):
    pipe = within(deep, GIB)
    residency.release_towers(pipe.transformer)
    with pipe.transformer.register_state_dict_post_hook(lambda *_: residency.keep_layers(pipe.transformer, LAYERS)):
        pipe.save_pretrained(tmp_path)
    assert_same(load(tmp_path), plain)


def test_unchanged_weights_are_dropped_without_a_copy(deep):
    transformer = within(deep, GIB).transformer
    weight = weakref.ref(transformer.gen_layers[0].mlp.up_proj.weight.untyped_storage())
    residency.release_towers(transformer)
    assert weight() is None


def test_the_text_tower_stays_while_a_reasoner_shares_it(deep, plain, monkeypatch):
    write_short_captions(monkeypatch)
    pipe, large = within(deep, 17 * 2**20), SMALL | {"height": 512, "width": 512, "num_inference_steps": 1}
    pipe(**SMALL, upsample=True)  # The upsampler's own reasoner does not count.
    llm = TextPipeline.from_pipe(pipe)
    pipe(**large)
    assert pipe.transformer.text_source is None and pipe.placement.peak <= 17 * 2**20
    del llm
    gc.collect()
    pipe(**large)
    assert pipe.transformer.text_source is not None


def test_upsampling_swaps_the_towers(deep, plain, monkeypatch):
    write_short_captions(monkeypatch)
    pipe = keeping(deep, LAYERS)
    assert_same(pipe, plain, upsample=True)
    assert pipe.placement.streams_text


def test_a_callback_can_decode_predict_and_call(deep, plain):
    pipe, results = keeping(deep, 3), []

    def look(pipe, step, timestep, tensors):
        latents = tensors["latents"]
        results.append((pipe.decode(latents), pipe.velocity(latents, 500, "a cube"), pipe(**SMALL)))

    images = pipe(**SMALL, callback_on_step_end=look).images
    np.testing.assert_allclose(images, plain(**SMALL).images, atol=1e-5)
    assert len(results) == 3


def test_a_guider_cannot_decode_even_if_no_weights_would_move(deep):
    pipe = within(deep, GIB)
    with pytest.raises(RuntimeError, match="inside one of its own steps"):
        pipe(**SMALL, guider=lambda cond, uncond, step: (pipe.decode(cond), cond)[1])


def test_a_state_dict_is_not_loaded_into_streamed_weights(deep, plain):
    pipe, edited = keeping(deep, 3), load(deep, dtype=torch.float32)
    for weight in edited.transformer.gen_layers.parameters():
        weight.mul_(1.5)
    with pytest.raises(ValueError, match="is not in memory"):
        pipe.transformer.load_state_dict(edited.transformer.state_dict())
    assert_same(pipe, plain)


def test_calls_that_do_not_fit_together_take_turns(deep):
    pipe = keeping(deep, 0)
    futures = [pipe.submit(**SMALL | {"seed": seed}) for seed in range(3)]
    assert all(future.result().stats.steps_shared == 0 for future in futures)


def test_quantizing_gives_the_same_image_as_without_auto(deep):
    options = {"quantize": "int8-dynamic"}
    assert_same(within(deep, GIB, **options), load(deep, dtype=torch.float32, **options))
    streamed = within(deep, 8 * 2**20, **options)
    assert_same(streamed, load(deep, dtype=torch.float32, low_memory=True, **options))


def test_an_open_world_keeps_its_way(folder_of, monkeypatch):
    pipe, other = (
        within(folder_of("bimanual"), GIB, Cosmos3WorldPipeline),
        load(folder_of("bimanual"), Cosmos3WorldPipeline),
    )
    arguments = {"prompt": "a", "height": 32, "width": 48, "seed": 0, "output_type": "np"}
    monkeypatch.setattr(residency, "keep_layers", _keeping_one(residency.keep_layers))
    residency.keep_layers(pipe.transformer, 1)
    world, expected = pipe.start(**arguments), other.start(**arguments)
    for _ in range(2):
        pipe.decode(torch.zeros(1, 6, 1, 2, 2))
        np.testing.assert_allclose(*(one.step(torch.zeros(8, 59)) for one in (world, expected)), atol=1e-5)
    assert pipe.transformer.streams_gen_layers


def _keeping_one(keep_layers):
    return lambda model, count: keep_layers(model, 1)


def test_an_overwritten_file_is_noticed_in_layers_that_came_later(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("nano"), tmp_path / "copy")
    pipe = within(folder, GIB)
    (path,) = folder.glob("transformer/*.safetensors")
    with path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")
    with pytest.raises(OSError, match="overwritten"):
        pipe(**SMALL)


def test_a_pipeline_can_be_copied_and_is_freed(deep, plain):
    pipe = keeping(deep, 3)
    pipe(**SMALL)
    assert_same(copy.deepcopy(pipe), plain)
    transformer = weakref.ref(pipe.transformer)
    del pipe
    gc.collect()
    assert transformer() is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_memory": {"cpu": "1GiB"}}, "goes with `device_map` auto"),
        ({"device_map": "auto", "max_memory": "12GiB"}, "should be a dict"),
        ({"device_map": "auto", "max_memory": {7: "12GiB"}}, "names 7, but this machine has cpu"),
        ({"device_map": "auto", "max_memory": {"disk": "12GiB"}}, "names 'disk'"),
        ({"device_map": "auto", "max_memory": {"cpu": 12}}, "a size such as"),
        ({"device_map": "auto", "transformer": None}, "not one that is given"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(options, said):
    with pytest.raises(ArgumentError, match=said):
        Cosmos3ImagePipeline.from_pretrained("no/such-model", **options)


def test_an_offload_is_refused(deep):
    with pytest.raises(ArgumentError, match="nothing to do"):
        within(deep, GIB).enable_model_cpu_offload(device="cpu")


def test_sizes():
    sizes = {"12GiB": 12 * GIB, "12 GB": 12 * 10**9, "1.5g": 3 * GIB // 2, "500MiB": 500 * 2**20, 4096: 4096}
    assert {size: parse_bytes(size) for size in sizes} == sizes
    for size in ("", "12", "-1GiB", "lots", "1e9999GB", float("nan"), True, None):
        with pytest.raises(ArgumentError):
            parse_bytes(size)
