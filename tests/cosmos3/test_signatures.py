"""A wrong argument's name gets a hint."""

import pytest

from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (Cosmos3ImagePipeline, {"steps": 2, "hieght": 1}, "`num_inference_steps`.*`height`"),
        (Cosmos3ImagePipeline, {"cfg_scale": 2}, "Did you mean `guidance_scale`"),
        (Cosmos3ImagePipeline, {"attention_kwargs": {}}, "`attention_kwargs` is not an argument. Did you mean `lora`"),
        (Cosmos3ImagePipeline, {"eta": 1}, "`eta` is not an argument"),
        (Cosmos3ImagePipeline, {"video": 1}, "`video` is not an argument. Cosmos3VideoPipeline takes it"),
        (Cosmos3ImagePipeline, {"num_frames": 9}, "Cosmos3VideoPipeline takes it"),
        (Cosmos3VideoPipeline, {"num_images_per_prompt": 2}, "`num_videos_per_prompt`"),
        (Cosmos3TransferPipeline, {}, "`controls` is required, as in controls="),
        (Cosmos3ActionPipeline, {"domain": "umi"}, "Did you mean `domain_name`"),
    ],
)
def test_a_wrong_argument_gets_a_hint(ours, kind, arguments, message):
    with pytest.raises(TypeError, match=message):
        ours("nano", kind)("a", **arguments)
