"""What the routes share: the models, the operator's rules, the queue and the metrics."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from starlette.requests import HTTPConnection

from omni_pipelines import Cosmos3Pipeline, Plan, TextPipeline, World
from omni_pipelines.apps.pipelines import pipeline_class, public_name
from omni_pipelines.apps.server.errors import in_clients_words
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.apps.server.metrics import Metrics
from omni_pipelines.apps.server.work_queue import Places, WorkQueue
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.modes import MODES
from omni_pipelines.spec.world_model import WorldModel

_ONLY_WORLDS = "This server has a world model, which answers at /v1/videos and /v1/realtime_video/generate."
_NO_WORLDS = "This server has no world model. Start it with one, as in -m mini-world."
_LLM_ADVICE = "For chat, add --llm to the server's command, as in --llm HuggingFaceTB/SmolLM2-135M-Instruct."


class Service:
    def __init__(
        self,
        pipeline: Cosmos3Pipeline | None,
        llm: TextPipeline | None,
        limits: ServerLimits,
        *,
        model_name: str | None,
        media_folder: Path | None,
        allow_urls: bool,
    ) -> None:
        self.limits = limits
        self.media_folder = media_folder
        self.allow_urls = allow_urls
        self._pipelines: dict[str, Any] = {}
        self.created = int(time.time())
        self._llm = llm
        self.why_no_llm: str | None = None
        self.has_guardrail = pipeline is not None and pipeline.safety_checker is not None
        self.queue = WorkQueue(limits.queue_size)
        self.world_model: WorldModel | None = None
        self.worlds = Places(limits.max_worlds, f"All {limits.max_worlds} of this server's worlds are in use.")
        self.metrics = Metrics(self.queue, self.worlds)

        models = [model for model in (pipeline, llm) if model is not None]
        names = [public_name(model).removeprefix("./") for model in models if model.name_or_path] or ["model"]
        self.model_names = list(dict.fromkeys([model_name or names[0], *names[1:]]))
        self._other_names = {model.name_or_path for model in models}
        if pipeline is None:
            return
        self.world_model = pipeline.checkpoint.world
        for mode in MODES:
            if (mode == "world") != (self.world_model is not None):
                continue
            self._pipelines[mode] = pipeline_class(mode).from_pipe(pipeline)
            self._pipelines[mode].set_progress_bar_config(disable=True)
        if llm is not None:
            return
        self.why_no_llm = _why_the_reasoner_is_unusable(pipeline)
        if self.why_no_llm is None:
            self._llm = TextPipeline.from_pipe(pipeline, enable_tokenization_cache=True)

    def pipeline(self, mode: str) -> Any:
        if not self._pipelines:
            raise ValueError("This server has only a language model, so it makes no images, videos or actions.")
        if mode not in self._pipelines:
            raise ValueError(_ONLY_WORLDS if self.world_model else _NO_WORLDS)
        return self._pipelines[mode]

    @property
    def llm(self) -> TextPipeline:
        if self._llm is None:
            raise ValueError(self.why_no_llm)
        return self._llm

    @property
    def adapters(self) -> dict[str, str]:
        """The transformer's name of each adapter, by the name that clients use."""
        labels = next(iter(self._pipelines.values())).choosable_adapters() if self._pipelines else {}
        return {label: name for name, label in labels.items()}

    def require_model(self, name: Any) -> None:
        if name and not (isinstance(name, str) and name in (*self.model_names, *self._other_names)):
            raise ArgumentError("`model` should be {}, or be left out.", " or ".join(self.model_names))

    def plan(self, mode: str, /, **arguments: Any) -> Plan[Any]:
        """A call within the server's limits. It opens the request's files, so it blocks."""
        self.limits.require_plannable(arguments)
        plan = self.pipeline(mode).plan(**arguments, cancel=self.queue.closed)
        self.limits.require_room_for(plan)
        return plan

    def start_world(self, **arguments: Any) -> World:
        """A world within the server's limits. It blocks."""
        self.plan("world", **arguments, num_frames=1)
        return self.pipeline("world").start(**arguments, record=False)

    async def generate(self, plan: Plan[Any], client_names: Mapping[str, str]) -> Any:
        with in_clients_words(client_names):
            return await self.queue.result_of(self.pipeline(plan.request.kind).submit(plan))


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service


def _why_the_reasoner_is_unusable(pipeline: Cosmos3Pipeline) -> str | None:
    transformer = pipeline.transformer
    if pipeline.is_offloaded or transformer.text_source is not None:
        return f"This server keeps its text tower out of memory. {_LLM_ADVICE}"
    # A model that was never trained on text, such as mini, has an LM head of zeros. A corner of it shows that.
    if not transformer.lm_head.weight[:64, :64].float().any():
        return f"This model was not trained to write text. {_LLM_ADVICE}"
    return None
