"""Below a guidance of 1 the negative prompt is drawn, so the safety checker sees it."""

import numpy as np
import pytest

from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    UnsafeContentError,
)
from tests.helpers.media import smooth_frames

pytestmark = pytest.mark.filterwarnings("ignore:A `guidance_scale` below 1")

FRAMES = smooth_frames(5, 32, 32)
SIZE = {"height": 32, "width": 32}
CALLS = {
    "image": (Cosmos3ImagePipeline, SIZE),
    "video": (Cosmos3VideoPipeline, SIZE | {"num_frames": 5}),
    "extend": (Cosmos3VideoPipeline, {"video": FRAMES, "extend_by": 4}),
    "transfer": (Cosmos3TransferPipeline, SIZE | {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5}),
    "action": (Cosmos3ActionPipeline, {"image": FRAMES[0], "domain_name": "pusht", "actions": np.zeros((4, 2))}),
    "diffusers": (Cosmos3OmniPipeline, SIZE | {"num_frames": 1}),
}


class NoKnives:
    def __init__(self):
        self.seen = []

    def check_text_safety(self, prompt):
        self.seen.append(prompt)
        return "knife" not in prompt

    def check_video_safety(self, frames):
        return frames


def lower_guidance(pipe, *_):
    pipe._guidance_scale = 0.2


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize(
    "low", [{"guidance_scale": 0.9}, {"guidance_scale": 3, "callback_on_step_end": lower_guidance}]
)
def test_it_is_refused_in_every_mode(ours, mode, low):
    kind, arguments = CALLS[mode]
    guarded = kind.from_pipe(ours("nano"), safety_checker=NoKnives())
    with pytest.raises(UnsafeContentError, match=r"`negative_prompt`.*knife"):
        guarded("a spoon", "a knife", num_inference_steps=2, **arguments, **low)


@pytest.mark.parametrize(("scale", "seen"), [(1, []), (5, []), (-2, ["a fork"])])
def test_it_is_checked_once_and_only_below_one(ours, scale, seen):
    guarded = Cosmos3ImagePipeline.from_pipe(ours("nano"), safety_checker=NoKnives())
    guarded("a spoon", "a fork", num_inference_steps=3, guidance_scale=scale, **SIZE)
    assert guarded.safety_checker.seen == ["a spoon", *seen]
