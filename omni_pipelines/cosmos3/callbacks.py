"""diffusers' attributes for step callbacks, such as `pipe._interrupt`, on a pipeline that serves many calls at once."""

import copy
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.diffusion.state import OnStep
from omni_pipelines.diffusion.steering import Steering


class _InCallback(threading.local):
    """For each thread, the steering of the call whose callback it is running."""

    steering: Steering | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class CallbackAttributes:
    """A callback reaches its own call in two ways.

    Its first argument is a shallow copy of the pipeline that answers for that call, on any thread and at any time.
    The pipeline itself answers for that call too, but only on the callback's thread and while the callback runs.
    """

    transformer: Cosmos3VFMTransformer
    _own_steering: Steering | None = None  # set on the copies

    def __init__(self) -> None:
        super().__init__()
        self._in_callback = _InCallback()

    def _bind_callback(self, callback: Callable[..., Any] | None, steering: Steering) -> OnStep | None:
        if callback is None:
            return None
        own = copy.copy(self)
        own._own_steering = steering
        in_callback = self._in_callback

        def on_step(step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> Any:
            vars(own)["scheduler"] = steering.scheduler  # Setting the attribute would rewrite the config too.
            outer = in_callback.steering  # A callback may itself call the pipeline.
            try:
                in_callback.steering = steering
                with own.transformer.weights_lock.calling_back():
                    return callback(own, step, timestep, tensors)
            finally:
                in_callback.steering = outer

        return on_step

    @property
    def _steering(self) -> Steering:
        return self._own_steering or self._in_callback.steering or Steering()

    def _steering_to_change(self, name: str) -> Steering:
        if (steering := self._own_steering or self._in_callback.steering) is None:
            raise AttributeError(
                f"Set `{name}` inside `callback_on_step_end`, or on the pipeline that it receives as its first "
                "argument. This one may be serving other calls."
            )
        return steering

    @property
    def _interrupt(self) -> bool:
        return self._steering.interrupt

    @_interrupt.setter
    def _interrupt(self, value: bool) -> None:
        steering = self._steering_to_change("_interrupt") if value else self._steering  # Scripts reset it beforehand.
        steering.interrupt = value

    @property
    def _guidance_scale(self) -> Any:
        return self._steering.guidance_scale

    @_guidance_scale.setter
    def _guidance_scale(self, value: float) -> None:
        steering = self._steering_to_change("_guidance_scale")
        if steering.guidance_scale is None:
            raise AttributeError("`_guidance_scale` does not go with a `guider`. A function can vary it by the step.")
        steering.guidance_scale = value

    @property
    def interrupt(self) -> bool:
        return self._interrupt

    @property
    def guidance_scale(self) -> Any:
        return self._guidance_scale

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self._guidance_scale != 1

    @property
    def num_timesteps(self) -> int | None:
        return self._steering.num_timesteps

    @property
    def current_timestep(self) -> Tensor | None:
        return self._steering.current_timestep

    _num_timesteps = num_timesteps
    _current_timestep = current_timestep
