"""`omni serve`: serves the HTTP API."""

import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated, NamedTuple

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.flags import as_flag
from omni_pipelines.apps.cli.listening import Listening, LogLevel
from omni_pipelines.apps.cli.placement import LOADING_GROUPS, Placement
from omni_pipelines.apps.cli.sampling import checked_cache
from omni_pipelines.apps.pipelines import TAKES_NO_STEP_CACHE, is_world_model
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.quantization import Quantize

if TYPE_CHECKING:
    from omni_pipelines import Cosmos3Pipeline, TextPipeline


class _Loaded(NamedTuple):
    pipeline: "Cosmos3Pipeline | None"
    llm: "TextPipeline | None"
    limits: ServerLimits


@dataclass
class Serve(Listening):
    """Serve images, videos, chat, robot actions and worlds over an OpenAI-compatible API.

    --model may also be a language model, which is then served alone. Only this machine can reach the server, unless you
    pass --host. It needs the extra `serve`.
    """

    GROUPS = {
        "Server": "port llm served_model_name cache grace_seconds log_level",
        "Access": "host api_key no_auth allow_host allow_origin allowed_local_media_path allow_urls",
        **LOADING_GROUPS,
        "Limits": " ".join(limit.name for limit in fields(ServerLimits)),
    }
    EXAMPLES = (
        "omni serve",
        "omni serve -m HuggingFaceTB/SmolLM2-135M-Instruct",
        "omni serve -m nvidia/Cosmos3-Nano --host 0.0.0.0 --api-key YOUR_KEY",
    )

    port: int = 8000
    """The port to listen on."""
    api_key: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Require this key on every route but the health checks. Each key sees only its own jobs. Set OMNI_API_KEY instead,
    with spaces between keys, to keep them out of the process list."""
    llm: Annotated[str | None, tyro.conf.arg(metavar="MODEL")] = None
    """Answer the text routes with this language model, in place of the checkpoint's own."""
    served_model_name: str | None = None
    """The model's id in the API. Default: the name that it was loaded by."""
    allowed_local_media_path: Path | None = None
    """Let requests name input files under this folder."""
    allow_urls: bool = False
    """Download the inputs that requests name by an http or https URL."""
    cache: str | None = None
    """Use this step cache for every request: seacache, or a file from `omni tune-cache`."""
    grace_seconds: float = 20
    """How long running requests may continue after SIGTERM."""
    log_level: LogLevel = "info"
    """How much to log. info and debug log each request, and no level logs prompts or keys."""
    limits: tyro.conf.OmitArgPrefixes[ServerLimits] = field(default_factory=ServerLimits)

    def run(self) -> int:
        api_keys = self._api_keys()
        self.require_auth("--api-key", is_given=bool(api_keys))
        sites = self.prepare(self.port, self.log_level)
        if not 0 <= self.grace_seconds < float("inf"):
            raise ValueError(f"--grace-seconds should be 0 or more (got {self.grace_seconds}).")
        if self.allowed_local_media_path and not self.allowed_local_media_path.expanduser().is_dir():
            raise ValueError(f"--allowed-local-media-path: there is no folder {self.allowed_local_media_path}.")
        self.cache = checked_cache(self.cache)
        running = require("omni_pipelines.apps.server.running", "serve")
        build_app = omni_pipelines.build_app

        with self._listener() as listener:  # The port is taken first, so that a busy one shows before the model loads.
            pipeline, llm, limits = self._load_on_another_thread()
            app = build_app(
                pipeline,
                llm,
                api_key=api_keys or None,
                allow_origins=sites.origins,
                allow_hosts=sites.hosts,
                limits=limits,
                allowed_local_media_path=self.allowed_local_media_path,
                allow_urls=self.allow_urls,
                served_model_name=self.served_model_name,
            )
            if app.state.service.why_no_llm:
                print("omni:", app.state.service.why_no_llm, file=sys.stderr)
            host = f"[{self.host.strip('[]')}]" if ":" in self.host else self.host
            print(f"Serving on http://{host}:{self.port}, with the API's description at /docs", flush=True)
            running.Server(app, self.grace_seconds, self.log_level).run([listener])
        return 0

    @contextmanager
    def _listener(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                listener.bind((self.host.strip("[]"), self.port))
            except OSError as error:
                raise OSError(f"Cannot listen on {self.host}:{self.port}: {error.strerror}.") from None
            yield listener

    def _api_keys(self) -> list[str]:
        variable = os.environ.get("OMNI_API_KEY")
        if self.api_key or variable is None:
            if not all(key.strip() for key in self.api_key):
                raise ValueError("--api-key is empty.")
            return list(self.api_key)
        if not variable.strip():
            raise ValueError("OMNI_API_KEY is empty.")
        return variable.split()

    def _load_on_another_thread(self) -> _Loaded:
        """If this thread ever ran torch, its idle OpenMP workers would cost a CPU a sixth of each request's speed."""
        loaded: Future[_Loaded] = Future()

        def load() -> None:
            try:
                loaded.set_result(self._load())
            except Exception as error:
                loaded.set_exception(error)

        Thread(target=load, daemon=True).start()  # As a daemon, it does not hold up Ctrl-C.
        return loaded.result()

    def _load(self) -> _Loaded:
        model = self.model_name()
        if omni_pipelines.read_model_index(model, self.revision) is not None:
            return self._load_cosmos3(model)
        for flag in ("llm", "cache", "lora", "memory", "low_memory", "attention_backend"):
            if getattr(self, flag):
                raise ValueError(f"{as_flag(flag)} goes with Cosmos3, and {model} is a language model.")
        return _Loaded(None, self._load_llm(model, self.revision, self.quantize), self.limits)

    def _load_cosmos3(self, model: str) -> _Loaded:
        from omni_pipelines.apps.cli.server_memory import MemoryPlan

        self.require_guardrail(model)
        if self.cache and is_world_model(model, self.revision):
            raise ValueError(TAKES_NO_STEP_CACHE)
        # The language model loads first, so that the plan counts only the memory that it leaves.
        llm = self._load_llm(self.llm, revision=None, quantize=None) if self.llm else None
        plan = MemoryPlan(self, model, self.limits)
        pipeline = omni_pipelines.Cosmos3Pipeline.from_pretrained(model, **plan.load_options())
        if self.cache:
            pipeline.enable_cache(self.cache)
        return _Loaded(pipeline, llm, plan.limits_for(pipeline))

    def _load_llm(self, name: str, revision: str | None, quantize: Quantize | None) -> "TextPipeline":
        options = Placement(device=self.device, dtype=self.dtype, revision=revision).llm_options()
        llm = omni_pipelines.TextPipeline.from_pretrained(
            name, quantize=quantize, cuda_graphs=self.cuda_graphs, **options
        )
        return llm.compile() if self.compile else llm
