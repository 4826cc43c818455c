"""What the routes for images and for videos share."""

from pathlib import Path
from typing import Any

from omni_pipelines import Plan
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.dialects.http_fields import Pair, take_salt
from omni_pipelines.dialects.http_values import BOOL
from omni_pipelines.dialects.vllm_omni import image_arguments, media_fields
from omni_pipelines.dialects.vllm_omni_video import video_call
from omni_pipelines.spec.errors import ArgumentError


class MediaRequest:
    """One request's fields and input files. Planning opens those files, so it blocks."""

    def __init__(self, service: Service, given: list[Pair], caller: str) -> None:
        self.service = service
        self.fields = media_fields(given)
        self.files = RequestFiles(service)
        self._salt = {"cache_salt": take_salt(self.fields, caller)}

    def close(self) -> None:
        self.files.close()

    def plan_image(self) -> Plan[Any]:
        self._check_model_and_guardrail()
        arguments = image_arguments(self.fields, self.files.path_of, self.service.adapters)
        return self.service.plan("image", arguments | self._salt)

    def plan_video(self, save_to: Path) -> Plan[Any]:
        self._check_model_and_guardrail()
        call = video_call(self.fields, self.files.path_of, self.service.adapters, self._default_fps)
        plan = self.service.plan(call.mode, call.arguments | self._salt | {"save_to": save_to, "save_metadata": False})
        call.confirm(plan)
        return plan

    def _default_fps(self, mode: str, arguments: dict[str, Any]) -> float:
        return self.service.pipeline(mode).plan(**arguments).request.fps

    def _check_model_and_guardrail(self) -> None:
        self.service.require_model(self.fields.pop("model", None))
        wanted = self.fields.take("guardrails", BOOL)
        if wanted and not self.service.has_guardrail:
            raise ArgumentError(
                "`guardrails` asks for a guardrail, and this server has none. Leave it out, or send false."
            )
        if wanted is False and self.service.has_guardrail:
            self.fields.warnings.append("A request cannot turn the guardrail off.")
