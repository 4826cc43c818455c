"""Weights change between calls, and wholly or not at all."""

import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save

from omni_models.runtime.weights_lock import WeightsLock
from omni_pipelines import Cosmos3VideoPipeline, TextPipeline
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import WEIGHTS, assert_close, assert_differs, load, replace_weights

SMALL = {"height": 32, "width": 32, "num_inference_steps": 3, "seed": 0, "output_type": "pt"}
CHANGES = {
    "load": lambda pipe: pipe.load_lora_weights(random_adapter(1), "second"),
    "set": lambda pipe: pipe.set_adapters("style", 0.2),
    "fuse": lambda pipe: pipe.fuse_lora(0.5),
    "unload": lambda pipe: pipe.unload_lora_weights(),
    "to": lambda pipe: pipe.to(torch.bfloat16),
    "the transformer's to": lambda pipe: pipe.transformer.bfloat16(),
    "the transformer's disable_lora": lambda pipe: pipe.transformer.disable_lora(),
    "a sibling's": lambda pipe: Cosmos3VideoPipeline.from_pipe(pipe).set_adapters("style", 0.2),
}


def draw(pipe, **changes):
    return pipe("a cube", **SMALL | changes).images


@pytest.fixture
def adapted(pipe):
    pipe.load_lora_weights(random_adapter(0), "style")
    return pipe


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_waits_for_the_running_call_and_goes_before_later_ones(adapted, change):
    before, lock, futures = draw(adapted), adapted.transformer.weights_lock, []
    with ThreadPoolExecutor(2) as pool:

        def during_a_forward_pass(*_):
            if not futures:
                futures.append(pool.submit(CHANGES[change], adapted))
                wait_until(lambda: lock._changers)
                futures.append(pool.submit(draw, adapted))
                wait_until(lambda: len(lock._released._waiters) == 2)

        with adapted.transformer.register_forward_hook(during_a_forward_pass):
            during = draw(adapted)
    futures[0].result()
    assert torch.equal(during, before)
    assert torch.equal(futures[1].result(), draw(adapted))
    assert_differs(draw(adapted), before)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_from_a_callback_is_refused(adapted, change):
    before = draw(adapted)
    with pytest.raises(RuntimeError, match="cannot change from inside a call"):
        draw(adapted, callback_on_step_end=lambda *_: CHANGES[change](adapted))
    assert torch.equal(draw(adapted), before)


def interrupted_at(number, action, interrupt):
    """Calls `interrupt` as `action` enters its function with this number. Returns how many it entered."""
    entered = count()

    def trace(frame, *_):
        is_ours_or_pefts = frame.f_globals.get("__name__", "").startswith(("omni_", "peft", "torch.nn"))
        if is_ours_or_pefts and next(entered) == number:
            interrupt()

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(None)
    return next(entered)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # if it lands in a closing generator
@pytest.mark.parametrize("change", ["load", "set", "fuse", "unload", "to"])
def test_ctrl_c_leaves_all_of_a_change_or_none(folder_of, change):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread receives signals.")

    def picture_after(number):
        pipe = load(folder_of("nano"))
        pipe.load_lora_weights(random_adapter(0), "style")
        entered = interrupted_at(number, lambda: CHANGES[change](pipe), lambda: signal.raise_signal(signal.SIGINT))
        return draw(pipe), entered

    (nothing, _), (everything, total) = picture_after(0), picture_after(None)
    assert_differs(nothing, everything)
    for number in range(total // 12, total, total // 12):
        picture, _ = picture_after(number)
        assert torch.equal(picture, nothing) or torch.equal(picture, everything)


def test_a_move_that_fails_midway_leaves_every_component_as_it_was(pipe, monkeypatch):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    before = draw(pipe)
    monkeypatch.setattr(pipe.vae.decoder, "_apply", no_room)
    with pytest.raises(torch.OutOfMemoryError):
        pipe.to(torch.float16)
    assert pipe.dtype == pipe.vae.dtype == pipe.sound_tokenizer.dtype == torch.float32
    assert torch.equal(draw(pipe), before)


def test_a_fuse_that_fails_midway_is_undone(adapted, monkeypatch):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    before = draw(adapted)
    monkeypatch.setattr(adapted.transformer.gen_layers[1].mlp.up_proj, "merge", no_room)
    with pytest.raises(torch.OutOfMemoryError):
        adapted.fuse_lora(0.5)
    assert_close(draw(adapted), before, 1e-5)
    adapted.set_adapters("style", 0.5)  # This would be refused if any layer were still fused.


def test_a_refused_fuse_leaves_the_base_model_exactly_as_it_was(pipe):
    plain, broken = draw(pipe), random_adapter(0)
    for role in "AB":  # Each is finite, but their product is not.
        broken[f"layers.2.mlp_moe_gen.up_proj.lora_{role}.weight"][0, 0] = 1e30
    pipe.load_lora_weights(broken, "style")
    with pytest.raises(ValueError, match="NaN or infinite"):
        pipe.fuse_lora()
    with pytest.raises(ValueError, match="no adapter 'stile'"):
        pipe.fuse_lora(adapter_names=["stile"])
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), plain)


def test_a_reasoners_stream_goes_on_with_the_new_weights(pipe):
    llm, settings = TextPipeline.from_pipe(pipe), {"max_new_tokens": 12, "ignore_eos": True}
    drafts = llm.drafts([5, 6, 7], **settings)
    next(drafts)
    (first_token,) = llm([5, 6, 7], **settings | {"max_new_tokens": 1}).token_ids[0]
    written = list(llm._engine.scheduler.running[0].token_ids)
    assert written[0] == first_token
    pipe.load_lora_weights({key: 5 * tensor for key, tensor in random_adapter(0).items()})
    *_, text = drafts
    rest = llm([5, 6, 7, *written], **settings | {"max_new_tokens": 12 - len(written)}).token_ids[0]
    assert text == llm.tokenizer.decode(written + rest, skip_special_tokens=True)


def test_a_cast_with_no_room_for_both_copies_frees_the_old_weights_as_it_goes(pipe, monkeypatch):
    pipe.to(torch.float16)
    first = weakref.ref(pipe.transformer.embed_tokens.weight.untyped_storage())
    is_alive, convert_last_part = [], pipe.transformer.proj_out._apply

    def noting(*arguments):
        is_alive.append(first() is not None)
        return convert_last_part(*arguments)

    monkeypatch.setattr("omni_models.runtime.rollback.free_bytes", lambda device: 1000)
    monkeypatch.setattr(pipe.transformer.proj_out, "_apply", noting)
    assert pipe.to(torch.bfloat16).dtype == torch.bfloat16
    assert is_alive == [False]


def test_under_model_offload_a_callback_can_still_call_the_pipeline(pipe):
    pipe.enable_model_cpu_offload(device="cpu")
    expected, previews = draw(pipe), []
    assert torch.equal(draw(pipe, callback_on_step_end=lambda *_: previews.append(draw(pipe))), expected)
    assert len(previews) == 3 and torch.equal(previews[0], expected)


def overwrite(path):
    """In place, as `cp` does."""
    newer = save({key: tensor * 2 for key, tensor in load_file(path).items()})
    with path.open("r+b") as file:
        file.write(newer)


@pytest.mark.parametrize("part", ["transformer", "vae", "sound_tokenizer"])
def test_a_mapped_file_that_is_overwritten_is_an_error(folder, part):
    pipe = load(folder)
    overwrite(folder / part / "diffusion_pytorch_model.safetensors")
    for use in (draw, lambda pipe: pipe.to(torch.bfloat16), lambda pipe: pipe.save_pretrained(folder.parent / "new")):
        with pytest.raises(OSError, match=f"{part}.* was overwritten"):
            use(pipe)


def test_a_file_that_is_overwritten_during_a_call_gives_no_result(folder):
    with pytest.raises(OSError, match="was overwritten"):
        draw(load(folder), num_inference_steps=1, callback_on_step_end=lambda *_: overwrite(folder / WEIGHTS))


def test_a_language_models_file_is_watched_too(llm_folder, tmp_path):
    llm = TextPipeline.from_pretrained(shutil.copytree(llm_folder("qwen2"), tmp_path / "llm"))
    overwrite(next(tmp_path.glob("llm/*.safetensors")))
    with pytest.raises(OSError, match="was overwritten"):
        llm([1, 2, 3], max_new_tokens=1)


def test_weights_that_no_write_can_reach_stay_in_use(folder):
    mapped, copied = load(folder), load(folder)
    copied.vae.to(torch.bfloat16)
    before = draw(mapped), draw(copied)
    replace_weights(folder, {"other": torch.ones(1)})  # The old file lives on without a name.
    assert draw(mapped).equal(before[0])
    overwrite(folder / "vae/diffusion_pytorch_model.safetensors")
    assert draw(copied).equal(before[1])


def queue_a_change(pool, pipe):
    change = pool.submit(pipe.unload_lora_weights)
    wait_until(lambda: pipe.transformer.weights_lock._changers)
    return change


@pytest.mark.parametrize("own_callback", [None, lambda *_: None], ids=["plain", "with a callback"])
def test_a_call_that_a_callback_waits_for_goes_before_a_queued_change(adapted, own_callback):
    expected, changes = draw(adapted), []

    def wait_for_other_calls(*_):
        changes.append(queue_a_change(pool, adapted))
        assert torch.equal(draw(adapted), expected)
        assert_close(pool.submit(draw, adapted, callback_on_step_end=own_callback).result(60), expected)

    with ThreadPoolExecutor(2) as pool:
        draw(adapted, num_inference_steps=1, callback_on_step_end=wait_for_other_calls)
    assert changes[0].exception() is None and adapted.get_list_adapters() == {}


def test_a_callback_may_wait_for_calls_that_were_queued_before_it(adapted):
    before, lock, later = draw(adapted), adapted.transformer.weights_lock, []

    def queue_all(*_):
        if not lock._changers and not later:
            queue_a_change(pool, adapted)
            later.extend(pool.submit(draw, adapted, callback_on_step_end=own) for own in (None, lambda *_: None))
            wait_until(lambda: len(lock._released._waiters) == 3)

    def wait_for_them(*_):
        for future in later:
            assert_close(future.result(60), before)

    with ThreadPoolExecutor(3) as pool, adapted.transformer.register_forward_hook(queue_all):
        draw(adapted, callback_on_step_end=wait_for_them)
    assert_differs(draw(adapted), before)


def test_calls_with_callbacks_do_not_let_each_other_overtake_a_change_for_ever(monkeypatch):
    monkeypatch.setattr("omni_models.runtime.weights_lock._LONG_CALLBACK_SECONDS", 600)
    lock, order = WeightsLock(), []
    has_overtaken, may_call_back = threading.Event(), threading.Event()

    def change():
        with lock.changing():
            order.append("change")

    def overtake():
        with lock.using(has_callback=True):
            has_overtaken.set()
            may_call_back.wait(60)
            with lock.calling_back():
                wait_until(lambda: order or len(lock._released._waiters) == 2)

    def call_later():
        with lock.using(has_callback=True):
            order.append("later call")

    with ThreadPoolExecutor(3) as pool:
        with lock.using(has_callback=True), lock.calling_back():
            pool.submit(change)
            wait_until(lambda: lock._changers)
            pool.submit(overtake)
            assert has_overtaken.wait(60)
        pool.submit(call_later)
        wait_until(lambda: len(lock._released._waiters) == 2)
        may_call_back.set()
    assert order == ["change", "later call"]


def test_a_callback_of_a_call_that_overtook_a_change_may_wait_for_an_earlier_call(monkeypatch):
    monkeypatch.setattr("omni_models.runtime.weights_lock._LONG_CALLBACK_SECONDS", 0.05)
    lock, has_overtaken, has_run = WeightsLock(), threading.Event(), threading.Event()

    def change():
        with lock.changing():
            return has_run.is_set()

    def overtake():
        with lock.using(has_callback=True):
            has_overtaken.set()
            wait_until(lambda: len(lock._users) == 1 and len(lock._released._waiters) == 2)
            with lock.calling_back():
                has_run.wait(20)

    def awaited():
        with lock.using(has_callback=True):
            has_run.set()

    with ThreadPoolExecutor(3) as pool:
        with lock.using(has_callback=True), lock.calling_back():
            changed = pool.submit(change)
            wait_until(lambda: lock._changers)
            pool.submit(overtake)
            assert has_overtaken.wait(60)
        pool.submit(awaited)
    assert changed.result()
