"""Whatever stops a call, the message is clear, nothing is half-written and the next call is right."""

import gc
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random

import psutil
import pytest
import torch

from omni_pipelines import (
    CheckpointError,
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    KVCacheConfig,
    TextPipeline,
)
from tests.helpers.caps import files_capped, memory_capped, on_linux
from tests.helpers.checkpoints import assert_close, edit_json, quiet
from tests.helpers.media import smooth_frames
from tests.helpers.processes import omni, status_of

SMALL = {"negative_prompt": "dark", "height": 32, "width": 32, "num_inference_steps": 2, "seed": 0, "output_type": "pt"}
LONG = "a cone and a cube " * 12
SOAK_CALLS = int(os.environ.get("SOAK_CALLS", 200))
FRAMES = smooth_frames(5, 32, 32)


@contextmanager
def ctrl_c_at(number, files):
    """At the start of the `number`th function that is called in those files. Yields the count of such calls."""
    calls = count(1)

    def watch(frame, event, _):
        if event == "call" and any(part in frame.f_code.co_filename for part in files) and next(calls) == number:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def interrupt_everywhere(run, check, files, points):
    with ctrl_c_at(0, files) as calls:
        run(0)
    stopped = 0
    for number in Random(0).sample(range(1, next(calls)), points):
        try:
            with ctrl_c_at(number, files):
                run(number)
        except KeyboardInterrupt:
            stopped += 1
        check(number)
    assert stopped > points / 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # when it lands in a closing generator
@pytest.mark.parametrize("files", [["omni_pipelines/", "omni_models/"], ["/kv/", "/text_store"]], ids=["any", "store"])
def test_ctrl_c_anywhere_in_a_picture(pipe, ours, files):
    def draw(pipeline, number):
        return pipeline(f"{LONG}{number:05}", **SMALL, session=str(number % 2), step_cache="seacache").images

    def check(number):
        assert not pipe.sessions._store._cache or pipe.sessions._store._cache.in_use == 0  # no page stays locked
        assert_close(draw(pipe, number), draw(ours("nano"), number), 1e-5)

    pipe.sessions.limit(max_tokens=512)
    draw(pipe, 1)
    interrupt_everywhere(lambda number: draw(pipe, number), check, files, 30)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("files", "points"),
    [(["omni_pipelines/", "omni_models/"], 40), (["/text/engine.py", "/weights_lock.py", "/threading.py"], 50)],
    ids=["any", "locks"],
)
def test_ctrl_c_anywhere_in_a_text(llm_folder, files, points):
    llm, settings = TextPipeline.from_pretrained(llm_folder("qwen3")), {"max_new_tokens": 3, "temperature": 0}
    expected = llm([LONG, "b"], **settings).token_ids

    def check(_):
        assert not llm._engine._lock._holds and not llm._engine._lock._queued  # The next call would wait for ever.
        assert llm([LONG, "b"], **settings).token_ids == expected and llm.kv_cache_stats.used_pages == 0

    interrupt_everywhere(lambda number: llm([f"{LONG}{number}", "b"], **settings), check, files, points)


def test_ctrl_c_at_the_command_leaves_no_file(tmp_path):
    with omni("generate", "a cube", "--steps", 5000, "-o", "a.mp4", folder=tmp_path) as process:
        while not re.search(r"[1-9]/5000", process.said()) and process.is_alive():
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGINT)
        assert (status_of(process), process.said().splitlines()[-1]) == (130, "omni: stopped")
    assert list(tmp_path.iterdir()) == []


@on_linux
@pytest.mark.filterwarnings("ignore:This checkpoint is not made")
def test_out_of_memory(pipe, ours):
    expected = pipe("a", **SMALL).images
    with memory_capped(2**27), pytest.raises(RuntimeError, match=r"Out of memory.*smaller size"):
        pipe("b", **SMALL | {"height": 4096, "width": 4096}, num_images_per_prompt=256)
    assert torch.equal(pipe("a", **SMALL).images, expected)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.mp4", "a.gif", "a.webp"])
def test_a_full_disk_keeps_the_old_file_and_the_result(ours, tmp_path, name):
    is_video = name in ("a.mp4", "a.gif", "a.webp")
    pipe = ours("nano", Cosmos3VideoPipeline) if is_video else ours("nano")
    result = pipe("a", **SMALL, **{"num_frames": 5} if is_video else {})
    (path := tmp_path / name).write_text("old")
    with files_capped(600), pytest.raises(OSError, match=f"Cannot write .*{name}"):
        result.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert result.save(path)[0].stat().st_size > 600


def test_a_full_disk_keeps_the_old_checkpoint(folder):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before, pipe = contents(), Cosmos3ImagePipeline.from_pretrained(folder, dtype=torch.float16)
    with files_capped(100_000), pytest.raises(OSError, match="Cannot write"):
        pipe.save_pretrained(folder)
    assert contents() == before


def test_no_network(tmp_path):
    with socket.socket() as closed:  # bound, so it is nobody else's, but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "omni_pipelines.apps.cli", "generate", "a", "-m", "nvidia/Cosmos3-Nano"]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | hub, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "'nvidia/Cosmos3-Nano' is not a folder" in result.stderr and "can be reached" in result.stderr


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("part", ["transformer", "vae", "sound_tokenizer"])
def test_pickles_are_not_read(folder, pipe, tmp_path, part):
    (weights,) = folder.glob(f"{part}/*.safetensors")
    weights.rename(trap := weights.with_suffix(".bin")).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(CheckpointError, match=r"lacks .*\.safetensors"):
        Cosmos3ImagePipeline.from_pretrained(folder)
    with pytest.raises(CheckpointError, match="pickles are not read"):
        pipe.load_lora_weights(trap)
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoints_code_is_not_run(folder, ours, tmp_path):
    for home in (folder, folder / "vae", folder / "text_tokenizer"):
        (home / "theirs.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    edit_json(folder / "model_index.json", vae=["theirs", "Vae"])
    edit_json(folder / "vae/config.json", auto_map={"AutoModel": "theirs.Vae"})
    edit_json(folder / "text_tokenizer/tokenizer_config.json", auto_map={"AutoTokenizer": [None, "theirs.Tokenizer"]})
    loaded = quiet(Cosmos3ImagePipeline.from_pretrained(folder))
    assert_close(loaded("a", **SMALL).images, ours("nano")("a", **SMALL).images, 1e-6)
    assert not (tmp_path / "sprung").exists()


def test_a_soak_of_mixed_calls_on_eight_threads(pipe, folder_of):
    def fail(*_):
        raise ZeroDivisionError

    tiny, acting = {"height": 16, "width": 16}, {"height": None, "width": None, "chunk_size": 4, "domain_name": "av"}
    jobs = [
        *((Cosmos3ImagePipeline, {"prompt": LONG + "x" * n, "width": 16 * n}) for n in (1, 2, 3)),
        (Cosmos3ImagePipeline, {"prompt": ["a", LONG], "guidance_scale": 1}),
        (Cosmos3ImagePipeline, tiny | {"step_cache": "seacache", "num_inference_steps": 5}),
        (Cosmos3ImagePipeline, {"prompt": "doomed", "callback_on_step_end": fail}),
        (Cosmos3VideoPipeline, tiny | {"num_frames": 5, "image": FRAMES[0]}),
        (Cosmos3VideoPipeline, {"num_frames": 1, "enable_sound": True}),
        (Cosmos3TransferPipeline, tiny | {"controls": {"depth": FRAMES[:1]}}),
        (Cosmos3ActionPipeline, acting | {"image": FRAMES[0], "output_type": "latent"}),
    ]

    def run(pipeline, arguments):
        given = {name: value for name, value in (SMALL | {"prompt": "a"} | arguments).items() if value is not None}
        try:
            return pipeline(**given)[0]
        except ZeroDivisionError:
            return torch.ones(1)

    expected = [run(quiet(kind.from_pretrained(folder_of("nano"))), arguments) for kind, arguments in jobs]
    shared = {kind: kind.from_pipe(pipe) for kind, _ in jobs}
    pipe.sessions.limit(max_sessions=5, max_tokens=512)

    def check(number):
        kind, arguments = jobs[index := Random(number).randrange(len(jobs))]
        assert_close(run(shared[kind], arguments | {"session": str(number % 13)}), expected[index], 1e-5)

    def held_after(numbers):
        list(pool.map(check, numbers))
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects()), psutil.Process().memory_info().rss

    with ThreadPoolExecutor(8) as pool:
        tensors, resident = held_after(range(100))
        tensors_later, resident_later = held_after(range(100, SOAK_CALLS))
    print(f"{tensors} tensors and {resident >> 20} MiB, then {tensors_later} and {resident_later >> 20}")
    assert tensors_later < tensors + 100 and resident_later < resident + 2**27


def test_a_full_disk_costs_the_kv_cache_only_its_disk_tier(llm_folder, tmp_path):
    def answers(**tiers):
        llm = TextPipeline.from_pretrained(llm_folder("qwen3"), kv_cache_config=KVCacheConfig(max_tokens=160, **tiers))
        prompts = [list(range(start, start + 70)) for start in (1, 81, 161, 241, 1, 81)]
        return [llm(prompt, max_new_tokens=4, temperature=0).token_ids for prompt in prompts]

    expected = answers()
    with files_capped(40_000), pytest.warns(UserWarning, match="disk tier cannot grow"):
        assert answers(disk_cache_size=2**24, disk_cache_path=tmp_path) == expected


def test_a_text_pipeline_pickles(llm_folder):
    llm = TextPipeline.from_pretrained(llm_folder("qwen3"), enable_tokenization_cache=True, temperature=0)
    expected = llm(LONG, max_new_tokens=4).token_ids
    assert pickle.loads(pickle.dumps(llm))(LONG, max_new_tokens=4).token_ids == expected


FORKING = """
import multiprocessing, torch
from omni_pipelines import Cosmos3VideoPipeline

torch.set_num_threads(2)
pipe = Cosmos3VideoPipeline.from_pretrained("mini")

def render(name, **options):
    try:
        pipe("a cube", seed=0, num_inference_steps=1, **options).save(name)
    except RuntimeError as error:
        print(error, flush=True)

def fork(name):
    child = multiprocessing.get_context("fork").Process(target=render, args=[name])
    child.start()
    child.join(60)
    child.kill()

render("parent.mp4", callback_on_step_end=lambda *_: fork("during.mp4"))
fork("after.mp4")
"""


@on_linux
def test_a_forked_child_works_or_says_why_not(tmp_path):
    done = subprocess.run([sys.executable, "-c", FORKING], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "forked while the model was in use" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after.mp4", "parent.mp4"]


@pytest.mark.parametrize("phase", ["upsample", "denoise", "decode"])
def test_cancel_ends_a_call_in_any_phase_and_leaves_no_file(tmp_path, monkeypatch, phase):
    pipe, cancel, work = quiet(Cosmos3VideoPipeline.from_pretrained("mini")), threading.Event(), []
    llm = TextPipeline.from_pretrained("mini-text")
    monkeypatch.setattr("omni_models.vae.wan._PIXELS_PER_PASS", 1)  # a chunk for each frame
    watched = {"upsample": llm.model, "denoise": pipe.transformer, "decode": pipe.vae.decoder.mid_block.attentions[0]}
    watched[phase].register_forward_hook(lambda *_: (work.append(phase), cancel.set())[1])
    with pytest.raises(InterruptedError):
        pipe("a red cube", upsample=llm, num_inference_steps=3, cancel=cancel, save_to=tmp_path / "a.mp4")
    assert work == [phase] and not list(tmp_path.iterdir())
    assert pipe("a red cube", upsample=llm, num_inference_steps=1).captions
