"""One pipeline under many threads, and in a forked child."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psutil
import torch

from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
)
from tests.helpers.caps import on_linux
from tests.helpers.checkpoints import assert_close, quiet
from tests.helpers.media import smooth_frames
from tests.helpers.processes import running, status_of

SMALL = {"negative_prompt": "dark", "height": 32, "width": 32, "num_inference_steps": 2, "seed": 0, "output_type": "pt"}
LONG = "a cone and a cube " * 12
SOAK_CALLS = int(os.environ.get("SOAK_CALLS", 200))
FRAMES = smooth_frames(5, 32, 32)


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
    (tmp_path / "forking.py").write_text(FORKING)
    with running("forking.py", folder=tmp_path) as process:
        assert status_of(process) == 0 and "forked while the model was in use" in process.said()
    assert sorted(path.name for path in tmp_path.glob("*.mp4")) == ["after.mp4", "parent.mp4"]
