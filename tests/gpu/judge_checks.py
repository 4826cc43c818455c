"""Judges on CUDA, against the same judge on the CPU."""

import pytest

from omni_pipelines import Cosmos3ImagePipeline, Judge, render_batch
from omni_pipelines.apps.batch.judge import JudgeSetup
from omni_pipelines.judging.identity import identify_judge
from tests.helpers.checkpoints import quiet
from tests.helpers.contrastive import write_contrastive
from tests.helpers.seeing import noise_picture

IMAGES = [noise_picture(8, 8)]


def test_an_llm_and_siglip(llm_folder, tmp_path):
    for folder, ask in [(llm_folder("qwen3-vl"), "Is it?"), (write_contrastive(tmp_path, "Siglip"), None)]:
        on_gpu, on_cpu = (
            Judge.from_pretrained(folder, ask=ask, device_map="cuda"),
            Judge.from_pretrained(folder, ask=ask),
        )
        assert getattr(on_gpu.scorer, "llm", on_gpu.scorer).model.device.type == "cuda"
        assert on_gpu(IMAGES, "a") == pytest.approx(on_cpu(IMAGES, "a"), abs=1e-3)


@pytest.mark.parametrize("offload", ["low_memory", "model"])
def test_an_offloaded_reasoner_judges_and_gives_its_room_back(seeing_folder, offload):
    folder = seeing_folder("nano")
    expected = Judge.from_pretrained(Cosmos3ImagePipeline.from_pretrained(folder), ask="Is it?")(IMAGES, "a")
    if offload == "low_memory":
        pipe = Cosmos3ImagePipeline.from_pretrained(folder, low_memory=True, device_map="cuda")
    else:
        pipe = Cosmos3ImagePipeline.from_pretrained(folder)
        pipe.enable_model_cpu_offload(device="cuda")
    before = next(pipe.transformer.gen_layers.parameters()).device
    assert Judge.from_pretrained(pipe, ask="Is it?")(IMAGES, "a") == pytest.approx(expected, abs=1e-3)
    assert next(pipe.transformer.gen_layers.parameters()).device == before


def test_the_best_tensor_stays_on_the_gpu():
    pipe = quiet(Cosmos3ImagePipeline.from_pretrained("mini", device_map="cuda"))
    small = {"height": 16, "width": 16, "num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
    result = pipe("a", judge=lambda samples, prompts: [0, 1], best_of=2, seed=0, **small)
    assert result.images.is_cuda and len(result.images) == 1 and result.seeds == [1]


def test_a_batchs_judge_goes_to_the_gpu_and_keeps_its_identity(tmp_path):
    name = str(write_contrastive(tmp_path / "siglip", "Siglip"))
    judge = JudgeSetup(name, None, None, identify_judge(name)["digest"]).load(model=None)
    assert judge.scorer.model.device.type == "cuda"
    job = {"name": "a", "prompt": "a", "height": 16, "width": 16, "steps": 1, "guidance": 1}
    report = render_batch(job, tmp_path / "out", judge=name)
    assert [report.scores["a.png"]] == pytest.approx(Judge.from_pretrained(name)(report.rendered, "a"), abs=1e-3)
