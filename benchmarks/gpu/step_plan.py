"""The stage that needs real weights: it fits a step plan for images, and compares it with SeaCache."""

from itertools import product

from benchmarks.gpu.sizes import Findings, Size
from benchmarks.step_plans import SCHEDULE, qualities
from omni_pipelines import Cosmos3ImagePipeline

_SUBJECTS = ("A robot arm lifts a mug", "A cyclist waits", "A dog chases a ball", "A forklift turns", "Two people talk")
_PLACES = ("in a warehouse", "on a rainy street at night", "in a bright kitchen", "beside a field")


def fit(checkpoint: str, size: Size) -> Findings:
    pipeline = Cosmos3ImagePipeline.from_pretrained(checkpoint, device_map="cuda", enable_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    prompts = [f"{subject} {place}." for subject, place in product(_SUBJECTS, _PLACES)][: size.plan_prompts]
    for name, quality in qualities(pipeline, prompts, len(prompts) * 2 // 5, 1, SCHEDULE | size.plan_call):
        yield {"name": name, "quality": quality}
