"""A call with a `judge`. Its candidates are one batch, so they share forward passes and text, and the best are kept."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.media.files import numbered, require_writable
from omni_pipelines.media.pixels import to_pil
from omni_pipelines.media.read import read_video
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.inputs import TimedFrames
from omni_pipelines.spec.judges import require_judgeable, score, source_of
from omni_pipelines.spec.requests import Request

Render = Callable[[Plan[Any]], Any]


def check_judge(request: Request) -> None:
    if request.judge is not None:
        require_judgeable(request.judge, request.per_sample(request.prompt), sources=_sources(request))


def render_judged(render: Render, plan: Plan[Any]) -> Any:
    """With `save_to`, the candidates are written to a hidden folder, and only the winners get their names."""
    request = plan.request
    if getattr(request, "save_to", None) is None:
        return _returned(request, _winners(render, plan))
    target = request.save_to.expanduser()
    require_writable(target)
    with TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        output = _winners(render, plan, save_to=Path(folder, target.name))
        paths = numbered(target, len(output.frames))
        for staged, path in zip(output.frames, paths, strict=True):
            if output.get("actions") is not None:
                staged.with_suffix(ACTIONS_SUFFIX).replace(path.with_suffix(ACTIONS_SUFFIX))
            staged.replace(path)
    return _returned(request, replace(output, frames=paths))


def _winners(render: Render, plan: Plan[Any], **changes: Any) -> Any:
    request = plan.request
    changes |= {"judge": None, "best_of": None, "copies": request.best_of or request.copies, "return_dict": True}
    output = render(replace(plan, request=request.model_copy(update=changes)))

    started = time.perf_counter()
    scores = _scores(request, output)
    output.stats.seconds["judge"] = time.perf_counter() - started
    output = replace(output, scores=scores)
    return output if request.best_of is None else output.take(_best(scores, request.best_of, request.copies))


def _scores(request: Request, output: Any) -> list[float]:
    """The judge reads the user's own prompt, since an upsampled caption may have strayed from it."""
    prompts, sources = request.per_sample(request.prompt), _sources(request)
    if "images" in output:
        scores = score(request.judge, to_pil(output.images), prompts)
    else:
        scores = []
        for video, prompt, source in zip(output.frames, prompts, sources, strict=True):  # One at a time is in memory.
            request.stop_if_cancelled()
            frames = to_pil(_frames_of(video))
            scores += score(request.judge, [frames], [prompt], sources=[source], fps=[output.fps])
    request.stop_if_cancelled()
    return scores


def _frames_of(video: Any) -> Any:
    return (frame / 255 for frame in read_video(video).frames()) if isinstance(video, Path) else video


def _sources(request: Request) -> list[Any]:
    videos, controls = getattr(request, "video", None) or [None], getattr(request, "controls", None)
    sources = [source_of({"video": video, "controls": controls}) for video in request.per_sample(videos)]
    return [source.frames if isinstance(source, TimedFrames) else source for source in sources]


def _best(scores: Sequence[float], candidates: int, kept: int) -> list[int]:
    """For each prompt, the indexes of its best samples from the best down. A tie goes to the earlier seed."""
    groups = [range(start, start + candidates) for start in range(0, len(scores), candidates)]
    return [index for group in groups for index in sorted(group, key=lambda at: -scores[at])[:kept]]


def _returned(request: Request, output: Any) -> Any:
    if request.return_dict:
        return output
    names = {"image": ["images"], "action": ["frames", "audio", "actions"]}.get(request.kind, ["frames", "audio"])
    return tuple(output.get(name) for name in names)
