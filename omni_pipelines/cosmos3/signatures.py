"""Binds the arguments of a pipeline's `__call__`, with errors that say what would work."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.modes import ALIASES, MODES, SHORT_NAMES, parameters_of

F = TypeVar("F", bound=Callable[..., Any])

_OTHER_NAMES = {
    **SHORT_NAMES,
    **ALIASES,
    "callback": "callback_on_step_end",
    "prompt_embeds": "prompt",
    "negative_prompt_embeds": "negative_prompt",
}
_EXAMPLES = {"prompt": ', as in pipe("a red cube")', "controls": ', as in controls={"depth": "depth.mp4"}'}


def call_arguments(local_names: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `__call__`, from its `locals()`. This spares each mode a second list of their names."""
    return {name: value for name, value in local_names.items() if name != "self"}


def with_hints(call: F) -> F:
    """Decorates a pipeline's `__call__`."""
    signature = inspect.signature(call)

    @wraps(call)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        _require_known(self, signature, args, kwargs)
        return call(self, *args, **kwargs)

    return cast(F, checked)


def bound_arguments(pipeline: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What `call_arguments` would give inside the pipeline's `__call__`."""
    signature = inspect.signature(type(pipeline).__call__)
    _require_known(pipeline, signature, args, kwargs)
    bound = signature.bind(pipeline, *args, **kwargs)
    bound.apply_defaults()
    named = dict(zip(list(signature.parameters)[1:], bound.args[1:], strict=False))
    return named | bound.kwargs


def _require_known(pipeline: Any, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    _, *parameters = signature.parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    names = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    given = {*names[: len(args)], *kwargs}
    faults = [_unknown(name, names) for name in kwargs if name not in names]
    faults += [f"`{name}` is required{_EXAMPLES.get(name, '')}." for name in required if name not in given]
    if faults:
        raise TypeError(f"{type(pipeline).__name__}: {' '.join(faults)}")


def _unknown(name: str, names: list[str]) -> str:
    fault = f"`{name}` is not an argument."
    if _OTHER_NAMES.get(name) in names:
        return f"{fault} Did you mean `{_OTHER_NAMES[name]}`?"
    owners = [f"Cosmos3{mode.title()}Pipeline" for mode in MODES if name in parameters_of(mode)]
    if owners and not name.endswith("_per_prompt"):  # Each mode has an argument of that kind.
        return f"{fault} {owners[0]} takes it."
    return f"{fault}{suggestion(name, names)}"
