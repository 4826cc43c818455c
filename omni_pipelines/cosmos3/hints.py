"""Turns Python's bare `TypeError` for a wrong argument into one that says what would work."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.modes import MODES, SETTINGS, parameters_of

F = TypeVar("F", bound=Callable[..., Any])

_OTHER_NAMES = {
    **{setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name},
    **dict.fromkeys(("cfg", "cfg_scale", "true_cfg_scale"), "guidance_scale"),
    **dict.fromkeys(("attention_kwargs", "cross_attention_kwargs", "joint_attention_kwargs"), "lora"),
    "init_image": "image",
    "denoising_strength": "strength",
    "num_steps": "num_inference_steps",
    "shift": "flow_shift",
    "callback": "callback_on_step_end",
    "prompt_embeds": "prompt",
    "negative_prompt_embeds": "negative_prompt",
}
_EXAMPLES = {
    "prompt": 'pipe("a red cube")',
    "controls": 'controls={"depth": "depth.mp4"}',
}


def with_hints(call: F) -> F:
    """Decorates a pipeline's `__call__`."""
    signature = inspect.signature(call)
    names = list(signature.parameters)[1:]
    required = [name for name in names if signature.parameters[name].default is inspect.Parameter.empty]

    @wraps(call)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        faults = [_unknown(name, names) for name in kwargs if name not in names]
        given = {*names[: len(args)], *kwargs}
        faults += [f"`{name}` is required, as in {_EXAMPLES[name]}." for name in required if name not in given]
        if faults:
            raise TypeError(f"{type(self).__name__}: {' '.join(faults)}")
        return call(self, *args, **kwargs)

    return cast(F, checked)


def _unknown(name: str, names: list[str]) -> str:
    fault = f"`{name}` is not an argument."
    if _OTHER_NAMES.get(name) in names:
        return f"{fault} Did you mean `{_OTHER_NAMES[name]}`?"
    near = suggestion(name, names) if name.endswith("_per_prompt") else ""
    owners = [f"Cosmos3{mode.title()}Pipeline" for mode in MODES if name in parameters_of(mode)]
    if owners and not near:
        return f"{fault} {owners[0]} takes it."
    return fault + suggestion(name, names)
