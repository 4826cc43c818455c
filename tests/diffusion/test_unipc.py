"""Our UniPC solver against diffusers'."""

import diffusers
import pytest
import torch

from benchmarks.configs import SCHEDULER
from omni_pipelines.diffusion.solvers.schedule import start_scheduler
from omni_pipelines.diffusion.solvers.unipc import HostUniPC
from tests.helpers.checkpoints import assert_close, seeded


@pytest.mark.parametrize("steps", [1, 2, 3, 35])
@pytest.mark.parametrize("changes", [{}, {"use_karras_sigmas": False, "flow_shift": 10.0}, {"disable_corrector": [1]}])
def test_our_unipc_equals_diffusers(steps, changes):
    theirs = diffusers.UniPCMultistepScheduler(**SCHEDULER | changes)
    own = start_scheduler(theirs, steps, "scheduler", native_grid=False)
    theirs.set_timesteps(steps)
    x = y = torch.randn(2, 3, 4, generator=seeded())
    for timestep in theirs.timesteps:
        x, y = (one.step((3 * z).sin(), timestep, z).prev_sample for one, z in ((own, x), (theirs, y)))
        assert_close(x, y, 1e-5)
    assert type(own) is HostUniPC
    assert not HostUniPC.stands_in_for(diffusers.UniPCMultistepScheduler(**SCHEDULER, solver_order=3))
