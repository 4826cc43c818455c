"""`omni serve`: serves the HTTP API."""

import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, NamedTuple

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.listening import Listening, LogLevel
from omni_pipelines.apps.cli.placement import Placement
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
    """Serve images, videos, chat, robot actions or worlds over HTTP. --model may also be a language model alone."""

    port: int = 8000
    api_key: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """Every route but health then needs a key. May be repeated: each key sees only its own jobs. The variable
    OMNI_API_KEY, with spaces between keys, keeps them out of the list of processes."""
    llm: str | None = None
    """A language model for the text routes, in place of the model's own reasoner."""
    served_model_name: str | None = None
    allowed_local_media_path: Path | None = None
    """The folder under which requests may name files."""
    allow_urls: bool = False
    """Download the inputs that requests name by an http or https URL."""
    cache: str | None = None
    """Skip steps in every request: seacache, or a file from `omni tune-cache`."""
    grace_seconds: float = 20
    """For which running requests may go on after SIGTERM."""
    log_level: LogLevel = "info"
    """info has a line for each request. No level logs prompts or keys."""
    limits: tyro.conf.OmitArgPrefixes[ServerLimits] = field(default_factory=ServerLimits)

    def run(self) -> int:
        api_keys = self._api_keys()
        self.require_auth("--api-key", is_given=bool(api_keys))
        sites = self.prepare(self.port, self.log_level)
        if not 0 <= self.grace_seconds < float("inf"):
            raise ValueError(f"--grace-seconds should be 0 or more (got {self.grace_seconds}).")
        if self.allowed_local_media_path and not self.allowed_local_media_path.expanduser().is_dir():
            raise ValueError(f"--allowed-local-media-path: there is no folder {self.allowed_local_media_path}.")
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
            print(f"Serving on http://{self.host}:{self.port}, with the API's description at /docs", flush=True)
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
                raise ValueError(f"--{flag.replace('_', '-')} goes with Cosmos3, and {model} is a language model.")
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
