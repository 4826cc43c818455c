"""The settings that the tuner tries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from omni_pipelines import StepPlanFitter, step_cache_settings

_STEP_SHARES = (0.8, 0.65, 0.5, 0.4, 0.3, 0.2)  # of the exact run's passes
_PLAN_SHARES = (0.5, 0.35, 0.25, 0.18)
_SHIFT_FACTORS = (1 / 3, 2)
_SHIFTS = (3.0, 10.0)  # for a schedule that has no shift of its own


@dataclass(frozen=True)
class Candidate:
    method: str
    label: str
    step_cache: dict[str, Any]  # as a step-cache file holds it

    def __str__(self) -> str:
        return f"{self.method} {self.label}"


def has_cache_dit() -> bool:
    return find_spec("cache_dit") is not None


def sea_caches() -> Iterator[Candidate]:
    for threshold, most in ((0.1, 2), (0.25, 2), (0.25, 4), (0.5, 2), (0.5, 4), (1.0, 4)):
        settings = {"threshold": threshold, "max_consecutive_cached": most}
        yield Candidate("SeaCache", f"{threshold:g}/{most}", _step_cache("seacache", settings))


def cache_dits(steps: int, layers: int) -> Iterator[Candidate]:
    if layers < 2:
        return
    shared = {"Fn_compute_blocks": max(1, layers // 8), "max_warmup_steps": max(2, steps // 8)}
    for threshold in (0.08, 0.16, 0.32):
        settings = shared | {"residual_diff_threshold": threshold, "max_continuous_cached_steps": 3}
        taylor = _step_cache("cache-dit", settings, calibrator={"calibrator_type": "taylorseer"})
        yield Candidate("cache-dit", f"{threshold:g}", _step_cache("cache-dit", settings))
        yield Candidate("cache-dit + TaylorSeer", f"{threshold:g}", taylor)


def fewer_steps(steps: int, flow_shift: float | str, share: float | None) -> Iterator[Candidate]:
    """With fewer steps, another shift is often nearer to the exact result. `share` is that of a budget."""
    counts = {round(steps * one) for one in _STEP_SHARES} if share is None else {int(steps * share + 1e-9)}
    shifts: list[float | None] = [None, *_SHIFTS]
    if not isinstance(flow_shift, str):
        shifts = [flow_shift, *(round(flow_shift * factor, 2) for factor in _SHIFT_FACTORS)]
    for count in sorted(counts - {0, steps}, reverse=True):
        for shift in shifts:
            settings = {"num_inference_steps": count, "flow_shift": shift}
            label = f"{count}/{shift:g}" if shift else str(count)
            yield Candidate("fewer steps", label, _step_cache("steps", settings))


def step_plans(fitter: StepPlanFitter, exact_passes: float, budget: int | None) -> Iterator[Candidate]:
    budgets = {round(exact_passes * share) for share in _PLAN_SHARES} - {0} if budget is None else {budget}
    for passes in sorted(budgets, reverse=True):
        yield Candidate("step plan", str(passes), fitter.fit(passes))


def _step_cache(method: str, settings: Mapping[str, Any], **others: Any) -> Any:
    """With its defaults filled in. That also imports cache-dit, which must not count in a candidate's time."""
    return step_cache_settings({"omni_cache": 2, "method": method, "settings": settings, **others})
