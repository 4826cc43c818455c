"""SigLIP and its kin, against transformers."""

import json
import pickle
from functools import cache

import pytest
import torch
import transformers

from omni_pipelines import ArgumentError, CheckpointError, Judge
from omni_pipelines.judging.identity import identify_judge
from tests.helpers.contrastive import TEXT_LENGTH, write_contrastive
from tests.helpers.llms import rewritten
from tests.helpers.seeing import noise_picture

IMAGES = [noise_picture(20, 30), noise_picture(16, 16, 1)]


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return cache(lambda name: write_contrastive(tmp_path_factory.mktemp(name), name))


def stock_output(folder, images, texts):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=texts, images=images, padding="max_length", max_length=TEXT_LENGTH, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder)(**inputs)


@pytest.mark.parametrize("name", ["Siglip", "Siglip2", "CLIP"])
def test_scores_equal_transformers(folder_for, name):
    texts = ["a red cube", "two cones"]
    output = stock_output(folder_for(name), IMAGES, texts)
    cosines = torch.cosine_similarity(output.image_embeds, output.text_embeds)
    expected = cosines if name == "CLIP" else output.logits_per_image.diagonal().sigmoid()
    judge = pickle.loads(pickle.dumps(Judge.from_pretrained(folder_for(name))))
    assert judge(IMAGES, texts) == pytest.approx(expected.tolist(), abs=1e-6)


def test_a_video_scores_by_the_mean_logit_of_its_frames(folder_for):
    frames = [noise_picture(16, 16, seed) for seed in range(15)]
    expected = stock_output(folder_for("Siglip"), frames[::2], ["a cube"]).logits_per_image.mean().sigmoid()
    assert Judge.from_pretrained(folder_for("Siglip"))([frames], "a cube") == pytest.approx([float(expected)], abs=1e-6)


def test_all_of_a_long_prompt_counts(folder_for):
    judge, start = Judge.from_pretrained(folder_for("Siglip")), "a red cube on a table, " * 20
    for one, other in [(start + "cone", start + "ball"), ("方" * 50 + "圆", "方" * 51)]:
        assert judge(IMAGES[0], one) != judge(IMAGES[0], other)
    caption = {"subjects": [{"description": "A red cube"}], "count": 1}
    assert judge(IMAGES[0], caption) == judge(IMAGES[0], json.dumps(caption)) == judge(IMAGES[0], "a red cube")


def test_what_it_cannot_use_is_refused(folder_for, tmp_path):
    folder = folder_for("Siglip")
    with pytest.raises(ArgumentError, match="takes no question"):
        Judge.from_pretrained(folder, ask="Is it red?")
    with pytest.raises(ArgumentError, match="takes no `quantize`"):
        Judge.from_pretrained(folder, quantize="int8")
    with pytest.raises(ArgumentError, match="prompt is empty"):
        Judge.from_pretrained(folder).check_arguments([" "])
    damaged = rewritten(folder, tmp_path / "a", lambda weights: {k: x for k, x in weights.items() if k != "logit_bias"})
    with pytest.raises(CheckpointError, match="lacks 1 weights, such as logit_bias"):
        Judge.from_pretrained(damaged)
    assert identify_judge(str(damaged))["digest"] != identify_judge(str(folder))["digest"]
