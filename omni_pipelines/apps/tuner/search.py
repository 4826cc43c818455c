"""Finds the fewest forward passes that stay above a quality floor, or the best quality within a budget of passes."""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from omni_pipelines import StepPlanFitter
from omni_pipelines.apps.tuner import candidates
from omni_pipelines.apps.tuner.bench import Bench, Score
from omni_pipelines.apps.tuner.candidates import Candidate

Trial = tuple[Candidate, Score]
_LEAST_GAIN = 1.05  # A setting that saves fewer passes is not worth a changed result.


@dataclass(frozen=True)
class Goal:
    psnr: float  # of the worst prompt, as is `ssim`
    ssim: float
    passes: int | None = None

    def admits(self, score: Score) -> bool:
        is_affordable = self.passes is None or score.passes <= self.passes
        return is_affordable and score.psnr >= self.psnr and score.ssim >= self.ssim

    def rank(self, trial: Trial) -> tuple[float, float]:
        """The lowest is the best."""
        _, score = trial
        return score.passes if self.passes is None else 0, -(score.mean_psnr + score.psnr)


@dataclass(frozen=True)
class Tuning:
    trials: list[Trial]  # on the prompts that are fitted on and rank
    checks: list[Trial]  # on the held-out prompts
    winner: Trial | None  # one of the checks
    held_out: Bench


def tune(
    pipeline: Any,
    prompts: Sequence[Any],
    arguments: Mapping[str, Any],
    goal: Goal,
    methods: Collection[str],
    store: MutableMapping[str, Any],
    say: Callable[[str], None],
) -> Tuning:
    """Fits and ranks the candidates on every other prompt, and checks the best on the held-out ones."""
    seed = arguments.get("seed", 0)
    arguments = {**arguments, "seed": seed, "output_type": "np"}
    fitter = StepPlanFitter(pipeline, prompts[::2], store=store, **arguments) if "plan" in methods else None
    choosing = Bench("choosing", pipeline, prompts[::2], arguments, store, fitter.run_exact if fitter else None)
    exact_passes = choosing.exact(0)["passes"]
    if goal.passes is not None and goal.passes >= exact_passes:
        raise ValueError(f"The exact run takes {exact_passes:g} passes, so a budget of {goal.passes} saves none.")

    trials = []
    for candidate in _candidates(methods, choosing, fitter, goal.passes):
        score = choosing.score(candidate)
        trials.append((candidate, score))
        say(f"{candidate}: {score}")
    admitted = [trial for trial in trials if goal.admits(trial[1]) and trial[1].passes * _LEAST_GAIN < exact_passes]

    held_out = Bench("checking", pipeline, prompts[1::2], arguments | {"seed": seed + len(prompts)}, store)
    checks = list(_checks(sorted(admitted, key=goal.rank), held_out, goal, say))
    winner = min((check for check in checks if goal.admits(check[1])), key=goal.rank, default=None)
    return Tuning(trials, checks, winner, held_out)


def _candidates(
    methods: Collection[str], bench: Bench, fitter: StepPlanFitter | None, budget: int | None
) -> Iterator[Candidate]:
    request = bench.pipeline.plan(bench.prompts[0], **bench.arguments).request
    steps, exact_passes = request.num_inference_steps, bench.exact(0)["passes"]
    if "seacache" in methods:
        yield from candidates.sea_caches()
    if "cache-dit" in methods:
        yield from candidates.cache_dits(steps, bench.pipeline.transformer.spec.num_hidden_layers)
    if "steps" in methods:
        share = None if budget is None else budget / exact_passes
        fewer = candidates.fewer_steps(steps, request.flow_shift, share)
        strength = getattr(request, "strength", None) or 1
        yield from (one for one in fewer if one.step_cache["settings"]["num_inference_steps"] * strength >= 1)
    if fitter is not None:
        yield from candidates.step_plans(fitter, exact_passes, budget)


def _checks(ranked: Sequence[Trial], held_out: Bench, goal: Goal, say: Callable[[str], None]) -> Iterator[Trial]:
    """Goes down the ranks until one passes.

    With a budget, one of each method has to pass: a step plan's rank is too good, since it was fitted on those prompts.
    """
    passed: set[str] = set()
    for candidate, _ in ranked:
        if candidate.method in passed or (passed and goal.passes is None):
            continue
        score = held_out.score(candidate)
        if goal.admits(score):
            passed.add(candidate.method)
        verdict = "passes" if goal.admits(score) else "fails"
        say(f"{candidate} {verdict} its check on the other prompts: {score}, {score.speedup:.2f} times as fast")
        yield candidate, score
