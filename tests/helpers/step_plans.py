"""Small step plans for the random checkpoints."""

from omni_pipelines import StepPlanFitter

SCHEDULE = {"num_inference_steps": 8, "guidance_scale": 3.0, "flow_shift": 4.0}
SIZE = {"height": 32, "width": 48}
PROMPTS = ["a red cube", "a blue cone on a table"]


def fitted(pipe, passes=7, **arguments):
    return StepPlanFitter(pipe, PROMPTS, **SCHEDULE | arguments).fit(passes)
