"""Sessions save work across calls, and never change a result."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import peft
import pytest
import torch

from omni_models.cosmos3 import positions
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, SeaCacheConfig
from tests.helpers.checkpoints import assert_close, assert_differs, perturbed, quiet, seeded

SMALL = {"height": 32, "width": 48, "num_inference_steps": 3, "output_type": "latent", "seed": 0}


def draw(pipe, prompt="a cube", **arguments):
    return pipe(prompt, **SMALL | arguments)


def cold(pipe, prompt="a cube", **arguments):
    """The same weights and components, with sessions of their own."""
    return draw(quiet(type(pipe)(**pipe.components, enable_safety_checker=False)), prompt, **arguments)[0]


@pytest.fixture
def work(pipe):
    """Runs a call, and returns it with how many texts it read and how many media tables it built."""

    def run(pipeline, *args, **kwargs):
        read = []
        with (
            pipe.transformer.text_layers[0].register_forward_hook(lambda *_: read.append(1)),
            mock.patch.object(positions, "media_rope", wraps=positions.media_rope) as built,
        ):
            result = draw(pipeline, *args, **kwargs)
        assert (result.stats.text_tokens_computed > 0) == bool(read)
        return result[0], (len(read), built.call_count)

    return run


def test_a_session_does_only_the_work_that_changed(pipe, work):
    common = {"add_resolution_template": False, "session": "alice"}
    for prompt, changes, expected in [
        ("a cube", {}, (2, 2)),
        ("a cube", {"seed": 1}, (0, 0)),
        ("a cube", {"height": 48, "width": 32}, (0, 2)),
        ("a very different cube", {"height": 48, "width": 32}, (1, 1)),
        ("a cube", {"session": None}, (0, 2)),
        ("a cube", {"session": "bob"}, (0, 2)),
        (["new", "a cube", "new"], {}, (1, 2)),
        (["a cube", "new"], {}, (0, 2)),
    ]:
        latents, done = work(pipe, prompt, **common | changes)
        assert done == expected
        assert torch.equal(latents, cold(pipe, prompt, **common | changes))


def test_tables_are_not_shared_between_frame_rates_with_the_same_tokens(pipe, work):
    videos = Cosmos3VideoPipeline.from_pipe(pipe)
    common = {"num_frames": 9, "negative_prompt": "", "session": "alice"}
    at_30, _ = work(videos, fps=30, **common)
    slower, done = work(videos, fps=29.8, **common)
    assert done == (0, 2) and videos.sessions is pipe.sessions
    assert torch.equal(slower, cold(videos, fps=29.8, **common)) and not torch.equal(slower, at_30)
    assert work(videos, fps=29.8, enable_sound=True, **common)[1] == (0, 2)


def add_lora(pipe):
    config = peft.LoraConfig(r=2, target_modules=r"text_layers\.\d+\.self_attn\.v_proj", init_lora_weights=False)
    return peft.LoraModel(pipe.transformer, config, "default")


CHANGES = {
    "dtype": lambda pipe: pipe.transformer.to(torch.bfloat16),
    "dtype and back": lambda pipe: pipe.transformer.to(torch.bfloat16).to(torch.float32),
    "reload": lambda pipe: pipe.transformer.load_state_dict(perturbed(copy.deepcopy(pipe.transformer)).state_dict()),
    "another transformer": lambda pipe: setattr(pipe, "transformer", perturbed(copy.deepcopy(pipe.transformer))),
    "edit in place": lambda pipe: pipe.transformer.text_layers[1].self_attn.v_proj.weight[5:].zero_(),
    "a row through data": lambda pipe: pipe.transformer.text_layers[1].self_attn.v_proj.weight.data[9].mul_(-30),
    "a column through data": lambda pipe: pipe.transformer.text_layers[0].mlp.down_proj.weight.data[:, 90].add_(3),
    "a norm through data": lambda pipe: pipe.transformer.text_layers[0].input_norm.weight.data[-1].add_(30),
    "an embedding through data": lambda pipe: pipe.transformer.embed_tokens.weight.data[-4].mul_(-3),
    "lora": add_lora,
    "lora merged and unloaded": lambda pipe: add_lora(pipe).merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_never_get_stale_kv(pipe, change):
    before = draw(pipe, session="alice").images
    CHANGES[change](pipe)
    after = draw(pipe, session="alice").images
    assert torch.equal(after, cold(pipe))
    assert_differs(after, before)


def test_a_loras_state_counts_too(pipe):
    plain, lora = draw(pipe).images, add_lora(pipe)
    adapted = draw(pipe).images
    pipe.transformer.text_layers[0].self_attn.v_proj.set_scale("default", 0.1)
    assert_differs(draw(pipe).images, adapted)
    lora.disable_adapter_layers()
    assert_close(draw(pipe).images, plain, 1e-6)


def test_autocast_has_its_own_kv(pipe):
    with torch.autocast("cpu", torch.bfloat16):
        draw(pipe)
    assert torch.equal(draw(pipe).images, cold(pipe))


def test_bytes_are_counted_and_freed(pipe):
    short = {"add_resolution_template": False, "session": "alice"}
    assert draw(pipe, **short).stats.text_tokens_computed < 2 * 32  # so a page for each branch
    kv, tables = 2 * 32 * 3 * 2 * (2 * 16) * 4, 2 * 2 * 16 * 4  # layers, K and V, width; branches, tokens, cos and sin
    assert pipe.sessions.nbytes == kv + tables
    draw(pipe, **short | {"session": "bob"})
    pipe.sessions.release("alice")
    assert (pipe.sessions.nbytes, pipe.sessions.names) == (kv + tables, ["bob"])
    pipe.sessions.release("bob")
    assert pipe.sessions.nbytes == 0
    draw(pipe, session="carol")
    assert copy.deepcopy(pipe.sessions).nbytes == 0 and pipe.to("cpu").sessions.nbytes == 0


def test_the_least_recently_used_go_first_and_unheld_texts_before_sessions(pipe, work):
    pipe.sessions.limit(max_sessions=2)
    for name in ("a", "b", "a", "c"):
        draw(pipe, f"cube {name}", session=name)
    assert pipe.sessions.names == ["a", "c"]
    pipe.sessions.limit(max_bytes=pipe.sessions.nbytes + 2000)
    for number in range(5):
        draw(pipe, f"cube {number}")
    assert work(pipe, "cube a", session="a")[1] == (0, 0)


def test_a_session_in_use_is_pinned(pipe):
    pipe.sessions.limit(max_bytes=0)

    def meanwhile(*_):
        draw(pipe, "another", session="bob")
        assert pipe.sessions.names == ["alice"] and pipe.sessions.nbytes > 0

    assert torch.equal(draw(pipe, session="alice", callback_on_step_end=meanwhile).images, cold(pipe))
    with pytest.raises(ZeroDivisionError):
        draw(pipe, session="carol", callback_on_step_end=lambda *_: 1 / 0)
    assert (pipe.sessions.names, pipe.sessions.nbytes) == ([], 0)


def test_eight_threads_on_eight_sessions_equal_serial_runs(pipe, folder_of):
    serial = quiet(Cosmos3ImagePipeline.from_pretrained(folder_of("nano")))
    for pipeline in (pipe, serial):
        pipeline.enable_cache(SeaCacheConfig())
    pipe.sessions.limit(max_bytes=200_000)  # too little for all of them
    barrier = Barrier(8)

    def visit(index, pipeline=pipe):
        if pipeline is pipe:
            barrier.wait(60)
        changes = [{"seed": 0}, {"seed": 1}, {"width": 16 * (1 + index % 3)}]
        return [
            draw(pipeline, "cube " * index, session=str(index), num_inference_steps=12, **c).images for c in changes
        ]

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(visit, range(8)))
    for index, results in enumerate(threaded):
        for actual, expected in zip(results, visit(index, serial), strict=True):
            assert_close(actual, expected, 1e-6)


def test_memory_is_flat_over_many_sessions(pipe):
    def tensors_alive_after(numbers):
        for number in numbers:
            draw(pipe, f"cube {number}", session=str(number), num_inference_steps=1, guidance_scale=1)
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects()), pipe.sessions.nbytes

    pipe.sessions.limit(max_sessions=5, max_tokens=512)
    assert tensors_alive_after(range(100, 130)) == tensors_alive_after(range(130, 190))


def test_a_large_unnamed_call_does_not_push_a_named_session_out(pipe, work):
    draw(pipe, session="alice")
    pipe.sessions.limit(max_bytes=3 * pipe.sessions.nbytes)
    draw(pipe, [f"cone {number}" for number in range(8)])
    assert work(pipe, session="alice")[1] == (0, 0)


def test_sessions_survive_model_offload(pipe):
    pipe.enable_model_cpu_offload(device="cpu")
    first, second = (draw(pipe, session="alice", output_type="pt") for _ in range(2))
    assert second.stats.text_tokens_computed == 0 and torch.equal(first.images, second.images)


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_an_edit_or_a_new_size_computes_only_the_tail(folder_of, stock, family):
    pipe, opening = quiet(Cosmos3ImagePipeline.from_pretrained(folder_of(family))), "a long caption, " * 40
    common = {"negative_prompt": "blurry, " * 40, "recipe": "diffusers"}
    whole = draw(pipe, opening + "a cube", **common).stats.text_tokens_computed
    for prompt, changes in [(opening + "a cone", {}), (opening + "a cone", {"width": 64})]:
        result = draw(pipe, prompt, **common | changes)
        assert 0 < result.stats.text_tokens_computed < whole / 6
        theirs = {name: value for name, value in (SMALL | common | changes).items() if name not in ("seed", "recipe")}
        assert_close(result.images, stock(family)(prompt, **theirs, num_frames=1, generator=seeded()).video)


def test_a_text_larger_than_the_store_keeps_its_start(pipe):
    pipe.sessions.limit(max_tokens=64)
    first, second = (draw(pipe, "a long caption, " * 40, guidance_scale=1) for _ in range(2))
    assert second.stats.text_tokens_computed == first.stats.text_tokens_computed - 64
    assert_close(second.images, first.images, 1e-5)


def test_clearing_during_a_call_and_lowering_the_limit_keep_the_store_consistent(pipe):
    draw(pipe, session="alice")
    with pipe.transformer.register_forward_pre_hook(lambda *_: pipe.sessions.clear()):
        draw(pipe, session="alice")
    prompts = [f"{number} " * 20 for number in range(8)]
    expected = [draw(pipe, prompt).images for prompt in prompts]
    cache = pipe.sessions._store._cache
    pipe.sessions.limit(max_tokens=8 * 32)
    assert cache.stats.used_pages == 0 and cache.pool.layers[0].shape[1] == 8
    assert draw(pipe, prompts[-1]).stats.text_tokens_computed == 0
    for prompt, latents in zip(prompts[::-1], expected[::-1], strict=True):
        assert_close(draw(pipe, prompt).images, latents, 1e-5)
