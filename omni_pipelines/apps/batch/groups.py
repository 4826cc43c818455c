"""Decides which jobs share a call."""

import json
from collections.abc import Iterable

from omni_pipelines.apps.batch.jobs.job import Job

IMAGES_PER_BATCH = 16


def varying_arguments(job: Job) -> list[str]:
    """The arguments in which the jobs of one call may differ."""
    names = ["prompt", "negative_prompt", "seed"]
    if job.pipeline == "video":
        names += ["image", "last_image", "audio"]
    elif job.pipeline == "image" and {"height", "width"} <= job.arguments.keys():  # Else the size follows the image.
        names += ["image", "mask_image"]
    return [name for name in names if name in job.arguments]


def shape_of(job: Job) -> str:
    """A key that is equal for jobs that can be batched in one call."""
    shared = job.arguments | dict.fromkeys(varying_arguments(job))
    return json.dumps([job.pipeline, shared], sort_keys=True)


def group_jobs(jobs: Iterable[Job], batch_size: int | None) -> list[list[Job]]:
    """Groups jobs into batches. By default videos are not batched, since one Cosmos3 video fills a GPU.

    Batches with the same adapters follow each other, so that those are loaded once.
    """
    groups: list[list[Job]] = []
    filling: dict[str, list[Job]] = {}
    for job in jobs:
        shape = shape_of(job)
        default_limit = IMAGES_PER_BATCH if job.pipeline == "image" else 1
        limit = batch_size or default_limit
        if shape not in filling or len(filling[shape]) == limit:
            filling[shape] = []
            groups.append(filling[shape])
        filling[shape].append(job)
    return sorted(groups, key=lambda group: sorted(group[0].arguments.get("lora", ())))
