"""From a request for images or a video to its plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from starlette.requests import Request

from omni_pipelines import Plan
from omni_pipelines.apps.pipelines import cautions
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.service import Service, service_of
from omni_pipelines.dialects.http_fields import Fields, take_salt
from omni_pipelines.dialects.http_values import BOOL
from omni_pipelines.dialects.vllm_omni import ImageEncoding, image_arguments, media_fields, take_image_encoding
from omni_pipelines.dialects.vllm_omni_video import video_call
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.recipes import DEFAULT_RECIPE


class MediaRequest:
    """Planning parses the body and opens the input files, so it blocks."""

    fields: Fields  # once it is planned

    def __init__(self, request: Request) -> None:
        self.request = request
        self.service = service_of(request)
        self.files = RequestFiles(self.service)

    def plan_image(self, body: bytes, needs_image: bool) -> tuple[Plan[Any], ImageEncoding]:
        with self._reading(body) as salt:
            if needs_image and "image" not in self.fields:
                raise ArgumentError("`image` is required.")
            encoding = take_image_encoding(self.fields)
            arguments = image_arguments(self.fields, self.files.path_of, self.service.adapters)
            plan = self.service.plan("image", **arguments, cache_salt=salt)
            if encoding.as_file and plan.workload.samples > 1:
                raise ArgumentError("`response_format` file holds one image, so `count` should be 1.")
        self.fields.warnings += cautions(plan)
        return plan, encoding

    def plan_video(self, body: bytes, save_to: Path) -> Plan[Any]:
        with self._reading(body) as salt:
            adapters, is_world = self.service.adapters, self.service.world_model is not None
            call = video_call(self.fields, self.files.path_of, adapters, self._default_fps, is_world=is_world)
            plan = self.service.plan(call.mode, **call.arguments, cache_salt=salt, save_to=save_to, save_metadata=False)
            call.confirm(plan)
        self.fields.warnings += cautions(plan)
        return plan

    @contextmanager
    def _reading(self, body: bytes) -> Iterator[str]:
        """Reads the fields, and yields the cache salt. Errors get the client's names."""
        self.fields = media_fields(read_body(self.request, body))
        with in_clients_words(self.fields.client_names):
            yield take_server_fields(self.fields, self.service, caller_of(self.request))

    def _default_fps(self, mode: str, arguments: dict[str, Any]) -> float:
        pipeline = self.service.pipeline(mode)
        if mode == "video" and "video" not in arguments:
            return pipeline.default_arguments(arguments.get("recipe", DEFAULT_RECIPE))["fps"]
        self.service.limits.require_plannable(arguments)
        return pipeline.plan(**arguments).request.fps  # It may follow an input video, a control or the policy.


def take_server_fields(fields: Fields, service: Service, caller: str) -> str:
    """Takes the fields that are for the server, and returns the cache salt."""
    service.require_model(fields.pop("model", None))
    wanted = fields.take("guardrails", BOOL)
    if wanted and not service.has_guardrail:
        raise ArgumentError("`guardrails` asks for a guardrail, and this server has none. Leave it out, or send false.")
    if wanted is False and service.has_guardrail:
        fields.warnings.append("A request cannot turn the guardrail off.")
    return take_salt(fields, caller)
