"""Step plans on CUDA, against the CPU."""

import pytest

from omni_pipelines import StepPlanFitter
from tests.gpu.pipeline_checks import never_waiting
from tests.helpers.checkpoints import assert_close, load

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:A CUDA graph")
CALL = {"height": 32, "width": 48, "num_inference_steps": 3, "use_system_prompt": False, "output_type": "latent"}
CALL |= {"add_resolution_template": False}


def test_a_plan_is_fitted_on_the_gpu_and_its_loop_never_waits(ours, folder_of):
    pipe = load(folder_of("nano"), device_map="cuda", cuda_graphs=True)
    plan = StepPlanFitter(pipe, ["a", "b"], **CALL).fit(3)
    assert [jump["guided"] for jump in plan["plan"]["jumps"]] == [True, False]
    call = CALL | {"prompt": "c", "seed": 0, "step_cache": plan}
    pipe(**call)  # It records the graphs.
    assert_close(never_waiting(pipe, **call).images, ours("nano")(**call).images)
