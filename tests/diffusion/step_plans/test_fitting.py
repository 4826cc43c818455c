import numpy as np
import pytest
import torch

from omni_pipelines.diffusion.step_plans.fitting import choose_steps, fit_jump
from omni_pipelines.diffusion.step_plans.traces import Tracer, gram_of, sketch
from tests.helpers.checkpoints import seeded


def test_a_jump_is_a_least_squares_fit_that_a_stray_sample_does_not_move():
    terms, weights = torch.randn(4, 9, 500, generator=seeded()), [1.5, -0.5, 0.2, 0.0]
    target = torch.einsum("t,tsv->sv", torch.tensor(weights), terms)
    assert fit_jump(gram_of([*terms, target])) == pytest.approx(weights, abs=1e-4)

    target[0] = 5 * terms[3, 0]
    plain = np.linalg.lstsq(terms.flatten(1).T, target.flatten(), rcond=None)[0]
    assert plain[3] > 0.4 and fit_jump(gram_of([*terms, target])) == pytest.approx(weights, abs=0.02)


def test_a_sketch_keeps_inner_products_in_a_fixed_size():
    first = 1 + torch.randn(2, 3, 100_001, generator=seeded())
    second = 0.5 * first + torch.randn(2, 3, 100_001, generator=seeded(1))
    both = torch.stack([first, second], 1).flatten(2)
    assert sketch(first).shape == (2, 4096)
    torch.testing.assert_close(
        gram_of([sketch(first), sketch(second)]).float(), both @ both.mT / 300_003, rtol=0.08, atol=0
    )


def bending_run(bends, guided):
    """A path of 20 steps whose velocity changes at `bends` and nowhere else."""
    generator, tracer = seeded(), Tracer()
    latents = torch.randn(2, 300, generator=generator)
    for step in range(20):
        if step in (0, *bends):
            velocity = torch.randn(2, 300, generator=generator)
        if step == 0:
            guidance = torch.randn(2, 300, generator=generator)
        tracer.add(latents, velocity, guidance if guided else None)
        latents = latents - (velocity + guidance * guided) / 20
    return tracer.finish(latents)["gram"]


def test_the_steps_that_are_kept_are_those_where_the_path_bends():
    assert choose_steps([bending_run([7, 13], False)], [0] * 20, 3) == ((0, False), (7, False), (13, False))


def test_guidance_that_never_changes_is_computed_once():
    assert choose_steps([bending_run([7, 13], True)], [1] * 20, 4) == ((0, True), (7, False), (13, False))


@pytest.mark.parametrize("budget", [1, 2, 5, 12, 100])
def test_a_plan_keeps_to_its_budget_and_guides_only_where_the_call_does(budget):
    guided_passes = [2] * 5 + [1] * 5 + [0] * 10
    steps = choose_steps([bending_run([3, 7, 13], True)], guided_passes, budget)
    passes = sum(1 + guided * guided_passes[step] for step, guided in steps)
    assert min(budget, 35) - 1 <= passes <= budget
    assert steps[0].step == 0 and not any(guided for step, guided in steps if step >= 10)
